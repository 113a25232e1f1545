"""A 2-D convolution of a channels-last image as an implicit product, with the norm's statistics in its epilogue."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.conv.kernel.backward import differentiate
from megawatt.ops.group_norm.kernel.forward import normalize, normalize_measured
from megawatt.ops.group_norm.kernel.tiles import cut_of
from megawatt.ops.group_norm.op import GroupOptions
from megawatt.ops.matmul.configs import Tiles
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import card_of, exact_precision
from megawatt.runtime.launch import ceil_div, clamp, launch, launches_skipped, power_of_two
from megawatt.tiles.rows import row_sum
from megawatt.tiles.tickets import is_last_of

_SHORTEST_SPLIT = 8  # steps
_MOST_SPLITS = 8  # since one program adds them up


@triton.jit
def _add_splits(acc, shares_ptr, split, splits, ticket_ptr):
    """Whether this program finishes the tile, and if so the splits' sum, in a fixed order."""
    places = tl.arange(0, acc.shape[0])[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    tl.store(shares_ptr + split * acc.numel + places, acc)
    finishes = is_last_of(splits, ticket_ptr)
    total = tl.zeros_like(acc)
    for share in range(tl.where(finishes, splits, 0)):
        total += tl.load(shares_ptr + share * acc.numel + places, cache_modifier=".cg")
    return finishes, total


@triton.jit(do_not_specialize=["height", "line", "size", "out_line"])
def _convolve_image(
    sums_ptr, moments_ptr, shares_ptr, tickets_ptr, x_ptr, weight_ptr, inputs, outputs, height, line, size, out_line,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M channels of BLOCK_N pixels of one sample, or on the grid's second axis a split of that.

    Channels are the rows, so that a sum over pixels stays within a warp. A step takes BLOCK_K inputs of one tap.
    """
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    down, along, blocks = tl.cdiv(outputs, BLOCK_M), tl.cdiv(size, BLOCK_N), tl.cdiv(inputs, BLOCK_K)
    sample, strip = (tile // (down * along)).to(tl.int64), tile // down % along
    channels, pixels = tile % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], strip * BLOCK_N + tl.arange(0, BLOCK_N)
    tops, lefts = pixels // out_line * STRIDE[0] - PADDING[0], pixels % out_line * STRIDE[1] - PADDING[1]
    lanes = tl.arange(0, BLOCK_K)[None, :]
    corners = x_ptr + (((sample * height + tops) * line + lefts) * inputs)[:, None] + lanes  # [BLOCK_N, BLOCK_K]
    filters = weight_ptr + channels.to(tl.int64) * (TAPS[0] * TAPS[1]) * inputs + lanes  # [BLOCK_M, BLOCK_K]

    acc, steps = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), TAPS[0] * TAPS[1] * blocks
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        tap, first = step // blocks, step % blocks * BLOCK_K
        below, beside, deep = tap // TAPS[1], tap % TAPS[1], lanes < inputs - first
        inside = (tops >= -below) & (tops < height - below) & (lefts >= -beside) & (lefts < line - beside)
        window = tl.load(corners + ((below * line.to(tl.int64) + beside) * inputs + first), inside[:, None] & deep, 0.0)
        weight = tl.load(filters + (tap * inputs + first), (channels < outputs) & deep, 0.0)
        acc = tl.dot(weight, window.T, acc, input_precision=PRECISION)

    if shares_ptr is not None:
        finishes, acc = _add_splits(acc, shares_ptr + tile * splits * acc.numel, split, splits, tickets_ptr + tile)
        if not finishes:
            return
    rounded, live = acc.to(sums_ptr.dtype.element_ty), (pixels < size)[None, :]
    tl.store(sums_ptr + (sample * size + pixels[None, :]) * outputs + channels, rounded, live & (channels < outputs))
    if moments_ptr is not None:  # of the rounded values, which are the ones that get normalised
        values = tl.where(live, rounded.to(tl.float32), 0.0)
        mean = row_sum(values) / tl.minimum(size - strip * BLOCK_N, BLOCK_N)
        centered = tl.where(live, values - mean, 0.0)
        ptrs = moments_ptr + (sample * outputs + channels) * 2 * along + strip
        tl.store(ptrs, mean, channels < outputs)
        tl.store(ptrs + along, row_sum(centered * centered), channels < outputs)


def conv_image_forward(x: Tensor, weight: Tensor, *rest: Any) -> Tensors:
    """Returns the result, the convolution's own without its bias, and the statistics."""
    terms, (tickets, options) = rest[:-2], rest[-2:]
    axes = zip(x.shape[2:], weight.shape[2:], options.stride, options.padding, strict=True)
    shape = x.shape[0], weight.shape[0], *((n + 2 * padding - taps) // stride + 1 for n, taps, stride, padding in axes)
    y, sums = (
        torch.empty(shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)
        for dtype in (options.dtype, x.dtype)
    )
    if launches_skipped():
        return y, sums, x.new_empty((shape[0], options.groups, 2), dtype=torch.float32)
    tiles, norm = _tiles_for(sums, x.shape[1]), GroupOptions(*options[:4])
    if cut_of(sums, norm.groups, True, forward=True).local:  # one kernel reads it twice sooner than two use moments
        _launch(sums, None, tickets, x, weight, tiles, options)
        return y, sums, normalize(y, sums, True, terms, norm)
    moments = x.new_empty((*shape[:2], 2, ceil_div(shape[2] * shape[3], tiles.cols)), dtype=torch.float32)
    _launch(sums, moments, tickets, x, weight, tiles, options)
    return y, sums, normalize_measured(y, sums, True, moments, tiles.cols, terms, norm)


def conv_image_backward(*args: Any) -> Tensors:
    return differentiate(*args, stride=args[-1].stride, padding=args[-1].padding)


def _tiles_for(sums: Tensor, inputs: int) -> Tiles:
    outputs, size, card = sums.shape[1], sums.shape[2:].numel(), card_of(sums)
    rows, cols = 128 if outputs > 64 and sums.itemsize == 2 else 64, 128 if size > 64 else 64
    depth, stages = clamp(power_of_two(inputs), 16, 128 // sums.itemsize), 3 if card.capability else 2
    return Tiles(rows, cols, depth, 4, stages)  # with eight warps, registers leave no room for a second program


def _launch(
    sums: Tensor, moments: Tensor | None, tickets: Tensor, x: Tensor, weight: Tensor, tiles: Tiles, options: Any
) -> None:
    (samples, outputs, out_height, out_line), taps = sums.shape, tuple(weight.shape[2:])
    programs = samples * ceil_div(outputs, tiles.rows) * ceil_div(out_height * out_line, tiles.cols)
    steps = taps[0] * taps[1] * ceil_div(x.shape[1], tiles.depth)
    splits = clamp(min(2 * card_of(x).processors // max(programs, 1), steps // _SHORTEST_SPLIT), 1, _MOST_SPLITS)
    shares = x.new_empty((programs, splits, tiles.rows, tiles.cols), dtype=torch.float32) if splits > 1 else None
    if splits > 1 and tiles.rows == tiles.cols == 128:  # adding them up holds two tiles in registers
        tiles = tiles._replace(warps=8)
    launch(
        _convolve_image, (programs, splits),
        sums, moments, shares, tickets, *(each.contiguous(memory_format=torch.channels_last) for each in (x, weight)),
        x.shape[1], outputs, *x.shape[2:], out_height * out_line, out_line,
        TAPS=taps, STRIDE=options.stride, PADDING=options.padding, PRECISION=exact_precision(x.dtype),
        **tiles.constants(),
    )  # fmt: skip
