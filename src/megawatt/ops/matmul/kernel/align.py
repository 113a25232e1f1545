"""Copies operands whose rows are not 16-byte aligned, since loading those in place costs more than the copy."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import row_tile, tile_rows


@triton.jit(do_not_specialize=["stride_batch", "stride_row", "rows", "count", "width"])
def align_rows_kernel(
    out_ptr, x_ptr, stride_batch: tl.int64, stride_row: tl.int64, stride_col, rows, count: tl.int64, width,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of the batch's `count` rows, and copies it into rows padded with zeros to 16 elements."""
    col_blocks, padded = tl.cdiv(width, COLS), tl.cdiv(width, 16) * 16
    flat_rows = tile_rows(tl.program_id(0) // col_blocks, ROWS)
    cols = tl.cast(tl.program_id(0) % col_blocks, tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    offsets = flat_rows // rows * stride_batch + flat_rows % rows * stride_row + cols * stride_col
    tile = tl.load(x_ptr + offsets, (flat_rows < count) & (cols < width), 0.0)
    tl.store(out_ptr + flat_rows * padded + cols, tile, (flat_rows < count) & (cols < padded))


def is_aligned(x: Tensor) -> bool:
    """Returns whether the rows are contiguous and start at multiples of 16 bytes."""
    *outer, inner = x.stride()
    vector = 16 // x.itemsize
    return inner == 1 and outer[-1] > 0 and outer[0] % vector == outer[-1] % vector == x.data_ptr() % 16 == 0


def aligned(x: Tensor) -> Tensor:
    """Returns `x`, a matrix or a batch of them, if it `is_aligned`, and otherwise an aligned copy."""
    if is_aligned(x):
        return x
    if x.ndim == 3 and x.stride(0) == 0 and len(x) > 1:
        return aligned(x[0]).expand(x.shape)
    *_, rows, width = x.shape
    out = x.new_empty((*x.shape[:-1], ceil_div(width, 16) * 16))
    elements = 1 << 17 if device_info(x) == INTERPRETER and x.numel() > 1 << 17 else 4096
    count, tile = x.shape[:-1].numel(), row_tile(out.shape[-1], max_cols=512, elements=elements, per_thread=16)
    grid = (ceil_div(count, tile.rows) * ceil_div(width, tile.cols),)
    launch(align_rows_kernel, grid, out, x, x.stride(0), *x.stride()[-2:], rows, count, width, **tile.constants())
    return out[..., :width]


def is_transposed(x: Tensor) -> bool:
    """Returns whether `x` is column-major, or is cheaper to align as such."""
    return x.stride(-2) == 1 and not is_aligned(x) and (x.stride(-1) != 1 or x.shape[-2] > x.shape[-1])


def aligned_either_way(x: Tensor) -> Tensor:
    """Returns `x` aligned, as whichever of row-major and column-major is cheaper."""
    return aligned(x.mT).mT if is_transposed(x) else aligned(x)
