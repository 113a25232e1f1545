"""One forward and one backward kernel for RMSNorm and LayerNorm, with or without a residual."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.operands import Operand
from megawatt.ops.matmul.product import FP8_BLOCK
from megawatt.ops.norm.op import NormOptions
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import card_of
from megawatt.runtime.launch import ceil_div, launch, power_of_two
from megawatt.tiles.dropout import dropout_factor
from megawatt.tiles.fp8 import store_fp8_rows
from megawatt.tiles.overlap import await_previous_kernel, overlapping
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
def _load_affine(weight_ptr, bias_ptr, offset, cols, width):
    scale, shift = 1.0, 0.0
    if weight_ptr is not None:
        scale = tl.load(weight_ptr + cols, cols < width, 1.0).to(tl.float32)
        if offset is not None:
            scale += tl.cast(offset, tl.float32)
    if bias_ptr is not None:
        shift = tl.load(bias_ptr + cols, cols < width, 0.0).to(tl.float32)
    return scale, shift


@triton.jit
def _store_output(sink, total, unit, rows, start, mask):
    """The columns from `start` on, given their sum and their normalised values."""
    y_ptr, sum_ptr, weight_ptr, bias_ptr, offset, fp8, modulation, count, width = sink
    cols = start + tl.arange(0, unit.shape[1])[None, :]
    if sum_ptr is not None:
        store_tile(sum_ptr, width, rows, cols, mask, total)
    scale, shift = _load_affine(weight_ptr, bias_ptr, offset, cols, width)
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
def _forward(
    y_ptr, sum_ptr, statistics_ptr, x_ptr, stride_x, residual_ptr, stride_residual, weight_ptr, bias_ptr, seed_ptr,
    fp8, modulation, count: tl.int64, width, eps, offset, dropout,
    CENTER: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows and holds them in registers, as PARTS tiles. Rows that do not fit have no PARTS, and are
    read once per pass.

    The variance is taken around the mean, never as a difference of squares.
    """
    await_previous_kernel(OVERLAPS)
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
            _store_output(sink, x, (x - mean) * rstd, rows, start, mask)
    else:
        masks, parts, deviations = (), (), ()
        for at in tl.static_range(PARTS):
            masks += (row_mask & (at * COLS + lanes < width) if at == PARTS - 1 else row_mask,)  # type: ignore[assignment]
            parts += (_load_input(source, rows, at * COLS + lanes, masks[at], SUM_DTYPE),)  # type: ignore[assignment]
            sums = parts[at] if at == 0 else sums + parts[at]
        if CENTER:
            mean = tl.div_rn(row_sum(sums), tl.cast(width, tl.float32))
        for at in tl.static_range(PARTS):
            deviations += (parts[at] - tl.where(masks[at], mean, 0.0) if CENTER else parts[at],)  # type: ignore[assignment]
            squares += deviations[at] * deviations[at]
        rstd = _settle(statistics_ptr, squares, mean, rows, row_mask, width, eps)
        for at in tl.static_range(PARTS):
            _store_output(sink, parts[at], deviations[at] * rstd, rows, at * COLS, masks[at])


def _forward_tile(width: int) -> RowTile:
    """A row far short of a power of two is cut into 3 or 5 tiles, since masked lanes cost as live ones do. From 513 to
    2,048 that gained nothing on an H100.
    """
    whole = streaming_tile(width, widest=_WIDEST_HELD)
    eighths = ceil_div(8 * width, whole.cols)
    if eighths > 6 or not (256 < width <= 512 or width > 2048):
        return whole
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
    tile = _forward_tile(width)
    parts = ceil_div(width, tile.cols) if width <= _WIDEST_HELD else 0
    fp8 = Operand.empty_in_fp8(y, count, width, 1) if options.fp8 and tile.cols >= FP8_BLOCK else None
    launch(
        _forward, (ceil_div(count, tile.rows) if width else 0,),
        y, total, statistics, *rows_and_stride(x), *rows_and_stride(residual), _dense(weight), _dense(bias), seed,
        () if fp8 is None else fp8.as_arguments(), vectors,
        count, width, options.eps, options.offset or None, options.dropout,
        CENTER=options.center, PARTS=parts, **tile.constants(), **overlapping(x),
    )  # fmt: skip
    return y, x if total is None and options.fork else total, *(fp8 or (None, None)), statistics


@triton.jit
def _load_unit(kept_ptr, stride_kept, statistics_ptr, rows, cols, row_mask, mask, scale, shift, CENTER, INVERTIBLE):
    """The normalised input before its affine map, and 1 / deviation."""
    kept = load_tile(kept_ptr, stride_kept, rows, cols, mask)
    rstd = tl.load(statistics_ptr + 2 * rows, row_mask, 0.0)
    if INVERTIBLE:
        unit = tl.where(mask, (kept - shift) / scale, 0.0)
    elif CENTER:
        unit = (kept - tl.load(statistics_ptr + 2 * rows + 1, row_mask, 0.0)) * rstd
    else:
        unit = kept * rstd
    return unit, rstd


@triton.jit
def _project_wide_rows(
    projections_ptr, dy_ptr, stride_dy, kept_ptr, stride_kept, statistics_ptr, weight_ptr, bias_ptr, width, offset,
    CENTER: tl.constexpr, INVERTIBLE: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program takes the two sums over one row that the backward cannot, since it sees only some columns."""
    rows = tile_rows(tl.program_id(0), 1)
    along_unit, along_ones = tl.zeros([1, COLS], tl.float32), tl.zeros([1, COLS], tl.float32)
    for start in range(0, width, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        mask = cols < width
        scale, shift = _load_affine(weight_ptr, bias_ptr, offset, cols, width)
        unit, _ = _load_unit(
            kept_ptr, stride_kept, statistics_ptr, rows, cols, rows >= 0, mask, scale, shift, CENTER, INVERTIBLE
        )
        dunit = load_tile(dy_ptr, stride_dy, rows, cols, mask) * scale
        along_unit += dunit * unit
        along_ones += dunit
    tl.store(projections_ptr + 2 * rows, row_sum(along_unit))
    tl.store(projections_ptr + 2 * rows + 1, row_sum(along_ones))


@triton.jit(do_not_specialize=["count"])
def _backward(
    dy_ptr, stride_dy, kept_ptr, stride_kept, statistics_ptr, weight_ptr, bias_ptr, dsum_ptr, stride_dsum, seed_ptr,
    projections_ptr, dx_ptr, ddropped_ptr, partials_ptr, count: tl.int64, width, offset, dropout,
    CENTER: tl.constexpr, INVERTIBLE: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Persistent: a program strides over the rows, and keeps its share of dweight and dbias in registers.

    It then writes that share as one partial row, so that the sum needs no atomics and repeats bit for bit.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    scale, shift = _load_affine(weight_ptr, bias_ptr, offset, cols, width)
    dweight, dbias = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for index in tl.range(program, tl.cdiv(count, ROWS).to(tl.int32), programs, num_stages=STAGES):
        rows = tile_rows(index, ROWS)
        row_mask = rows < count
        mask = row_mask & (cols < width)
        dy = load_tile(dy_ptr, stride_dy, rows, cols, mask)
        unit, rstd = _load_unit(
            kept_ptr, stride_kept, statistics_ptr, rows, cols, row_mask, mask, scale, shift, CENTER, INVERTIBLE
        )
        if dsum_ptr is not None:
            dsum = load_tile(dsum_ptr, stride_dsum, rows, cols, mask)
        dweight += dy * unit
        dbias += dy
        if dx_ptr is not None:
            dunit = dy * scale
            if projections_ptr is None:
                along_unit, along_ones = row_sum(dunit * unit), row_sum(dunit)
            else:
                along_unit = tl.load(projections_ptr + 2 * rows, row_mask, 0.0)
                along_ones = tl.load(projections_ptr + 2 * rows + 1, row_mask, 0.0)
            if CENTER:
                # A lone element has no gradient, and a fused multiply-add would leave it a rounding error.
                dunit = tl.zeros_like(dunit) if COLS == 1 else dunit - along_ones / width
            dx = (dunit - unit * (along_unit / width)) * rstd
            if dsum_ptr is not None:
                dx += dsum
            store_tile(dx_ptr, width, rows, cols, mask, dx)
            if ddropped_ptr is not None:
                factor = dropout_factor(tl.load(seed_ptr), 0, rows, cols, dropout)
                store_tile(ddropped_ptr, width, rows, cols, mask, dx * factor)
    partial = tl.cast(program, tl.int64) * 2
    if DWEIGHT:
        store_tile(partials_ptr, width, partial, cols, cols < width, tl.sum(dweight, 0, keep_dims=True))
    if DBIAS:
        store_tile(partials_ptr, width, partial + 1, cols, cols < width, tl.sum(dbias, 0, keep_dims=True))


@triton.jit
def _sum_columns(out_ptr, partials_ptr, count, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for index in range(tl.cdiv(count, ROWS)):
        rows = tile_rows(index, ROWS)
        sums += load_tile(partials_ptr, 2 * width, rows, cols, (rows < count) & (cols < width))
    store_tile(out_ptr, 0, 0, cols, cols < width, tl.sum(sums, 0, keep_dims=True))


@triton.jit(do_not_specialize=["count"])
def _sum_partials(partials_ptr, dweight_ptr, dbias_ptr, count, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A program owns COLS columns of one parameter's gradient."""
    if tl.program_id(1) == 0:
        if dweight_ptr is not None:
            _sum_columns(dweight_ptr, partials_ptr, count, width, ROWS, COLS)
    elif dbias_ptr is not None:
        _sum_columns(dbias_ptr, partials_ptr + width, count, width, ROWS, COLS)


def backward_plan(width: int, element_bytes: int, shared_bytes: int) -> tuple[RowTile, int, int]:
    """The tile, its pipeline stages, and the programs on each multiprocessor. Measured on an H100."""
    per_thread = 32 if 512 <= width <= 2048 and width % 16 == 0 else 16  # more would spill with narrow loads
    elements = min(4096, 32 * power_of_two(width))
    tile = row_tile(width, widest=8192 if width <= 8192 else 4096, elements=elements, per_thread=per_thread)
    resident = min(8192 // (tile.rows * tile.cols), 8)
    prefetched = 2 * element_bytes * tile.rows * tile.cols
    return tile, 3 if resident * (prefetched + 16384) <= shared_bytes else 1, resident


def norm_backward(
    dy: Tensor | None,
    dsum: Tensor | None,
    kept: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    statistics: Tensor,
    needs: Sequence[bool],
    options: NormOptions,
) -> Tensors:
    """Returns the gradients of x under dropout, of the sum, of the weight and of the bias."""
    count, width = statistics.shape[0], kept.shape[-1]
    dy = torch.zeros_like(kept) if dy is None else dy
    dx = kept.new_empty(kept.shape, dtype=options.sum_dtype) if needs[0] or needs[1] else None
    ddropped = torch.empty_like(dx) if dx is not None and seed is not None and needs[0] else None
    dweight = weight.new_empty(width) if weight is not None and needs[2] else None
    dbias = bias.new_empty(width) if bias is not None and needs[3] else None

    card = card_of(kept)
    element_bytes = dy.itemsize + kept.itemsize + (0 if dsum is None else dsum.itemsize)
    tile, stages, resident = backward_plan(width, element_bytes, card.shared_bytes)
    col_blocks = ceil_div(width, tile.cols)
    programs = torch.sym_min(ceil_div(count, tile.rows), ceil_div(card.processors * resident, max(col_blocks, 1)))
    partials = None if dweight is None and dbias is None else statistics.new_empty((programs, 2, width))
    inputs = (*rows_and_stride(dy), *rows_and_stride(kept), statistics, _dense(weight), _dense(bias))
    variant = {"CENTER": options.center, "INVERTIBLE": options.invertible}

    projections = None
    if col_blocks > 1 and dx is not None:
        projections = torch.empty_like(statistics)
        launch(
            _project_wide_rows, (count,), projections, *inputs, width, options.offset or None,
            **variant, COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    launch(
        _backward, (programs, col_blocks),
        *inputs, *rows_and_stride(dsum), seed, projections, dx, ddropped, partials,
        count, width, options.offset or None, options.dropout,
        **variant, DWEIGHT=dweight is not None, DBIAS=dbias is not None, STAGES=stages, **tile.constants(),
    )  # fmt: skip
    if partials is not None:
        cols = 16 if card.processors > 16 else 4096  # narrow, to spread a short row over the card
        grid = (ceil_div(width, cols), 1 if dbias is None else 2)
        launch(_sum_partials, grid, partials, dweight, dbias, programs, width, ROWS=4096 // cols, COLS=cols)
    return ddropped, dx, dweight, dbias


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()
