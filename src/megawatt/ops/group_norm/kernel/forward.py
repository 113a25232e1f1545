"""The forward: one kernel for small groups, and for large ones a kernel of moments before it.

Moments are a count, a mean and a sum of squares around that mean, so that a large mean costs no precision.
"""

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
from megawatt.runtime.launch import ceil_div, launch, power_of_two
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import row_sum


@triton.jit
def _group_moments(x_ptr, walk, offset, member, LAST: tl.constexpr, POSITIONS: tl.constexpr):
    """Of what this program owns of each group, as [1, GROUPS]. `member` is [CHANNELS, GROUPS]."""
    length = walk[2].to(tl.float32)
    offsets, mask = tile_at(walk, 0, LAST, POSITIONS)
    first = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    pivot = row_sum(first) / tl.minimum(length, POSITIONS)  # near the mean, so that little cancels below
    sums = tl.where(mask, first - pivot, 0.0)
    squares = sums * sums
    for step in tl.range(1, tl.cdiv(walk[2], POSITIONS), num_stages=3):
        offsets, mask = tile_at(walk, step, LAST, POSITIONS)
        centered = tl.where(mask, tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - pivot, 0.0)
        sums += centered
        squares += centered * centered
    drift = row_sum(sums) / length
    spread, pivot = row_sum(squares) - drift * drift * length, pivot + offset

    members = tl.sum(member.to(tl.float32), 0, keep_dims=True)
    rough = tl.sum(tl.where(member, pivot, 0.0), 0, keep_dims=True) / tl.maximum(members, 1.0)
    apart = tl.where(member, pivot - rough + drift, 0.0)
    rest = tl.sum(apart, 0, keep_dims=True) / tl.maximum(members, 1.0)
    spread = tl.sum(tl.where(member, spread + (apart - rest) * (apart - rest) * length, 0.0), 0, keep_dims=True)
    return members * length, rough + rest, spread


@triton.jit
def _groups_of(tile, channels, channel_mask, width, LOCAL: tl.constexpr, GROUPS: tl.constexpr):
    """Those that a tile touches, [1, GROUPS], and which channel is in which."""
    own = (tile if LOCAL else tile * channels.shape[0] // width) + tl.arange(0, GROUPS)[None, :]
    member = channel_mask & (channels >= own * width) & (channels < (own + 1) * width)
    return own, member, tl.max(member.to(tl.int32), 0, keep_dims=True) > 0


@triton.jit(do_not_specialize=[*UNSPECIALISED, "slots"])
def _moments(
    partials_ptr, x_ptr, terms, slots, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    GROUPS: tl.constexpr,
):  # fmt: skip
    """A program leaves its moments in a slot of each group that it touches."""
    place, channels, channel_mask, walk = locate(
        tl.program_id(0), stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    sample, tile, split = place
    own, member, touched = _groups_of(tile, channels, channel_mask, units, LOCAL, GROUPS)
    moments = _group_moments(x_ptr, walk, load_offset(terms, sample, channels, channel_mask), member, LAST, POSITIONS)
    ptrs = partials_ptr + (sample * groups + own) * 3 * slots + (tile - own * units // CHANNELS) * splits + split
    for index in tl.static_range(3):
        tl.store(ptrs + index * slots, moments[index], touched)


@triton.jit
def _merged_moments(ptrs, slots, filled, touched, GROUPS: tl.constexpr):
    """`ptrs` point at each group's slots, of which `filled` have been written."""
    SLOTS: tl.constexpr = 512 // GROUPS if GROUPS > 8 else 64
    pivot = tl.load(ptrs + slots, touched, 0.0)
    counts = tl.zeros([SLOTS, GROUPS], tl.float32)
    sums, squares = counts, counts
    for start in range(0, slots, SLOTS):
        lanes = start + tl.arange(0, SLOTS)[:, None]
        mask = touched & (lanes < filled)
        count, apart = tl.load(ptrs + lanes, mask, 0.0), tl.load(ptrs + slots + lanes, mask, 0.0) - pivot
        counts += count
        sums += count * apart
        squares += count * apart * apart + tl.load(ptrs + 2 * slots + lanes, mask, 0.0)
    total = tl.maximum(tl.sum(counts, 0, keep_dims=True), 1.0)
    drift = tl.sum(sums, 0, keep_dims=True) / total
    return total, pivot + drift, tl.sum(squares, 0, keep_dims=True) - drift * drift * total


@triton.jit(do_not_specialize=[*UNSPECIALISED, "slots"])
def _normalize(
    y_ptr, statistics_ptr, partials_ptr, x_ptr, terms, eps, slots, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    GROUPS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Programs and steps go backward through x, since what was read last is still in L2."""
    program, width = tl.num_programs(0) - 1 - tl.program_id(0), units * UNIT
    place, channels, channel_mask, walk = locate(
        program, stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    sample, tile, split = place
    own, member, touched = _groups_of(tile, channels, channel_mask, width, LOCAL, GROUPS)
    offset = load_offset(terms, sample, channels, channel_mask)
    factor, term = load_affine(terms, sample, channels, channel_mask)
    if LOCAL:
        count, mean, spread = _group_moments(x_ptr, walk, offset, member, LAST, POSITIONS)
    else:
        filled = (((own + 1) * width - 1) // CHANNELS - own * width // CHANNELS + 1) * splits
        ptrs = partials_ptr + (sample * groups + own) * 3 * slots
        count, mean, spread = _merged_moments(ptrs, slots, filled, touched, GROUPS)
    rstd = tl.rsqrt(tl.where(spread < 0.0, 0.0, spread) / count + tl.cast(eps, tl.float32))
    tl.store(statistics_ptr + 2 * (sample * groups + own), mean, touched & (split == 0))
    tl.store(statistics_ptr + 2 * (sample * groups + own) + 1, rstd, touched & (split == 0))

    center = row_sum(tl.where(member, mean, 0.0)) - offset
    factor *= row_sum(tl.where(member, rstd, 0.0))
    taken = tl.cdiv(walk[2], POSITIONS)
    for step in tl.range(taken, num_stages=3):
        offsets, mask = tile_at(walk, taken - 1 - step, LAST, POSITIONS)
        x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
        y = activate((x - center) * factor + term, ACTIVATION, y_ptr.dtype.element_ty == tl.float32)[0]
        tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask)


def normalize(y: Tensor, x: Tensor, last: bool, terms: Sequence[Tensor | None], options: GroupOptions) -> Tensor:
    """Fills y. Returns each group's mean and 1 / deviation."""
    groups, cut = options.groups, cut_of(x, options.groups, last, forward=True)
    (sizes, constants), width = cut.arguments(x, groups), max(x.shape[1] // groups, 1)
    statistics, partials, slots = x.new_empty((len(x), groups, 2), dtype=torch.float32), None, 0
    constants["GROUPS"] = 1
    if not cut.local:
        touched = ceil_div(cut.channels - 1, width) + (cut.channels % width != 0 or width == 1)
        constants["GROUPS"] = max(power_of_two(touched), 8 * last)  # so that most widths share one build
        slots = (ceil_div(width - 1, cut.channels) + 1) * cut.splits
        partials = statistics.new_empty((len(x), groups, 3, slots))
        launch(_moments, cut.grid(x), partials, x, term_arguments(terms[:2]), slots, *sizes, **constants)
    launch(
        _normalize, cut.grid(x), y, statistics, partials, x, term_arguments(terms), options.eps, slots, *sizes,
        **constants, ACTIVATION=options.activation,
    )  # fmt: skip
    return statistics
