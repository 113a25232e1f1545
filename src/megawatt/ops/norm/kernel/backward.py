"""The backward of RMSNorm and LayerNorm, with or without a residual."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.norm.kernel.affine import contiguous, load_affine
from megawatt.ops.norm.op import NormOptions
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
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
def _load_x_hat(saved_ptr, stride_saved, statistics_ptr, rows, cols, row_mask, mask, scale, shift, CENTER, INVERTIBLE):
    """Returns x_hat, the normalised input before the weight and the bias, and rstd.

    The saved tensor is the norm's input, or its output if INVERTIBLE.
    """
    saved = load_tile(saved_ptr, stride_saved, rows, cols, mask)
    rstd = tl.load(statistics_ptr + 2 * rows, row_mask, 0.0)
    if INVERTIBLE:
        x_hat = tl.where(mask, (saved - shift) / scale, 0.0)
    elif CENTER:
        x_hat = (saved - tl.load(statistics_ptr + 2 * rows + 1, row_mask, 0.0)) * rstd
    else:
        x_hat = saved * rstd
    return x_hat, rstd


@triton.jit
def norm_backward_row_sums_kernel(
    row_sums_ptr, dy_ptr, stride_dy, saved_ptr, stride_saved, statistics_ptr, weight_ptr, bias_ptr, n_cols, offset,
    CENTER: tl.constexpr, INVERTIBLE: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one row, and stores sum(dx_hat * x_hat) and sum(dx_hat).

    This runs first for rows that are too wide for one program of `norm_backward_kernel`.
    """
    rows = tile_rows(tl.program_id(0), 1)
    dot_sum, grad_sum = tl.zeros([1, COLS], tl.float32), tl.zeros([1, COLS], tl.float32)
    for start in range(0, n_cols, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        mask = cols < n_cols
        scale, shift = load_affine(weight_ptr, bias_ptr, offset, cols, n_cols)
        x_hat, _ = _load_x_hat(
            saved_ptr, stride_saved, statistics_ptr, rows, cols, rows >= 0, mask, scale, shift, CENTER, INVERTIBLE
        )
        dx_hat = load_tile(dy_ptr, stride_dy, rows, cols, mask) * scale
        dot_sum += dx_hat * x_hat
        grad_sum += dx_hat
    tl.store(row_sums_ptr + 2 * rows, row_sum(dot_sum))
    tl.store(row_sums_ptr + 2 * rows + 1, row_sum(grad_sum))


@triton.jit(do_not_specialize=["n_rows"])
def norm_backward_kernel(
    dy_ptr, stride_dy, saved_ptr, stride_saved, statistics_ptr, weight_ptr, bias_ptr, dsum_ptr, stride_dsum, seed_ptr,
    row_sums_ptr, dx_ptr, dx_own_ptr, partials_ptr, n_rows: tl.int64, n_cols, offset, dropout,
    CENTER: tl.constexpr, INVERTIBLE: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A persistent program strides over the rows, and accumulates COLS columns of dweight and dbias in registers.

    With dx_hat = dy * weight, dx = (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat)) * rstd + dsum. RMSNorm
    leaves out mean(dx_hat). The program's dweight and dbias each become one row of `partials`, so that their reduction
    needs no atomics and is deterministic.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    scale, shift = load_affine(weight_ptr, bias_ptr, offset, cols, n_cols)
    dweight, dbias = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for index in tl.range(program, tl.cdiv(n_rows, ROWS).to(tl.int32), programs, num_stages=STAGES):
        rows = tile_rows(index, ROWS)
        row_mask = rows < n_rows
        mask = row_mask & (cols < n_cols)
        dy = load_tile(dy_ptr, stride_dy, rows, cols, mask)
        x_hat, rstd = _load_x_hat(
            saved_ptr, stride_saved, statistics_ptr, rows, cols, row_mask, mask, scale, shift, CENTER, INVERTIBLE
        )
        if dsum_ptr is not None:
            dsum = load_tile(dsum_ptr, stride_dsum, rows, cols, mask)
        dweight += dy * x_hat
        dbias += dy
        if dx_ptr is not None:
            dx_hat = dy * scale
            if row_sums_ptr is None:
                dot_sum, grad_sum = row_sum(dx_hat * x_hat), row_sum(dx_hat)
            else:
                dot_sum = tl.load(row_sums_ptr + 2 * rows, row_mask, 0.0)
                grad_sum = tl.load(row_sums_ptr + 2 * rows + 1, row_mask, 0.0)
            if CENTER:
                # A row of one element has no gradient, and a fused multiply-add would leave it a rounding error.
                dx_hat = tl.zeros_like(dx_hat) if COLS == 1 else dx_hat - grad_sum / n_cols
            dx = (dx_hat - x_hat * (dot_sum / n_cols)) * rstd
            if dsum_ptr is not None:
                dx += dsum
            store_tile(dx_ptr, n_cols, rows, cols, mask, dx)
            if dx_own_ptr is not None:
                factor = 1.0 if seed_ptr is None else dropout_factor(tl.load(seed_ptr), 0, rows, cols, dropout)
                store_tile(dx_own_ptr, n_cols, rows, cols, mask, dx * factor)
    partial_row = tl.cast(program, tl.int64) * 2
    if DWEIGHT:
        store_tile(partials_ptr, n_cols, partial_row, cols, cols < n_cols, tl.sum(dweight, 0, keep_dims=True))
    if DBIAS:
        store_tile(partials_ptr, n_cols, partial_row + 1, cols, cols < n_cols, tl.sum(dbias, 0, keep_dims=True))


@triton.jit
def _sum_columns(out_ptr, partials_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for index in range(tl.cdiv(n_rows, ROWS)):
        rows = tile_rows(index, ROWS)
        sums += load_tile(partials_ptr, 2 * n_cols, rows, cols, (rows < n_rows) & (cols < n_cols))
    store_tile(out_ptr, 0, 0, cols, cols < n_cols, tl.sum(sums, 0, keep_dims=True))


@triton.jit(do_not_specialize=["n_rows"])
def norm_backward_params_kernel(
    partials_ptr, dweight_ptr, dbias_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns COLS columns of dweight or of dbias, and sums their partial rows in a fixed order."""
    if tl.program_id(1) == 0:
        if dweight_ptr is not None:
            _sum_columns(dweight_ptr, partials_ptr, n_rows, n_cols, ROWS, COLS)
    elif dbias_ptr is not None:
        _sum_columns(dbias_ptr, partials_ptr + n_cols, n_rows, n_cols, ROWS, COLS)


def sum_partials(partials: Tensor, first: Tensor | None, second: Tensor | None) -> None:
    """Sums `partials` [programs, 2, N] over the programs, into the gradients of two parameters."""
    programs, _, n_cols = partials.shape
    cols = 16 if device_info(partials).sm_count > 16 else 4096  # narrow, to spread a short row over the SMs
    grid = (ceil_div(n_cols, cols), 1 if second is None else 2)
    launch(norm_backward_params_kernel, grid, partials, first, second, programs, n_cols, ROWS=4096 // cols, COLS=cols)


def backward_config(n_cols: int, element_bytes: int, shared_bytes: int) -> tuple[RowTile, int, int]:
    """Returns the tile, the pipeline stages and the programs per SM. Measured on an H100."""
    per_thread = 32 if 512 <= n_cols <= 2048 and n_cols % 16 == 0 else 16  # more would spill with narrow loads
    elements = min(4096, 32 * next_power_of_two(n_cols))
    tile = row_tile(n_cols, max_cols=8192 if n_cols <= 8192 else 4096, elements=elements, per_thread=per_thread)
    per_sm = min(8192 // (tile.rows * tile.cols), 8)
    prefetched = 2 * element_bytes * tile.rows * tile.cols
    return tile, 3 if per_sm * (prefetched + 16384) <= shared_bytes else 1, per_sm


def norm_backward(
    dy: Tensor | None,
    dsum: Tensor | None,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    statistics: Tensor,
    needs: Sequence[bool],
    options: NormOptions,
) -> Tensors:
    """Returns the gradients of x if that is not the sum's, of the sum, of the weight and of the bias."""
    needs_dx, needs_dresidual, needs_dweight, needs_dbias, _ = needs
    n_rows, n_cols = statistics.shape[0], saved.shape[-1]
    dy = torch.zeros_like(saved) if dy is None else dy
    dx = saved.new_empty(saved.shape, dtype=options.sum_dtype) if needs_dx or needs_dresidual else None
    # Under autocast a branch is narrower than the residual, and autograd would take another pass to cast its gradient.
    differs = seed is not None or options.x_dtype != options.sum_dtype
    dx_own = saved.new_empty(saved.shape, dtype=options.x_dtype) if differs and needs_dx else None
    dweight = weight.new_empty(n_cols) if weight is not None and needs_dweight else None
    dbias = bias.new_empty(n_cols) if bias is not None and needs_dbias else None

    device = device_info(saved)
    element_bytes = dy.itemsize + saved.itemsize + (0 if dsum is None else dsum.itemsize)
    tile, stages, per_sm = backward_config(n_cols, element_bytes, device.shared_bytes)
    col_blocks = ceil_div(n_cols, tile.cols)
    programs = torch.sym_min(ceil_div(n_rows, tile.rows), ceil_div(device.sm_count * per_sm, max(col_blocks, 1)))
    partials = None if dweight is None and dbias is None else statistics.new_empty((programs, 2, n_cols))
    inputs = (*rows_and_stride(dy), *rows_and_stride(saved), statistics, contiguous(weight), contiguous(bias))
    variant = {"CENTER": options.center, "INVERTIBLE": options.invertible}

    row_sums = None
    if col_blocks > 1 and dx is not None:
        row_sums = torch.empty_like(statistics)
        launch(
            norm_backward_row_sums_kernel, (n_rows,), row_sums, *inputs, n_cols, options.offset or None,
            **variant, COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    launch(
        norm_backward_kernel, (programs, col_blocks),
        *inputs, *rows_and_stride(dsum), seed, row_sums, dx, dx_own, partials,
        n_rows, n_cols, options.offset or None, options.dropout,
        **variant, DWEIGHT=dweight is not None, DBIAS=dbias is not None, STAGES=stages, **tile.constants(),
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, dweight, dbias)
    return dx_own, dx, dweight, dbias
