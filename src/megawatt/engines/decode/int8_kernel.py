"""Quantisation of weights to int8, and the portable engine's weight-only int8 GEMM."""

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
    values_ptr, scales_ptr, weight_ptr, strides, num_rows, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns ROWS rows and reads them twice: for each row's absolute maximum, then from L2 to quantise them."""
    stride_row, stride_col = strides
    rows, cols = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    amax = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, width, COLS):
        mask = (rows < num_rows) & (start + cols < width)
        amax = tl.maximum(amax, tl.abs(load_tile(weight_ptr, stride_row, rows, (start + cols) * stride_col, mask)))
    scales = tl.maximum(tl.max(amax, 1, keep_dims=True) / 127.0, 1e-30)
    tl.store(scales_ptr + rows, scales, rows < num_rows)
    for start in range(0, width, COLS):
        mask = (rows < num_rows) & (start + cols < width)
        scaled = tl.div_rn(load_tile(weight_ptr, stride_row, rows, (start + cols) * stride_col, mask), scales)
        # Adding and subtracting 1.5 * 2**23 rounds to the nearest integer, with ties to even.
        store_tile(values_ptr, width, rows, start + cols, mask, scaled + 12582912.0 - 12582912.0)


@planned
def quantize_weights(*triples: Tensor) -> Tensors:
    """Quantises weights. The arguments are (weight, values, scales) triples, flattened."""
    for weight, values, scales in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
        elements = 1 << 16 if device_info(weight) == INTERPRETER else 4096
        tile = row_tile(weight.shape[1], max_cols=2048, elements=elements, per_thread=16)
        grid = (ceil_div(len(weight), tile.rows),)
        launch(int8_quantize_kernel, grid, values, scales, weight, weight.stride(), *weight.shape, **tile.constants())
    return ()


@triton.jit(do_not_specialize=["m"])
def int8_linear_kernel(
    y_ptr, x_ptr, stride_x, values_ptr, scales_ptr, bias_ptr, m, n, k,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns a [16, BLOCK_N] tile of y, which it accumulates in registers.

    The int8 weights are converted to x's dtype after they are loaded, and the epilogue applies their scales.
    """
    offs_n, offs_m = tile_rows(tl.program_id(0), BLOCK_N), tile_rows(tl.program_id(1), 16)
    acc = tl.zeros([16, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + offs_m * stride_x + offs_k, (offs_m < m) & (offs_k < k), 0.0)
        values = load_tile(values_ptr, k, offs_n, offs_k, (offs_n < n) & (offs_k < k), 0)
        # [16, BLOCK_K] @ [BLOCK_K, BLOCK_N] -> [16, BLOCK_N]
        acc = tl.dot(x, values.to(x.dtype).T, acc, input_precision=PRECISION)
    y = acc * tl.load(scales_ptr + offs_n.T, n > offs_n.T)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n.T, n > offs_n.T).to(tl.float32)
    store_tile(y_ptr, n, offs_m, offs_n.T, (offs_m < m) & (n > offs_n.T), y)


def int8_linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows, y = as_rows(x), x.new_empty((*x.shape[:-1], len(values)))
    block_n = 512 if device_info(x) == INTERPRETER else 16
    launch(
        int8_linear_kernel, (ceil_div(len(values), block_n), ceil_div(len(rows), 16)),
        y, rows, rows.stride(0), values, scales, bias, len(rows), *values.shape,
        BLOCK_N=block_n, BLOCK_K=512 // x.itemsize, PRECISION=dot_precision(x.dtype), num_warps=2, num_stages=4,
    )  # fmt: skip
    return y
