"""Softmax over the last dimension."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.softmax.op import SoftmaxOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import exp
from megawatt.tiles.rows import RowTile, load_tile, row_sum, rows_and_stride, store_tile, streaming_tile, tile_rows
from megawatt.tiles.softmax import LOWEST, online_softmax_step


@triton.jit(do_not_specialize=["count"])
def softmax_forward_kernel(
    y_ptr, x_ptr, stride_x, count: tl.int64, width, WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns ROWS rows and holds them in registers. WIDE rows do not fit, and are read twice."""
    rows = tile_rows(tl.program_id(0), ROWS)
    lanes = tl.arange(0, COLS)[None, :]
    if WIDE:
        top, total = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for start in range(0, width, COLS):
            mask = (rows < count) & (start + lanes < width)
            top, total = online_softmax_step(
                top, total, load_tile(x_ptr, stride_x, rows, start + lanes, mask, -float("inf"))
            )
        for start in range(0, width, COLS):
            mask = (rows < count) & (start + lanes < width)
            x = load_tile(x_ptr, stride_x, rows, start + lanes, mask)
            store_tile(y_ptr, width, rows, start + lanes, mask, exp(x - top) * (1.0 / total))
    else:
        mask = (rows < count) & (lanes < width)
        x = load_tile(x_ptr, stride_x, rows, lanes, mask, -float("inf"))
        grown = exp(x - tl.max(x, 1, keep_dims=True))
        store_tile(y_ptr, width, rows, lanes, mask, grown * (1.0 / row_sum(grown)))


def softmax_forward(x: Tensor, options: SoftmaxOptions) -> Tensors:
    y = x.new_empty(x.shape, dtype=options.dtype)
    _launch_over_rows(softmax_forward_kernel, streaming_tile(x.shape[-1], widest=32768), y, x)
    return (y,)


@triton.jit(do_not_specialize=["count"])
def softmax_backward_kernel(
    dx_ptr, dy_ptr, stride_dy, y_ptr, stride_y, count: tl.int64, width,
    WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """dx = y (dy - sum(y dy)), with the rows owned as in the forward."""
    rows = tile_rows(tl.program_id(0), ROWS)
    lanes = tl.arange(0, COLS)[None, :]
    if WIDE:
        products = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, width, COLS):
            cols = start + lanes
            mask = (rows < count) & (cols < width)
            products += load_tile(y_ptr, stride_y, rows, cols, mask) * load_tile(dy_ptr, stride_dy, rows, cols, mask)
        wide_mean = row_sum(products)
    for start in range(0, width if WIDE else COLS, COLS):
        cols = start + lanes
        mask = (rows < count) & (cols < width)
        y, dy = load_tile(y_ptr, stride_y, rows, cols, mask), load_tile(dy_ptr, stride_dy, rows, cols, mask)
        mean = wide_mean if WIDE else row_sum(y * dy)
        store_tile(dx_ptr, width, rows, cols, mask, y * (dy - mean))


def softmax_backward(dy: Tensor, y: Tensor, needs: Sequence[bool], options: SoftmaxOptions) -> Tensors:
    dx = y.new_empty(y.shape, dtype=options.input_dtype)
    _launch_over_rows(softmax_backward_kernel, streaming_tile(y.shape[-1], widest=16384), dx, dy, y)
    return (dx,)


def _launch_over_rows(kernel: object, tile: RowTile, out: Tensor, *inputs: Tensor) -> None:
    count, width = out.shape[:-1].numel(), out.shape[-1]
    arguments = [argument for tensor in inputs for argument in rows_and_stride(tensor)]
    grid = (ceil_div(count, tile.rows) if width else 0,)
    launch(kernel, grid, out, *arguments, count, width, WIDE=width > tile.cols, **tile.constants())
