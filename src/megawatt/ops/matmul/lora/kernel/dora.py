"""DoRA's kernels: the row norms of the adapted weight, and the scaling of the output's columns by magnitude / norm."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.kernel.sums import column_sums
from megawatt.ops.matmul.lora.options import DoraOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import exact_dot_precision
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import load_tile, row_sum, rows_and_stride, store_tile, tile_rows

_NORM_ROWS, _ROWS, _COLS, _RANKS = (tl.constexpr(n) for n in (16, 32, 256, 16))


@triton.jit
def dora_norms_kernel(
    out_ptr, weight_ptr, strides, down_ptr, up_ptr, count, width, rank, scale, PRECISION: tl.constexpr
):
    """A program owns _NORM_ROWS rows of weight + scale * up @ down, which it forms a tile at a time."""
    stride_row, stride_col = strides
    rows = tile_rows(tl.program_id(0), _NORM_ROWS)
    squares = tl.zeros([_NORM_ROWS, _COLS], tl.float32)
    for start in range(0, width, _COLS):
        cols = start + tl.arange(0, _COLS)[None, :]
        change = tl.zeros([_NORM_ROWS, _COLS], tl.float32)
        for first in range(0, rank, _RANKS):
            ranks = first + tl.arange(0, _RANKS)
            up = load_tile(up_ptr, rank, rows, ranks[None, :], (rows < count) & (ranks[None, :] < rank))
            down = load_tile(down_ptr, width, ranks[:, None], cols, (ranks[:, None] < rank) & (cols < width))
            change = tl.dot(up, down, change, input_precision=PRECISION)  # [_NORM_ROWS, _RANKS] @ [_RANKS, _COLS]
        tile = load_tile(weight_ptr, stride_row, rows, cols.to(tl.int64) * stride_col, (rows < count) & (cols < width))
        tile += tl.cast(scale, tl.float32) * change
        squares += tile * tile
    tl.store(out_ptr + rows, tl.sqrt_rn(row_sum(squares)), rows < count)


@triton.jit(do_not_specialize=["count"])
def dora_scale_kernel(
    out_ptr, x_ptr, stride_x, magnitude_ptr, norms_ptr, addend_ptr, stride_addend, z_ptr, stride_z, partials_ptr,
    count, width,
):  # fmt: skip
    """A program owns [_ROWS, _COLS] of x * magnitude / norms + addend.

    In the backward x is the output's gradient, and the program also stores its part of the magnitude's gradient.
    """
    rows, cols = tile_rows(tl.program_id(0), _ROWS), tl.program_id(1) * _COLS + tl.arange(0, _COLS)[None, :]
    mask, norms = (rows < count) & (cols < width), tl.load(norms_ptr + cols, cols < width, 1.0)
    x = load_tile(x_ptr, stride_x, rows, cols, mask)
    out = x * tl.div_rn(tl.load(magnitude_ptr + cols, cols < width).to(tl.float32), norms)
    if addend_ptr is not None:
        out += load_tile(addend_ptr, stride_addend, rows, cols, mask)
    store_tile(out_ptr, width, rows, cols, mask, out)
    if partials_ptr is not None:
        sums = tl.sum(x * load_tile(z_ptr, stride_z, rows, cols, mask), 0, keep_dims=True)
        store_tile(partials_ptr, width, tl.program_id(0).to(tl.int64), cols, cols < width, sums / norms)


def dora_forward(
    z: Tensor, addend: Tensor | None, magnitude: Tensor, weight: Tensor, down: Tensor, up: Tensor, options: DoraOptions
) -> Tensors:
    norms = z.new_empty(len(weight), dtype=torch.float32)
    launch(
        dora_norms_kernel, (ceil_div(len(weight), _NORM_ROWS.value),), norms, weight, weight.stride(),
        down.contiguous(), up.contiguous(), *weight.shape, len(down), options.scale,
        PRECISION=exact_dot_precision(weight.dtype),
    )  # fmt: skip
    return _scaled(z, magnitude, norms, addend), norms


def dora_backward(
    dy: Tensor, z: Tensor, magnitude: Tensor, norms: Tensor, needs: Sequence[bool], _: DoraOptions
) -> Tensors:
    blocks = ceil_div(dy.shape[:-1].numel(), _ROWS.value)
    partials = norms.new_empty((blocks, len(norms))) if needs[2] else None
    dz = _scaled(dy, magnitude, norms, None, z, partials)
    return dz, None, None if partials is None else column_sums(partials, magnitude.dtype)


def _scaled(
    x: Tensor,
    magnitude: Tensor,
    norms: Tensor,
    addend: Tensor | None,
    z: Tensor | None = None,
    partials: Tensor | None = None,
) -> Tensor:
    out, count, width = x.new_empty(x.shape), x.shape[:-1].numel(), x.shape[-1]
    launch(
        dora_scale_kernel, (ceil_div(count, _ROWS.value), ceil_div(width, _COLS.value)), out, *rows_and_stride(x),
        magnitude.contiguous(), norms, *rows_and_stride(addend), *rows_and_stride(z), partials, count, width,
        num_warps=8,
    )  # fmt: skip
    return out
