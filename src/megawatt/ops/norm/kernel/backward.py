"""The backward of RMSNorm and LayerNorm, with or without a residual."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.norm.kernel.affine import dense, load_affine
from megawatt.ops.norm.op import NormOptions
from megawatt.runtime.arithmetic import ceil_div, power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import dropout_factor
from megawatt.tiles.rows import (
    RowTile,
    load_tile,
    row_sum,
    row_tile,
    rows_and_stride,
    store_tile,
    tile_rows,
)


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
def norm_backward_row_sums_kernel(
    projections_ptr, dy_ptr, stride_dy, kept_ptr, stride_kept, statistics_ptr, weight_ptr, bias_ptr, width, offset,
    CENTER: tl.constexpr, INVERTIBLE: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program takes the two sums over one row that the backward cannot, since it sees only some columns."""
    rows = tile_rows(tl.program_id(0), 1)
    along_unit, along_ones = tl.zeros([1, COLS], tl.float32), tl.zeros([1, COLS], tl.float32)
    for start in range(0, width, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        mask = cols < width
        scale, shift = load_affine(weight_ptr, bias_ptr, offset, cols, width)
        unit, _ = _load_unit(
            kept_ptr, stride_kept, statistics_ptr, rows, cols, rows >= 0, mask, scale, shift, CENTER, INVERTIBLE
        )
        dunit = load_tile(dy_ptr, stride_dy, rows, cols, mask) * scale
        along_unit += dunit * unit
        along_ones += dunit
    tl.store(projections_ptr + 2 * rows, row_sum(along_unit))
    tl.store(projections_ptr + 2 * rows + 1, row_sum(along_ones))


@triton.jit(do_not_specialize=["count"])
def norm_backward_kernel(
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
    scale, shift = load_affine(weight_ptr, bias_ptr, offset, cols, width)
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
def norm_backward_params_kernel(
    partials_ptr, dweight_ptr, dbias_ptr, count, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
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

    card = device_info(kept)
    element_bytes = dy.itemsize + kept.itemsize + (0 if dsum is None else dsum.itemsize)
    tile, stages, resident = backward_plan(width, element_bytes, card.shared_bytes)
    col_blocks = ceil_div(width, tile.cols)
    programs = torch.sym_min(ceil_div(count, tile.rows), ceil_div(card.sm_count * resident, max(col_blocks, 1)))
    partials = None if dweight is None and dbias is None else statistics.new_empty((programs, 2, width))
    inputs = (*rows_and_stride(dy), *rows_and_stride(kept), statistics, dense(weight), dense(bias))
    variant = {"CENTER": options.center, "INVERTIBLE": options.invertible}

    projections = None
    if col_blocks > 1 and dx is not None:
        projections = torch.empty_like(statistics)
        launch(
            norm_backward_row_sums_kernel, (count,), projections, *inputs, width, options.offset or None,
            **variant, COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    launch(
        norm_backward_kernel, (programs, col_blocks),
        *inputs, *rows_and_stride(dsum), seed, projections, dx, ddropped, partials,
        count, width, options.offset or None, options.dropout,
        **variant, DWEIGHT=dweight is not None, DBIAS=dbias is not None, STAGES=stages, **tile.constants(),
    )  # fmt: skip
    if partials is not None:
        cols = 16 if card.sm_count > 16 else 4096  # narrow, to spread a short row over the card
        grid = (ceil_div(width, cols), 1 if dbias is None else 2)
        launch(
            norm_backward_params_kernel, grid, partials, dweight, dbias, programs, width, ROWS=4096 // cols, COLS=cols
        )
    return ddropped, dx, dweight, dbias
