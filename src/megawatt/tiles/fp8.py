"""FP8's e4m3, with a scale."""

import triton
import triton.language as tl


@triton.jit
def scale_for(largest):
    """The floor keeps a block of zeros from dividing by zero."""
    return tl.maximum(largest * (1.0 / 448.0), 1e-30)


@triton.jit
def to_fp8(x, scale):
    return (x * (1.0 / scale)).to(tl.float8e4nv)


@triton.jit
def store_fp8_rows(target, tile, rows, start, count, width):
    """With a scale for every 128 columns from `start`. `target` is (values, stride, scales, stride)."""
    runs = tile.reshape([tile.shape[0], tile.shape[1] // 128, 128])
    scales, blocks = scale_for(tl.max(tl.abs(runs), 2)), start // 128 + tl.arange(0, runs.shape[1])[None, :]
    tl.store(target[2] + blocks.to(tl.int64) * target[3] + rows, scales, (rows < count) & (blocks * 128 < width))
    values, cols = to_fp8(runs, scales[:, :, None]).reshape(tile.shape), start + tl.arange(0, tile.shape[1])[None, :]
    tl.store(target[0] + rows * target[1] + cols, values, (rows < count) & (cols < tl.cdiv(width, 16) * 16))
