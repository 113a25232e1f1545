"""Conversion to scaled FP8 (e4m3), whose largest value is 448."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from megawatt.runtime.emulation import emulated

_IS_EMULATED = tl.constexpr(emulated() is not None)


@triton.jit
def fp8_scale(amax):
    """Returns the scale that maps `amax` to 448. Its lower bound keeps a block of zeros from dividing by zero."""
    return tl.maximum(amax * (1.0 / 448.0), 1e-30)


@triton.jit
def to_fp8(x, scale):
    x *= 1.0 / scale
    if _IS_EMULATED or not cuda_capability_geq(9):
        # For sm_89 Triton first truncates to fp16, which can make a tie. Rounding to odd there keeps the result exact.
        bits = x.to(tl.int32, bitcast=True)
        x = (bits | (((bits & 0x1FFF) + 0x1FFF) & 0x2000)).to(tl.float32, bitcast=True)
    return x.to(tl.float8e4nv)


@triton.jit
def store_fp8_rows(target, tile, rows, first_col, row_count, width):
    """Stores a tile in row-major FP8, with one scale for every 128 columns of each row."""
    values_ptr, stride_values, scales_ptr, stride_scales = target
    groups = tile.reshape([tile.shape[0], tile.shape[1] // 128, 128])
    scales, blocks = fp8_scale(tl.max(tl.abs(groups), 2)), first_col // 128 + tl.arange(0, groups.shape[1])[None, :]
    scale_ptrs = scales_ptr + blocks.to(tl.int64) * stride_scales + rows
    tl.store(scale_ptrs, scales, (rows < row_count) & (blocks * 128 < width))
    values = to_fp8(groups, scales[:, :, None]).reshape(tile.shape)
    cols = first_col + tl.arange(0, tile.shape[1])[None, :]
    tl.store(values_ptr + rows * stride_values + cols, values, (rows < row_count) & (cols < tl.cdiv(width, 16) * 16))
