"""Quantisation of weights to int8."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.runtime.replay.cache import planned
from megawatt.tiles.rows import load_tile, row_tile, store_tile, tile_rows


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
