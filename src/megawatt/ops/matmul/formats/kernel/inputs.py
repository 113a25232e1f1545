"""Rounds a layer's input to e4m3, as a checkpoint with quantised activations asks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.formats.reference import E4M3_MAX
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import load_tile, row_tile, store_tile, tile_rows

_E4M3_MAX = tl.constexpr(E4M3_MAX)


@triton.jit
def _round_to_e4m3(x):
    """Rounds to even, by adding a number whose last place is x's in e4m3. sm_80 has no such conversion."""
    x = tl.where(tl.abs(x) > _E4M3_MAX, tl.where(x < 0, -_E4M3_MAX, _E4M3_MAX), x)
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
    return x + shift - shift


@triton.jit(do_not_specialize=["groups"])
def quantize_input_kernel(
    out_ptr, x_ptr, scale_ptr, groups, width, EPSILON: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns ROWS groups and reads them twice: for each one's absolute maximum, then from L2 to round them."""
    rows, cols = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    dtype = x_ptr.dtype.element_ty
    if scale_ptr is None:
        amax = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, width, COLS):
            mask = (rows < groups) & (start + cols < width)
            amax = tl.maximum(amax, tl.abs(load_tile(x_ptr, width, rows, start + cols, mask)))
        scales = tl.div_rn(tl.max(amax, 1, keep_dims=True), _E4M3_MAX).to(dtype).to(tl.float32)
        scales = tl.where(scales == 0, EPSILON, scales)
    else:
        scales = tl.load(scale_ptr).to(tl.float32)
    for start in range(0, width, COLS):
        mask = (rows < groups) & (start + cols < width)
        scaled = tl.div_rn(load_tile(x_ptr, width, rows, start + cols, mask), scales).to(dtype).to(tl.float32)
        store_tile(out_ptr, width, rows, start + cols, mask, _round_to_e4m3(scaled) * scales)


def quantize_input(x: Tensor, group: int | None, static_scale: Tensor | None) -> tuple[Tensor]:
    out, width = x.new_empty(x.shape), group or x.shape[-1]
    tile, groups = row_tile(width, max_cols=4096, elements=2048, per_thread=16), x.numel() // width
    launch(
        quantize_input_kernel, (ceil_div(groups, tile.rows),), out, x.contiguous(), static_scale, groups, width,
        EPSILON=torch.finfo(x.dtype).eps, **tile.constants(),
    )  # fmt: skip
    return (out,)
