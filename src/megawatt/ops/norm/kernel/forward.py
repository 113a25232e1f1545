"""The forward of RMSNorm and LayerNorm, with or without a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK
from megawatt.ops.matmul.operands import Operand
from megawatt.ops.norm.kernel.affine import contiguous, load_affine
from megawatt.ops.norm.op import NormOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import dropout_factor
from megawatt.tiles.fp8 import store_fp8_rows
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import (
    RowTile,
    load_tile,
    row_sum,
    row_tile,
    rows_and_stride,
    store_tile,
    streaming_tile,
    tile_rows,
)

_MAX_REGISTER_COLS = 16384  # the widest row that stays in registers


@triton.jit
def _load_input(inputs, rows, cols, mask, SUM_DTYPE: tl.constexpr):
    """Returns x, or dropout(x) + residual, rounded as the stored sum is."""
    x_ptr, stride_x, residual_ptr, stride_residual, seed_ptr, dropout = inputs
    x = load_tile(x_ptr, stride_x, rows, cols, mask)
    if seed_ptr is not None:
        x *= dropout_factor(tl.load(seed_ptr), 0, rows, cols, dropout)
    if residual_ptr is not None:
        x = (x + load_tile(residual_ptr, stride_residual, rows, cols, mask)).to(SUM_DTYPE).to(tl.float32)
    return x


@triton.jit
def _store_output(outputs, total, x_hat, affine, rows, start, mask):
    """Stores the tile that begins at column `start`. If `affine` is empty, the weight and the bias are loaded here."""
    y_ptr, sum_ptr, weight_ptr, bias_ptr, offset, fp8, n_rows, n_cols = outputs
    cols = start + tl.arange(0, x_hat.shape[1])[None, :]
    if sum_ptr is not None:
        store_tile(sum_ptr, n_cols, rows, cols, mask, total)
    scale, shift = affine if len(affine) > 0 else load_affine(weight_ptr, bias_ptr, offset, cols, n_cols)
    y = x_hat * scale
    y = y if bias_ptr is None else y + shift
    y = y.to(y_ptr.dtype.element_ty)
    store_tile(y_ptr, n_cols, rows, cols, mask, y)
    if len(fp8) > 0:
        store_fp8_rows(fp8, tl.where(mask, y.to(tl.float32), 0.0), rows, start, n_rows, n_cols)


@triton.jit
def _store_statistics(statistics, squares, mean, rows, n_cols, eps):
    """Stores each row's rstd and mean if there is a backward, and returns rstd."""
    statistics_ptr, n_statistics = statistics
    rstd = tl.rsqrt(row_sum(squares) / n_cols + tl.cast(eps, tl.float32))
    tl.store(statistics_ptr + 2 * rows, rstd, rows < n_statistics)
    tl.store(statistics_ptr + 2 * rows + 1, mean, rows < n_statistics)
    return rstd


@triton.jit(do_not_specialize=["n_rows", "n_statistics"])
def norm_forward_kernel(
    y_ptr, sum_ptr, statistics_ptr, x_ptr, stride_x, residual_ptr, stride_residual, weight_ptr, bias_ptr, seed_ptr,
    fp8, n_rows: tl.int64, n_statistics: tl.int64, n_cols, eps, offset, dropout,
    CENTER: tl.constexpr, PARTS: tl.constexpr, PRELOAD_AFFINE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows, and holds them in registers as PARTS tiles [ROWS, COLS].

    If the rows do not fit, PARTS is 0 and they are read once per pass. CENTER selects LayerNorm over RMSNorm. The
    variance is two-pass: it is taken around the mean, never as a difference of squares. The compiler moves no load
    above a store, so PRELOAD_AFFINE loads the weight and the bias together with the rows.

    Fused before the norm are dropout and the residual; after it, FP8 quantisation.
    """
    pdl_wait(USE_PDL)
    SUM_DTYPE: tl.constexpr = x_ptr.dtype.element_ty if sum_ptr is None else sum_ptr.dtype.element_ty
    inputs = (x_ptr, stride_x, residual_ptr, stride_residual, seed_ptr, dropout)
    outputs = (y_ptr, sum_ptr, weight_ptr, bias_ptr, offset, fp8, n_rows, n_cols)
    statistics = (statistics_ptr, n_statistics)
    rows = tile_rows(tl.program_id(0), ROWS)
    row_mask = rows < n_rows
    tile_cols = tl.arange(0, COLS)[None, :]
    mean, sums = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    squares = sums
    if PARTS == 0:
        if CENTER:
            for start in range(0, n_cols, COLS):
                sums += _load_input(inputs, rows, start + tile_cols, row_mask & (start + tile_cols < n_cols), SUM_DTYPE)
            mean = tl.div_rn(row_sum(sums), tl.cast(n_cols, tl.float32))
        for start in range(0, n_cols, COLS):
            mask = row_mask & (start + tile_cols < n_cols)
            centered = tl.where(mask, _load_input(inputs, rows, start + tile_cols, mask, SUM_DTYPE) - mean, 0.0)
            squares += centered * centered
        rstd = _store_statistics(statistics, squares, mean, rows, n_cols, eps)
        for start in range(0, n_cols, COLS):
            mask = row_mask & (start + tile_cols < n_cols)
            x = _load_input(inputs, rows, start + tile_cols, mask, SUM_DTYPE)
            _store_output(outputs, x, (x - mean) * rstd, (), rows, start, mask)
    else:
        masks, parts, affines, deviations = (), (), (), ()
        for i in tl.static_range(PARTS):
            affine = load_affine(weight_ptr, bias_ptr, offset, i * COLS + tile_cols, n_cols) if PRELOAD_AFFINE else ()
            affines += (affine,)  # type: ignore[assignment]
        if PRELOAD_AFFINE and not CENTER:  # LayerNorm's loads come early anyway, and this would cost it 2%
            tl.debug_barrier()  # or ptxas issues the weight's loads only once the rows have arrived
        for i in tl.static_range(PARTS):
            cols = i * COLS + tile_cols
            masks += (row_mask & (cols < n_cols) if i == PARTS - 1 else row_mask,)  # type: ignore[assignment]
            parts += (_load_input(inputs, rows, cols, masks[i], SUM_DTYPE),)  # type: ignore[assignment]
            sums = parts[i] if i == 0 else sums + parts[i]
        if CENTER:
            mean = tl.div_rn(row_sum(sums), tl.cast(n_cols, tl.float32))
        for i in tl.static_range(PARTS):
            deviations += (parts[i] - tl.where(masks[i], mean, 0.0) if CENTER else parts[i],)  # type: ignore[assignment]
            squares += deviations[i] * deviations[i]
        rstd = _store_statistics(statistics, squares, mean, rows, n_cols, eps)
        for i in tl.static_range(PARTS):
            _store_output(outputs, parts[i], deviations[i] * rstd, affines[i], rows, i * COLS, masks[i])


def _forward_tile(n_cols: int) -> RowTile:
    """Splits a row far short of a power of two into 3 or 5 tiles, since padding costs as much as real columns.

    The sizes were measured on an H100.
    """
    whole = streaming_tile(n_cols, max_cols=_MAX_REGISTER_COLS)
    eighths = ceil_div(8 * n_cols, whole.cols)
    if eighths > 6 or n_cols <= 256:
        return whole
    if 512 < n_cols <= 2048:
        return row_tile(whole.cols // 4, max_cols=512, elements=whole.cols // 2, per_thread=16)
    return row_tile(whole.cols // (4 if eighths == 6 else 8), max_cols=_MAX_REGISTER_COLS, elements=1024, per_thread=8)


def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    options: NormOptions,
) -> Tensors:
    """Returns y, the sum, y's FP8 values and scales, and the statistics."""
    n_rows, n_cols = x.shape[:-1].numel(), x.shape[-1]
    y = x.new_empty(x.shape, dtype=options.dtype)
    total = None if residual is None else x.new_empty(x.shape, dtype=options.sum_dtype)
    statistics = x.new_empty((n_rows * options.has_backward, 2), dtype=torch.float32)  # rstd, mean
    tile = _forward_tile(n_cols)
    parts = ceil_div(n_cols, tile.cols) if n_cols <= _MAX_REGISTER_COLS else 0
    # Preloading takes registers. That slows wider rows with a bias, and with a residual it gains nothing.
    preload = residual is None and n_cols <= (4096 if bias is None else 1024)
    fp8 = Operand.empty_in_fp8(y, n_rows, n_cols, 1) if options.fp8 and tile.cols >= FP8_BLOCK else None
    launch(
        norm_forward_kernel, (ceil_div(n_rows, tile.rows) if n_cols else 0,),
        y, total, statistics, *rows_and_stride(x), *rows_and_stride(residual),
        contiguous(weight), contiguous(bias), seed, () if fp8 is None else fp8.as_arguments(),
        n_rows, statistics.shape[0], n_cols, options.eps, options.offset or None, options.dropout,
        CENTER=options.center, PARTS=parts, PRELOAD_AFFINE=preload, **tile.constants(), **pdl_options(x),
    )  # fmt: skip
    return y, x if total is None and options.fork else total, *(fp8 or (None, None)), statistics
