"""The forward: one kernel where groups are small. Large ones take three, which measure, merge and apply.

Sums are taken around a pivot near the mean, so that a large mean costs no precision.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.group_norm.kernel.tiles import (
    UNSPECIALISED,
    cut_of,
    load_affine,
    load_offset,
    locate,
    term_arguments,
    tile_at,
)
from megawatt.ops.group_norm.op import GroupOptions
from megawatt.runtime.arithmetic import ceil_div, clamp, power_of_two
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import row_sum

_MOST_HELD = 40_960  # values, which is 80 registers for each thread of 16 warps


@triton.jit
def _typical(x_ptr, walk, LAST: tl.constexpr):
    """For each channel, the median of three of its values, which no lone outlier can move."""
    origin, channel_mask, length, stride = walk
    apart = (length // 4).to(tl.int64) * (stride if LAST else 1)
    a = tl.load(x_ptr + origin + apart, channel_mask, 0.0).to(tl.float32)
    b = tl.load(x_ptr + origin + 2 * apart, channel_mask, 0.0).to(tl.float32)
    c = tl.load(x_ptr + origin + 3 * apart, channel_mask, 0.0).to(tl.float32)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _sums_around(pivot, x_ptr, walk, LAST: tl.constexpr, POSITIONS: tl.constexpr):
    """Of x - pivot and of its square, still as whole tiles."""
    sums = tl.zeros([pivot.shape[0], POSITIONS], tl.float32)
    squares = sums
    for step in tl.range(tl.cdiv(walk[2], POSITIONS), num_stages=4):
        offsets, mask = tile_at(walk, step, LAST, POSITIONS)
        centered = tl.where(mask, tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - pivot, 0.0)
        sums += centered
        squares += centered * centered
    return sums, squares


@triton.jit
def _settle(statistics_ptr, pivot, total, squares, count, eps):
    """The mean and 1 / deviation, from sums around the pivot."""
    drift = total / count
    variance = squares / count - drift * drift
    rstd = tl.rsqrt(tl.where(variance < 0.0, 0.0, variance) + tl.cast(eps, tl.float32))
    tl.store(statistics_ptr, pivot + drift)
    tl.store(statistics_ptr + 1, rstd)
    return pivot + drift, rstd


@triton.jit
def _store_tile(y_ptrs, mask, y, ACTIVATION: tl.constexpr):
    y = activate(y, ACTIVATION, y_ptrs.dtype.element_ty == tl.float32)[0]
    tl.store(y_ptrs, y.to(y_ptrs.dtype.element_ty), mask)


@triton.jit
def _finish_tile(y_ptr, x_ptr, offsets, mask, center, factor, term, ACTIVATION: tl.constexpr):
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    _store_tile(y_ptr + offsets, mask, (x - center) * factor + term, ACTIVATION)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_two_pass_kernel(
    y_ptr, statistics_ptr, x_ptr, terms, eps, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    ACTIVATION: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one group, and reads it twice."""
    pdl_wait(USE_PDL)
    place, channels, channel_mask, walk = locate(
        tl.program_id(0), stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    offset, width = load_offset(terms, place[0], channels, channel_mask), units * UNIT
    factor, term = load_affine(terms, place[0], channels, channel_mask)
    pivot = tl.sum(_typical(x_ptr, walk, LAST) + offset) / width
    sums, squares = _sums_around(pivot - offset, x_ptr, walk, LAST, POSITIONS)
    own = statistics_ptr + 2 * tl.program_id(0).to(tl.int64)
    mean, rstd = _settle(own, pivot, tl.sum(sums), tl.sum(squares), width * size, eps)
    for step in tl.range(steps, num_stages=4):
        offsets, mask = tile_at(walk, step, LAST, POSITIONS)
        _finish_tile(y_ptr, x_ptr, offsets, mask, mean - offset, factor * rstd, term, ACTIVATION)


@triton.jit
def _held_tile(at: tl.constexpr, size, STEPS: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr):
    """The channels within their group, the offsets from the group's start, and their mask."""
    channels = at // STEPS * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    positions = at % STEPS * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    return channels, channels * size + positions, positions < size


@triton.jit(do_not_specialize=["groups"])
def group_norm_one_pass_kernel(
    y_ptr, statistics_ptr, x_ptr, terms, eps, size, groups, WIDTH: tl.constexpr,
    STEPS: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one contiguous group, and holds it in registers. A channel is STEPS tiles long."""
    pdl_wait(USE_PDL)
    TILES: tl.constexpr = WIDTH // CHANNELS * STEPS
    group = tl.program_id(0).to(tl.int64)
    sample, first, start = group // groups, group % groups * WIDTH, group * WIDTH * size
    held, sums = (), tl.zeros([CHANNELS, POSITIONS], tl.float32)
    for at in tl.static_range(TILES):
        channels, offsets, mask = _held_tile(at, size, STEPS, CHANNELS, POSITIONS)
        x = tl.load(x_ptr + start + offsets, mask, 0.0).to(tl.float32)
        held += (x + load_offset(terms, sample, first + channels, channels < WIDTH),)  # type: ignore[assignment]
        sums += tl.where(mask, held[at], 0.0)
    pivot, sums, squares = tl.sum(sums) / (WIDTH * size), tl.zeros_like(sums), tl.zeros_like(sums)
    for at in tl.static_range(TILES):
        centered = tl.where(_held_tile(at, size, STEPS, CHANNELS, POSITIONS)[2], held[at] - pivot, 0.0)
        sums += centered
        squares += centered * centered
    mean, rstd = _settle(statistics_ptr + 2 * group, pivot, tl.sum(sums), tl.sum(squares), WIDTH * size, eps)
    for at in tl.static_range(TILES):
        channels, offsets, mask = _held_tile(at, size, STEPS, CHANNELS, POSITIONS)
        factor, term = load_affine(terms, sample, first + channels, channels < WIDTH)
        _store_tile(y_ptr + start + offsets, mask, (held[at] - mean) * (factor * rstd) + term, ACTIVATION)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_moments_kernel(
    partials_ptr, x_ptr, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """For each of its channels, a program leaves the mean of its share and the sum of squares around that."""
    pdl_wait(USE_PDL)
    place, channels, channel_mask, walk = locate(
        tl.program_id(0), stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    pivot = _typical(x_ptr, walk, LAST)
    sums, squares = _sums_around(pivot, x_ptr, walk, LAST, POSITIONS)
    drift = row_sum(sums) / walk[2]
    ptrs = partials_ptr + (place[0] * groups * units + channels) * 2 * splits + place[2]
    tl.store(ptrs, pivot + drift, channel_mask)
    tl.store(ptrs + splits, row_sum(squares) - drift * drift * walk[2], channel_mask)


@triton.jit(do_not_specialize=["size", "groups", "width", "splits", "share"])
def group_norm_merge_kernel(
    maps_ptr, statistics_ptr, partials_ptr, terms, eps, size, groups, width, splits, share,
    CHANNELS: tl.constexpr, SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one group. It leaves each channel's center, factor and term, in `maps` [N, 3, C]."""
    pdl_wait(USE_PDL)
    group = tl.program_id(0).to(tl.int64)
    sample, first, count = group // groups, group % groups * width, groups * width
    opening = tl.arange(0, CHANNELS)
    means = tl.load(partials_ptr + (group * width + opening) * 2 * splits, opening < width, 0.0)
    pivot = tl.sum(means + load_offset(terms, sample, first + opening, opening < width)) / tl.minimum(width, CHANNELS)
    sums = tl.zeros([CHANNELS, SPLITS], tl.float32)
    squares = sums
    for start in range(0, width, CHANNELS):
        lanes = start + tl.arange(0, CHANNELS)[:, None]
        center = pivot - load_offset(terms, sample, first + lanes, lanes < width)
        for split in range(0, splits, SPLITS):
            shares = split + tl.arange(0, SPLITS)[None, :]
            ptrs, mask = (
                partials_ptr + (group * width + lanes) * 2 * splits + shares,
                (lanes < width) & (shares < splits),
            )
            length = tl.minimum(size - shares.to(tl.int64) * share, share).to(tl.float32)
            apart = tl.where(mask, tl.load(ptrs, mask, 0.0) - center, 0.0)
            sums += length * apart
            squares += length * apart * apart + tl.load(ptrs + splits, mask, 0.0)
    total = size.to(tl.float32) * width
    mean, rstd = _settle(statistics_ptr + 2 * group, pivot, tl.sum(sums), tl.sum(squares), total, eps)
    for start in range(0, width, CHANNELS):
        channels, live = first + start + tl.arange(0, CHANNELS), start + tl.arange(0, CHANNELS) < width
        factor, term = load_affine(terms, sample, channels, live)
        own = maps_ptr + sample * 3 * count + channels
        tl.store(own, mean - load_offset(terms, sample, channels, live), live)
        tl.store(own + count, factor * rstd, live)
        tl.store(own + 2 * count, term, live)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_apply_kernel(
    y_ptr, x_ptr, maps_ptr, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    ACTIVATION: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one tile. They go backward through x, since what was read last is still in L2."""
    pdl_wait(USE_PDL)
    program, count = tl.num_programs(0) - 1 - tl.program_id(0), stride if LAST else groups * units
    place, channels, channel_mask, walk = locate(
        program, stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    ptrs = maps_ptr + place[0] * 3 * count + channels
    center, factor = tl.load(ptrs, channel_mask), tl.load(ptrs + count, channel_mask)
    offsets, mask = tile_at(walk, 0, LAST, POSITIONS)
    _finish_tile(y_ptr, x_ptr, offsets, mask, center, factor, tl.load(ptrs + 2 * count, channel_mask), ACTIVATION)


def normalize(y: Tensor, x: Tensor, last: bool, terms: Sequence[Tensor | None], options: GroupOptions) -> Tensor:
    """Fills y. Returns each group's mean and 1 / deviation."""
    (samples, channels), (groups, eps, activation, _) = x.shape[:2], options
    cut, size, width = cut_of(x, groups, last, forward=True), x.shape[2:].numel(), channels // groups
    (sizes, constants), statistics = cut.arguments(x, groups), x.new_empty((samples, groups, 2), dtype=torch.float32)
    given, early = term_arguments(terms), pdl_options(x)
    finishing = early | {"ACTIVATION": activation}
    if cut.local or x.numel() == 0:
        launch(group_norm_two_pass_kernel, cut.grid(x), y, statistics, x, given, eps, *sizes, **constants, **finishing)
        return statistics
    long = clamp(power_of_two(size), 1024, 4096)
    steps, fills_card = ceil_div(size, long), samples * groups >= device_info(x).sm_count
    if not last and fills_card and size % 16 == 0 and width * steps * long <= _MOST_HELD:
        launch(
            group_norm_one_pass_kernel, (samples * groups,), y, statistics, x, given, eps, size, groups, WIDTH=width, STEPS=steps,
            CHANNELS=math.gcd(width, 4096 // long), POSITIONS=long, num_warps=16, **finishing,
        )  # fmt: skip
        return statistics
    partials, maps = (
        statistics.new_empty(shape) for shape in ((samples, channels, 2, cut.splits), (samples, 3, channels))
    )
    launch(group_norm_moments_kernel, cut.grid(x), partials, x, *sizes, **constants, **early)
    tall, tiles = 4 if cut.splits > 64 else 32, cut.by_tile(x)
    launch(
        group_norm_merge_kernel, (samples * groups,), maps, statistics, partials, given, eps, size, groups, width, cut.splits, cut.share,
        CHANNELS=tall, SPLITS=2048 // tall, **early,
    )  # fmt: skip
    sizes, constants = tiles.arguments(x, groups)
    launch(group_norm_apply_kernel, tiles.grid(x), y, x, maps, *sizes, **constants, **finishing)
    return statistics
