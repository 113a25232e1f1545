"""Column sums of a matrix, which give a bias's gradient. PyTorch's take three times as long on an H200."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import as_rows, load_tile, store_tile, tile_rows


@triton.jit(do_not_specialize=["count"])
def column_sums_kernel(out_ptr, x_ptr, stride_x, count: tl.int64, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A program owns COLS columns and a strided share of the rows. It sums them on chip, and stores one row."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for index in tl.range(tl.program_id(1), tl.cdiv(count, ROWS).to(tl.int32), tl.num_programs(1), num_stages=3):
        rows = tile_rows(index, ROWS)
        sums += load_tile(x_ptr, stride_x, rows, cols, (rows < count) & (cols < width))
    store_tile(out_ptr, width, tl.program_id(1), cols, cols < width, tl.sum(sums, 0, keep_dims=True))


def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the column sums, from a deterministic two-pass reduction in fp32."""
    x, device, (count, width) = as_rows(x), device_info(x), x.shape
    wide, narrow = (1024, 1024) if device == INTERPRETER else (128, 32)
    splits = min(ceil_div(8 * device.sm_count, max(ceil_div(width, wide), 1)), 128)
    partials, out = x.new_empty((splits, width), dtype=torch.float32), x.new_empty(width, dtype=dtype)
    launch(
        column_sums_kernel, (ceil_div(width, wide), splits), partials, x, x.stride(0), count, width, ROWS=32, COLS=wide
    )
    launch(column_sums_kernel, (ceil_div(width, narrow), 1), out, partials, width, splits, width, ROWS=64, COLS=narrow)
    return out
