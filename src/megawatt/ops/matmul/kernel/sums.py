"""The sums of a matrix's columns, which are a bias's gradient. PyTorch's take three times as long on an H200."""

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
    """A program strides over the rows of some columns, and writes its sums as one row."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for index in tl.range(tl.program_id(1), tl.cdiv(count, ROWS).to(tl.int32), tl.num_programs(1), num_stages=3):
        rows = tile_rows(index, ROWS)
        sums += load_tile(x_ptr, stride_x, rows, cols, (rows < count) & (cols < width))
    store_tile(out_ptr, width, tl.program_id(1), cols, cols < width, tl.sum(sums, 0, keep_dims=True))


def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp32, and in a fixed order."""
    x, card, (count, width) = as_rows(x), device_info(x), x.shape
    wide, narrow = (1024, 1024) if card == INTERPRETER else (128, 32)
    shares = min(ceil_div(8 * card.sm_count, max(ceil_div(width, wide), 1)), 128)
    partials, out = x.new_empty((shares, width), dtype=torch.float32), x.new_empty(width, dtype=dtype)
    launch(
        column_sums_kernel, (ceil_div(width, wide), shares), partials, x, x.stride(0), count, width, ROWS=32, COLS=wide
    )
    launch(column_sums_kernel, (ceil_div(width, narrow), 1), out, partials, width, shares, width, ROWS=64, COLS=narrow)
    return out
