"""Rounding weights to int8, and the portable engine's product with them."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, device_info, dot_precision
from megawatt.runtime.launch import launch
from megawatt.runtime.replay.cache import planned
from megawatt.tiles.rows import as_rows, load_tile, row_tile, store_tile, tile_rows


@triton.jit
def int8_quantize_kernel(
    values_ptr, scales_ptr, weight_ptr, strides, count, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program reads its rows twice, the second time from L2."""
    rows, lanes = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    sizes = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, width, COLS):
        mask = (rows < count) & (start + lanes < width)
        sizes = tl.maximum(sizes, tl.abs(load_tile(weight_ptr, strides[0], rows, (start + lanes) * strides[1], mask)))
    scales = tl.maximum(tl.max(sizes, 1, keep_dims=True) / 127.0, 1e-30)
    tl.store(scales_ptr + rows, scales, rows < count)
    for start in range(0, width, COLS):
        mask = (rows < count) & (start + lanes < width)
        steps = tl.div_rn(load_tile(weight_ptr, strides[0], rows, (start + lanes) * strides[1], mask), scales)
        store_tile(values_ptr, width, rows, start + lanes, mask, steps + 12582912.0 - 12582912.0)  # to the even integer


@planned
def fill_copies(*triples: Tensor) -> Tensors:
    """Takes (weight, values, scales), again and again."""
    for weight, values, scales in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
        elements = 1 << 16 if device_info(weight) == INTERPRETER else 4096
        tile = row_tile(weight.shape[1], widest=2048, elements=elements, per_thread=16)
        grid = (ceil_div(len(weight), tile.rows),)
        launch(int8_quantize_kernel, grid, values, scales, weight, weight.stride(), *weight.shape, **tile.constants())
    return ()


@triton.jit(do_not_specialize=["count"])
def int8_linear_kernel(
    y_ptr, x_ptr, stride_x, values_ptr, scales_ptr, bias_ptr, count, outputs, width,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of the weight, and 16 vectors."""
    rows, vectors = tile_rows(tl.program_id(0), ROWS), tile_rows(tl.program_id(1), 16)
    sums = tl.zeros([16, ROWS], tl.float32)
    for start in range(0, width, DEPTH):
        cols = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_ptr + vectors * stride_x + cols, (vectors < count) & (cols < width), 0.0)
        values = load_tile(values_ptr, width, rows, cols, (rows < outputs) & (cols < width), 0)
        sums = tl.dot(x, values.to(x.dtype).T, sums, input_precision=PRECISION)
    y = sums * tl.load(scales_ptr + rows.T, outputs > rows.T)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows.T, outputs > rows.T).to(tl.float32)
    store_tile(y_ptr, outputs, vectors, rows.T, (vectors < count) & (outputs > rows.T), y)


def int8_linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    vectors, y = as_rows(x), x.new_empty((*x.shape[:-1], len(values)))
    rows = 512 if device_info(x) == INTERPRETER else 16
    launch(
        int8_linear_kernel, (ceil_div(len(values), rows), ceil_div(len(vectors), 16)),
        y, vectors, vectors.stride(0), values, scales, bias, len(vectors), *values.shape,
        ROWS=rows, DEPTH=512 // x.itemsize, PRECISION=dot_precision(x.dtype), num_warps=2, num_stages=4,
    )  # fmt: skip
    return y
