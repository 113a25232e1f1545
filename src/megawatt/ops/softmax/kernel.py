"""Triton kernels for softmax over the last dimension, each with its launcher below it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.softmax.op import SoftmaxOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import exp
from megawatt.tiles.rows import load_tile, row_sum, rows_and_stride, store_tile, streaming_tile, tile_rows
from megawatt.tiles.softmax import LOWEST, online_softmax_step

# The widest rows that a program holds in registers. The backward holds both y and dy.
_MAX_FORWARD_COLS = 32768
_MAX_BACKWARD_COLS = 16384


@triton.jit(do_not_specialize=["n_rows"])  # so that a new number of tokens compiles nothing
def softmax_forward_kernel(
    y_ptr, x_ptr, stride_x, n_rows: tl.int64, n_cols, WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns ROWS rows, and holds them in registers as one fp32 tile [ROWS, COLS].

    WIDE rows do not fit in a tile, and are read twice: an online softmax finds each row's maximum and sum of
    exponentials, and a second pass normalises.
    """
    rows = tile_rows(tl.program_id(0), ROWS)  # [ROWS, 1]
    tile_cols = tl.arange(0, COLS)[None, :]  # [1, COLS]
    if WIDE:
        row_max, sum_exp = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for start in range(0, n_cols, COLS):
            mask = (rows < n_rows) & (start + tile_cols < n_cols)
            x = load_tile(x_ptr, stride_x, rows, start + tile_cols, mask, -float("inf"))
            row_max, sum_exp = online_softmax_step(row_max, sum_exp, x)
        for start in range(0, n_cols, COLS):
            mask = (rows < n_rows) & (start + tile_cols < n_cols)
            x = load_tile(x_ptr, stride_x, rows, start + tile_cols, mask)
            store_tile(y_ptr, n_cols, rows, start + tile_cols, mask, exp(x - row_max) * (1.0 / sum_exp))
    else:
        mask = (rows < n_rows) & (tile_cols < n_cols)
        x = load_tile(x_ptr, stride_x, rows, tile_cols, mask, -float("inf"))  # padding adds exp(-inf) = 0 to the sum
        exp_x = exp(x - tl.max(x, 1, keep_dims=True))
        store_tile(y_ptr, n_cols, rows, tile_cols, mask, exp_x * (1.0 / row_sum(exp_x)))


def softmax_forward(x: Tensor, options: SoftmaxOptions) -> Tensors:
    n_rows, n_cols = x.shape[:-1].numel(), x.shape[-1]
    y = x.new_empty(x.shape, dtype=options.dtype)
    tile = streaming_tile(n_cols, max_cols=_MAX_FORWARD_COLS)
    grid = (ceil_div(n_rows, tile.rows) if n_cols else 0,)
    launch(
        softmax_forward_kernel, grid, y, *rows_and_stride(x), n_rows, n_cols,
        WIDE=n_cols > tile.cols, **tile.constants(),
    )  # fmt: skip
    return (y,)


@triton.jit(do_not_specialize=["n_rows"])
def softmax_backward_kernel(
    dx_ptr, dy_ptr, stride_dy, y_ptr, stride_y, n_rows: tl.int64, n_cols,
    WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows, and computes dx = y * (dy - delta), where delta = sum(y * dy) over a row.

    It holds y and dy in registers. WIDE rows do not fit, so they take a first pass for delta.
    """
    rows = tile_rows(tl.program_id(0), ROWS)  # [ROWS, 1]
    tile_cols = tl.arange(0, COLS)[None, :]  # [1, COLS]
    if WIDE:
        acc = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, n_cols, COLS):
            cols = start + tile_cols
            mask = (rows < n_rows) & (cols < n_cols)
            acc += load_tile(y_ptr, stride_y, rows, cols, mask) * load_tile(dy_ptr, stride_dy, rows, cols, mask)
        wide_delta = row_sum(acc)
    for start in range(0, n_cols if WIDE else COLS, COLS):
        cols = start + tile_cols
        mask = (rows < n_rows) & (cols < n_cols)
        y = load_tile(y_ptr, stride_y, rows, cols, mask)
        dy = load_tile(dy_ptr, stride_dy, rows, cols, mask)
        delta = wide_delta if WIDE else row_sum(y * dy)
        store_tile(dx_ptr, n_cols, rows, cols, mask, y * (dy - delta))


def softmax_backward(dy: Tensor, y: Tensor, needs: Sequence[bool], options: SoftmaxOptions) -> Tensors:
    n_rows, n_cols = y.shape[:-1].numel(), y.shape[-1]
    dx = y.new_empty(y.shape, dtype=options.input_dtype)
    tile = streaming_tile(n_cols, max_cols=_MAX_BACKWARD_COLS)
    grid = (ceil_div(n_rows, tile.rows) if n_cols else 0,)
    launch(
        softmax_backward_kernel, grid, dx, *rows_and_stride(dy), *rows_and_stride(y), n_rows, n_cols,
        WIDE=n_cols > tile.cols, **tile.constants(),
    )  # fmt: skip
    return (dx,)
