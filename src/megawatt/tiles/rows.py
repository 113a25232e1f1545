"""Tiles of a matrix whose rows are contiguous and any stride apart."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two


class RowTile(NamedTuple):
    rows: int
    cols: int
    warps: int

    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLS": self.cols, "num_warps": self.warps}


def row_tile(width: int, *, max_cols: int, elements: int, per_thread: int) -> RowTile:
    """Returns a tile of about `elements` elements, which holds whole rows if they are at most `max_cols` long."""
    cols = min(next_power_of_two(width), max_cols)
    rows = max(elements // cols, 1)
    return RowTile(rows, cols, clamp(ceil_div(rows * cols, 32 * per_thread), 1, 16))


def streaming_tile(width: int, *, max_cols: int) -> RowTile:
    """Returns the tile of a kernel that visits each row once. Measured on an H100 and an H200, at 128 to 8,192 wide."""
    # One warp per row needs no barrier.
    per_thread = 32 if 512 < width <= 1024 else 16
    return row_tile(width, max_cols=max_cols if width <= max_cols else 8192, elements=2048, per_thread=per_thread)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` as [rows, width] with contiguous rows, as a view if the strides allow one."""
    if tensor.ndim != 2:
        tensor = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def rows_and_stride(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    """Returns the pointer and row stride arguments by which a kernel reads `tensor`."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    tensor = as_rows(tensor)
    return tensor, tensor.stride(0)


@triton.jit
def tile_rows(index, ROWS: tl.constexpr):
    return tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # [ROWS, 1]


@triton.jit
def load_tile(ptr, stride_row, rows, cols, mask, other=0.0):
    return tl.load(ptr + rows * stride_row + cols, mask, other).to(tl.float32)


@triton.jit
def store_tile(ptr, stride_row, rows, cols, mask, tile):
    tl.store(ptr + rows * stride_row + cols, tile.to(ptr.dtype.element_ty), mask)


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True)


def stride_multiple(stride: int) -> int:
    """Returns the MULTIPLE for `aligned_stride`. Triton notes only multiples of 16, though 8 allow 128-bit loads."""
    return 8 if stride % 8 == 0 else 1


@triton.jit
def aligned_stride(stride, MULTIPLE: tl.constexpr):
    return stride // MULTIPLE * MULTIPLE
