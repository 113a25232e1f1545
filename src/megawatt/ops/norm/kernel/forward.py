"""The forward of RMSNorm and LayerNorm, with or without a residual."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK
from megawatt.ops.matmul.operands import Operand
from megawatt.ops.norm.kernel.affine import dense, load_affine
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

_WIDEST_HELD = 16384


@triton.jit
def _load_by_sample(vectors, rows, cols, mask):
    """`vectors` is (pointer, stride, the rows of a sample)."""
    return load_tile(vectors[0], vectors[1], rows // vectors[2], cols, mask)


@triton.jit
def _load_input(source, rows, cols, mask, SUM_DTYPE: tl.constexpr):
    """x, or gate * dropout(x) + residual rounded as it is stored."""
    x_ptr, stride_x, residual_ptr, stride_residual, seed_ptr, dropout, gate = source
    x = load_tile(x_ptr, stride_x, rows, cols, mask)
    if len(gate) > 0:
        x *= _load_by_sample(gate, rows, cols, mask)
    if seed_ptr is not None:
        x *= dropout_factor(tl.load(seed_ptr), 0, rows, cols, dropout)
    if residual_ptr is not None:
        x = (x + load_tile(residual_ptr, stride_residual, rows, cols, mask)).to(SUM_DTYPE).to(tl.float32)
    return x


@triton.jit
def _store_output(sink, total, unit, affine, rows, start, mask):
    """The columns from `start` on, given their sum and their normalised values. An empty `affine` is read here."""
    y_ptr, sum_ptr, weight_ptr, bias_ptr, offset, fp8, modulation, count, width = sink
    cols = start + tl.arange(0, unit.shape[1])[None, :]
    if sum_ptr is not None:
        store_tile(sum_ptr, width, rows, cols, mask, total)
    scale, shift = affine if len(affine) > 0 else load_affine(weight_ptr, bias_ptr, offset, cols, width)
    y = unit * scale
    y = y if bias_ptr is None else y + shift
    if len(modulation[1]) > 0:
        y *= _load_by_sample(modulation[1], rows, cols, mask) + tl.cast(modulation[3], tl.float32)
        y += _load_by_sample(modulation[2], rows, cols, mask)
    y = y.to(y_ptr.dtype.element_ty)
    store_tile(y_ptr, width, rows, cols, mask, y)
    if len(fp8) > 0:
        store_fp8_rows(fp8, tl.where(mask, y.to(tl.float32), 0.0), rows, start, count, width)


@triton.jit
def _settle(statistics_ptr, squares, mean, rows, row_mask, width, eps):
    rstd = tl.rsqrt(row_sum(squares) / width + tl.cast(eps, tl.float32))
    tl.store(statistics_ptr + 2 * rows, rstd, row_mask)
    tl.store(statistics_ptr + 2 * rows + 1, mean, row_mask)
    return rstd


@triton.jit(do_not_specialize=["count"])
def norm_forward_kernel(
    y_ptr, sum_ptr, statistics_ptr, x_ptr, stride_x, residual_ptr, stride_residual, weight_ptr, bias_ptr, seed_ptr,
    fp8, modulation, count: tl.int64, width, eps, offset, dropout,
    CENTER: tl.constexpr, PARTS: tl.constexpr, EARLY: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows and holds them in registers, as PARTS tiles. Rows that do not fit have no PARTS, and are
    read once per pass. The compiler moves no load above a store, so if EARLY the parameters are read beside the rows.

    The variance is taken around the mean, never as a difference of squares.
    """
    pdl_wait(USE_PDL)
    SUM_DTYPE: tl.constexpr = x_ptr.dtype.element_ty if sum_ptr is None else sum_ptr.dtype.element_ty
    source = (x_ptr, stride_x, residual_ptr, stride_residual, seed_ptr, dropout, modulation[0])
    sink = (y_ptr, sum_ptr, weight_ptr, bias_ptr, offset, fp8, modulation, count, width)
    rows = tile_rows(tl.program_id(0), ROWS)
    row_mask = rows < count
    lanes = tl.arange(0, COLS)[None, :]
    mean, sums = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    squares = sums
    if PARTS == 0:
        if CENTER:
            for start in range(0, width, COLS):
                sums += _load_input(source, rows, start + lanes, row_mask & (start + lanes < width), SUM_DTYPE)
            mean = tl.div_rn(row_sum(sums), tl.cast(width, tl.float32))
        for start in range(0, width, COLS):
            mask = row_mask & (start + lanes < width)
            centered = tl.where(mask, _load_input(source, rows, start + lanes, mask, SUM_DTYPE) - mean, 0.0)
            squares += centered * centered
        rstd = _settle(statistics_ptr, squares, mean, rows, row_mask, width, eps)
        for start in range(0, width, COLS):
            mask = row_mask & (start + lanes < width)
            x = _load_input(source, rows, start + lanes, mask, SUM_DTYPE)
            _store_output(sink, x, (x - mean) * rstd, (), rows, start, mask)
    else:
        masks, parts, affines, deviations = (), (), (), ()
        for at in tl.static_range(PARTS):
            masks += (row_mask & (at * COLS + lanes < width) if at == PARTS - 1 else row_mask,)  # type: ignore[assignment]
            parts += (_load_input(source, rows, at * COLS + lanes, masks[at], SUM_DTYPE),)  # type: ignore[assignment]
            affines += (load_affine(weight_ptr, bias_ptr, offset, at * COLS + lanes, width) if EARLY else (),)  # type: ignore[assignment]
            sums = parts[at] if at == 0 else sums + parts[at]
        if CENTER:
            mean = tl.div_rn(row_sum(sums), tl.cast(width, tl.float32))
        for at in tl.static_range(PARTS):
            deviations += (parts[at] - tl.where(masks[at], mean, 0.0) if CENTER else parts[at],)  # type: ignore[assignment]
            squares += deviations[at] * deviations[at]
        rstd = _settle(statistics_ptr, squares, mean, rows, row_mask, width, eps)
        for at in tl.static_range(PARTS):
            _store_output(sink, parts[at], deviations[at] * rstd, affines[at], rows, at * COLS, masks[at])


def _forward_tile(width: int, is_modulated: bool) -> RowTile:
    """A row far short of a power of two is cut into 3 or 5 tiles, since masked lanes cost as live ones do. The sizes
    were measured on an H100, where the modulated rows of a diffusion Transformer gained nothing.
    """
    whole = streaming_tile(width, widest=_WIDEST_HELD)
    eighths = ceil_div(8 * width, whole.cols)
    if eighths > 6 or width <= 256:
        return whole
    if 512 < width <= 2048:
        return whole if is_modulated else row_tile(whole.cols // 4, widest=512, elements=whole.cols // 2, per_thread=16)
    return row_tile(whole.cols // (4 if eighths == 6 else 8), widest=_WIDEST_HELD, elements=1024, per_thread=8)


def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    options: NormOptions,
    *modulation: Any,
) -> Tensors:
    """`modulation` is as `modulated_norm` takes it."""
    count, width = x.shape[:-1].numel(), x.shape[-1]
    vectors = tuple(() if each is None else (*rows_and_stride(each), x.shape[1]) for each in modulation[:3])
    vectors = (*vectors, modulation[3]) if modulation else ((), ())
    y = x.new_empty(x.shape, dtype=options.dtype)
    total = None if residual is None else x.new_empty(x.shape, dtype=options.sum_dtype)
    statistics = x.new_empty((count, 2), dtype=torch.float32)  # 1 / deviation, mean
    tile = _forward_tile(width, bool(modulation))
    parts = ceil_div(width, tile.cols) if width <= _WIDEST_HELD else 0
    # Early parameters take registers. That slows wider rows with a bias, and beside a residual it gains nothing.
    early = residual is None and not modulation and width <= (4096 if bias is None else 1024)
    fp8 = Operand.empty_in_fp8(y, count, width, 1) if options.fp8 and tile.cols >= FP8_BLOCK else None
    launch(
        norm_forward_kernel, (ceil_div(count, tile.rows) if width else 0,),
        y, total, statistics, *rows_and_stride(x), *rows_and_stride(residual), dense(weight), dense(bias), seed,
        () if fp8 is None else fp8.as_arguments(), vectors,
        count, width, options.eps, options.offset or None, options.dropout,
        CENTER=options.center, PARTS=parts, EARLY=early, **tile.constants(), **pdl_options(x),
    )  # fmt: skip
    return y, x if total is None and options.fork else total, *(fp8 or (None, None)), statistics
