"""Passes over a channels-last image, as rows of channels. PyTorch's own move one element at a time there."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.conv.conv2d import SumOptions
from megawatt.ops.matmul.kernel.sums import column_sums
from megawatt.runtime.arithmetic import ceil_div, power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import load_tile, store_tile, tile_rows


@triton.jit(do_not_specialize=["count", "line"])
def conv2d_epilogue_kernel(
    y_ptr, x_ptr, bias_ptr, other_ptr, factor, count: tl.int64, width, line,
    DOUBLED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """(x + bias + other) * factor. DOUBLED writes each pixel to a square of four, in lines of twice `line`."""
    pdl_wait(USE_PDL)
    across = tl.cdiv(width, COLS)
    rows = tile_rows(tl.program_id(0) // across, ROWS)
    cols = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    mask = (rows < count) & (cols < width)
    y = load_tile(x_ptr, width, rows, cols, mask)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + cols, cols < width).to(tl.float32)
    if other_ptr is not None:
        y += load_tile(other_ptr, width, rows, cols, mask)
    y *= tl.cast(factor, tl.float32)
    if DOUBLED:
        corners = 2 * (rows + rows // line * line)
        for index in tl.static_range(4):
            store_tile(y_ptr, width, corners + index // 2 * 2 * line + index % 2, cols, mask, y)
    else:
        store_tile(y_ptr, width, rows, cols, mask, y)


def conv2d_epilogue_forward(x: Tensor, bias: Tensor | None, other: Tensor | None, options: SumOptions) -> Tensors:
    (samples, width, height, line), growth = x.shape, 1 + options.doubled
    shape = samples, width, growth * height, growth * line
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    count, rows = samples * height * line, 1024 if device_info(x) == INTERPRETER else 32
    launch(
        conv2d_epilogue_kernel, (ceil_div(count, rows) * ceil_div(width, 64),),
        y, _dense(x), None if bias is None else bias.contiguous(), None if other is None else _dense(other),
        options.factor, count, width, line, DOUBLED=options.doubled, ROWS=rows, COLS=64, **pdl_options(x),
    )  # fmt: skip
    return (y,)


def conv2d_epilogue_backward(dy: Tensor, bias: Tensor | None, needs: Sequence[bool], options: SumOptions) -> Tensors:
    """Returns the gradient of the sum, unless that is dy, and of the bias."""
    scaled = None if options.factor == 1 else dy * options.factor
    rows = _dense(dy if scaled is None else scaled).permute(0, 2, 3, 1).flatten(0, 2)
    return scaled, column_sums(rows, bias.dtype) if bias is not None and needs[1] else None


@triton.jit
def transpose_weight_kernel(out_ptr, weight_ptr, channels, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns ROWS input channels of one filter. It reads their taps in a run, and writes a run for each tap."""
    start, first, at = tl.program_id(0).to(tl.int64) * channels * TAPS, tl.program_id(1) * ROWS, tl.arange(0, BLOCK)
    run = tl.load(weight_ptr + start + first * TAPS + at, (at < ROWS * TAPS) & (first * TAPS + at < channels * TAPS))
    rows, taps = at % ROWS, at // ROWS
    tile = tl.gather(run.to(out_ptr.dtype.element_ty), tl.minimum(rows * TAPS + taps, BLOCK - 1), 0)
    tl.store(out_ptr + start + taps * channels + first + rows, tile, (taps < TAPS) & (first + rows < channels))


def transpose_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last)
    filters, channels, taps = *weight.shape[:2], weight.shape[2:].numel()
    rows = max(2048 // power_of_two(taps), 16)
    launch(
        transpose_weight_kernel, (filters, ceil_div(channels, rows)), out, weight, channels, TAPS=taps, ROWS=rows,
        BLOCK=rows * power_of_two(taps),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["height", "width", "out_height", "out_width"])
def im2col_kernel(
    out_ptr, x_ptr, channels, height, width, out_height, out_width,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, TAPS: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_C channels of one output pixel. It reads a run for each tap, and writes them interleaved."""
    pdl_wait(USE_PDL)
    pixel, first, count = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C, KERNEL * KERNEL
    taps, cols = tl.arange(0, TAPS)[:, None], first + tl.arange(0, BLOCK_C)[None, :]
    h = pixel // out_width % out_height * STRIDE - PADDING + taps // KERNEL
    w = pixel % out_width * STRIDE - PADDING + taps % KERNEL
    mask = (taps < count) & (h >= 0) & (h < height) & (w >= 0) & (w < width) & (cols < channels)
    rows = (pixel // (out_width * out_height) * height + h) * width + w
    tile = tl.load(x_ptr + rows * channels + cols, mask, other=0)  # [TAPS, BLOCK_C]
    at = tl.arange(0, TAPS * BLOCK_C)
    run = tl.gather(tl.ravel(tile), at % count * BLOCK_C + at // count % BLOCK_C, 0)
    run_mask = (at < BLOCK_C * count) & (first * count + at < channels * count)
    tl.store(out_ptr + (pixel * channels + first) * count + at, run, run_mask)


def im2col(x: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """Returns [N, H', W', C * kernel²], with the columns in the order of a contiguous weight's."""
    samples, channels, height, width = x.shape
    size = [(n + 2 * padding - kernel) // stride + 1 for n in (height, width)]
    out, taps = x.new_empty(samples, *size, channels * kernel**2), power_of_two(kernel**2)
    block = max(2048 // taps, 16)
    launch(
        im2col_kernel, (out.shape[:3].numel(), ceil_div(channels, block)), out, _dense(x), channels, height, width, *size,
        KERNEL=kernel, STRIDE=stride, PADDING=padding, TAPS=taps, BLOCK_C=block, **pdl_options(x),
    )  # fmt: skip
    return out


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
