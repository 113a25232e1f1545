"""GroupNorm's forward: one kernel for small groups, and three for large ones (moments, merge, apply).

The variance comes from shifted data: sums are taken around a pivot near the mean, so a large mean costs no precision.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.group_norm.kernel.terms import load_affine, load_input_bias, term_arguments
from megawatt.ops.group_norm.kernel.tiling import UNSPECIALISED, choose_tiling, locate, tile_at
from megawatt.ops.group_norm.op import GroupNormOptions
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import row_sum

_MAX_REGISTER_GROUP = 40_960  # elements, which is 80 registers for each thread of 16 warps


@triton.jit
def _median_of_three(x_ptr, part, CHANNELS_LAST: tl.constexpr):
    """Returns each channel's pivot: the median of three of its values, which a single outlier cannot move."""
    quarter = (part.length // 4).to(tl.int64) * (part.stride if CHANNELS_LAST else 1)
    a = tl.load(x_ptr + part.offsets + quarter, part.channel_mask, 0.0).to(tl.float32)
    b = tl.load(x_ptr + part.offsets + 2 * quarter, part.channel_mask, 0.0).to(tl.float32)
    c = tl.load(x_ptr + part.offsets + 3 * quarter, part.channel_mask, 0.0).to(tl.float32)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _shifted_sums(pivot, x_ptr, part, CHANNELS_LAST: tl.constexpr, BLOCK_L: tl.constexpr):
    """Returns the sums of x - pivot and of its square, as unreduced tiles [BLOCK_C, BLOCK_L]."""
    sums = tl.zeros([pivot.shape[0], BLOCK_L], tl.float32)
    squares = sums
    for step in tl.range(tl.cdiv(part.length, BLOCK_L), num_stages=4):
        offsets, mask = tile_at(part, step, CHANNELS_LAST, BLOCK_L)
        centered = tl.where(mask, tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - pivot, 0.0)
        sums += centered
        squares += centered * centered
    return sums, squares


@triton.jit
def _store_statistics(statistics_ptr, pivot, total, squares, count, eps):
    """Stores and returns the mean and rstd, given sums around `pivot`."""
    delta = total / count
    variance = squares / count - delta * delta
    rstd = tl.rsqrt(tl.where(variance < 0.0, 0.0, variance) + tl.cast(eps, tl.float32))
    tl.store(statistics_ptr, pivot + delta)
    tl.store(statistics_ptr + 1, rstd)
    return pivot + delta, rstd


@triton.jit
def _store_activated(y_ptrs, mask, y, ACTIVATION: tl.constexpr):
    y, _ = activate(y, ACTIVATION, y_ptrs.dtype.element_ty == tl.float32)
    tl.store(y_ptrs, y.to(y_ptrs.dtype.element_ty), mask)


@triton.jit
def _normalize_tile(y_ptr, x_ptr, offsets, mask, center, gain, beta, ACTIVATION: tl.constexpr):
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    _store_activated(y_ptr + offsets, mask, (x - center) * gain + beta, ACTIVATION)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_two_pass_kernel(
    y_ptr, statistics_ptr, x_ptr, terms, eps, stride, length, groups, group_units, splits, split_tiles,
    CHANNELS_LAST: tl.constexpr, WHOLE_GROUP: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, ACTIVATION: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one group of one sample. It reads the group once for its statistics, and again to normalise."""
    pdl_wait(USE_PDL)
    sample, _split, channels, part = locate(
        tl.program_id(0), stride, length, groups, group_units, splits, split_tiles,
        CHANNELS_LAST, WHOLE_GROUP, UNIT, BLOCK_C, BLOCK_L,
    )  # fmt: skip
    input_bias, group_size = load_input_bias(terms, sample, channels, part.channel_mask), group_units * UNIT
    gamma, beta = load_affine(terms, sample, channels, part.channel_mask)
    pivot = tl.sum(_median_of_three(x_ptr, part, CHANNELS_LAST) + input_bias) / group_size
    sums, squares = _shifted_sums(pivot - input_bias, x_ptr, part, CHANNELS_LAST, BLOCK_L)
    statistics_ptr += 2 * tl.program_id(0).to(tl.int64)
    mean, rstd = _store_statistics(statistics_ptr, pivot, tl.sum(sums), tl.sum(squares), group_size * length, eps)
    for step in tl.range(split_tiles, num_stages=4):
        offsets, mask = tile_at(part, step, CHANNELS_LAST, BLOCK_L)
        _normalize_tile(y_ptr, x_ptr, offsets, mask, mean - input_bias, gamma * rstd, beta, ACTIVATION)


@triton.jit
def _group_tile(index: tl.constexpr, length, L_TILES: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr):
    """Returns a tile's channels and offsets, both relative to the start of its group, and their mask."""
    channels = index // L_TILES * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    positions = index % L_TILES * BLOCK_L + tl.arange(0, BLOCK_L)[None, :]
    return channels, channels * length + positions, positions < length


@triton.jit(do_not_specialize=["groups"])
def group_norm_one_pass_kernel(
    y_ptr, statistics_ptr, x_ptr, terms, eps, length, groups, GROUP_SIZE: tl.constexpr,
    L_TILES: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one contiguous group, reads it once and holds it in registers. A channel is L_TILES tiles long."""
    pdl_wait(USE_PDL)
    TILES: tl.constexpr = GROUP_SIZE // BLOCK_C * L_TILES
    group = tl.program_id(0).to(tl.int64)
    sample, first_channel, start = group // groups, group % groups * GROUP_SIZE, group * GROUP_SIZE * length
    tiles, sums = (), tl.zeros([BLOCK_C, BLOCK_L], tl.float32)
    for i in tl.static_range(TILES):
        channels, offsets, mask = _group_tile(i, length, L_TILES, BLOCK_C, BLOCK_L)
        x = tl.load(x_ptr + start + offsets, mask, 0.0).to(tl.float32)
        x += load_input_bias(terms, sample, first_channel + channels, channels < GROUP_SIZE)
        tiles += (x,)  # type: ignore[assignment]
        sums += tl.where(mask, x, 0.0)
    pivot, sums, squares = tl.sum(sums) / (GROUP_SIZE * length), tl.zeros_like(sums), tl.zeros_like(sums)
    for i in tl.static_range(TILES):
        channels, offsets, mask = _group_tile(i, length, L_TILES, BLOCK_C, BLOCK_L)
        centered = tl.where(mask, tiles[i] - pivot, 0.0)
        sums += centered
        squares += centered * centered
    statistics_ptr += 2 * group
    mean, rstd = _store_statistics(statistics_ptr, pivot, tl.sum(sums), tl.sum(squares), GROUP_SIZE * length, eps)
    for i in tl.static_range(TILES):
        channels, offsets, mask = _group_tile(i, length, L_TILES, BLOCK_C, BLOCK_L)
        gamma, beta = load_affine(terms, sample, first_channel + channels, channels < GROUP_SIZE)
        _store_activated(y_ptr + start + offsets, mask, (tiles[i] - mean) * (gamma * rstd) + beta, ACTIVATION)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_moments_kernel(
    partials_ptr, x_ptr, stride, length, groups, group_units, splits, split_tiles,
    CHANNELS_LAST: tl.constexpr, WHOLE_GROUP: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one split of BLOCK_C channels. It stores each channel's mean and M2, the sum of squares around
    that mean, in `partials` [N, C, 2, splits].
    """
    pdl_wait(USE_PDL)
    sample, split, channels, part = locate(
        tl.program_id(0), stride, length, groups, group_units, splits, split_tiles,
        CHANNELS_LAST, WHOLE_GROUP, UNIT, BLOCK_C, BLOCK_L,
    )  # fmt: skip
    pivot = _median_of_three(x_ptr, part, CHANNELS_LAST)
    sums, squares = _shifted_sums(pivot, x_ptr, part, CHANNELS_LAST, BLOCK_L)
    delta = row_sum(sums) / part.length
    ptrs = partials_ptr + (sample * groups * group_units + channels) * 2 * splits + split
    tl.store(ptrs, pivot + delta, part.channel_mask)
    tl.store(ptrs + splits, row_sum(squares) - delta * delta * part.length, part.channel_mask)


@triton.jit(do_not_specialize=["length", "groups", "group_size", "splits", "split_length"])
def group_norm_merge_kernel(
    coefficients_ptr, statistics_ptr, partials_ptr, terms, eps, length, groups, group_size, splits, split_length,
    BLOCK_C: tl.constexpr, BLOCK_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program owns one group, and merges its partial means and M2s as in Chan's parallel variance.

    It stores each channel's center, gain and beta in `coefficients` [N, 3, C], for y = (x - center) * gain + beta.
    """
    pdl_wait(USE_PDL)
    group = tl.program_id(0).to(tl.int64)
    sample, first_channel, n_channels = group // groups, group % groups * group_size, groups * group_size
    # The pivot is the mean of the first split of the first channels.
    leading = tl.arange(0, BLOCK_C)
    means = tl.load(partials_ptr + (group * group_size + leading) * 2 * splits, leading < group_size, 0.0)
    means += load_input_bias(terms, sample, first_channel + leading, leading < group_size)
    pivot = tl.sum(means) / tl.minimum(group_size, BLOCK_C)
    sums = tl.zeros([BLOCK_C, BLOCK_SPLITS], tl.float32)
    squares = sums
    for start in range(0, group_size, BLOCK_C):
        rows = start + tl.arange(0, BLOCK_C)[:, None]
        center = pivot - load_input_bias(terms, sample, first_channel + rows, rows < group_size)
        for first_split in range(0, splits, BLOCK_SPLITS):
            cols = first_split + tl.arange(0, BLOCK_SPLITS)[None, :]
            ptrs = partials_ptr + (group * group_size + rows) * 2 * splits + cols
            mask = (rows < group_size) & (cols < splits)
            counts = tl.minimum(length - cols.to(tl.int64) * split_length, split_length).to(tl.float32)
            delta = tl.where(mask, tl.load(ptrs, mask, 0.0) - center, 0.0)
            sums += counts * delta
            squares += counts * delta * delta + tl.load(ptrs + splits, mask, 0.0)
    count = length.to(tl.float32) * group_size
    mean, rstd = _store_statistics(statistics_ptr + 2 * group, pivot, tl.sum(sums), tl.sum(squares), count, eps)
    for start in range(0, group_size, BLOCK_C):
        channels = first_channel + start + tl.arange(0, BLOCK_C)
        channel_mask = start + tl.arange(0, BLOCK_C) < group_size
        gamma, beta = load_affine(terms, sample, channels, channel_mask)
        out_ptrs = coefficients_ptr + sample * 3 * n_channels + channels
        tl.store(out_ptrs, mean - load_input_bias(terms, sample, channels, channel_mask), channel_mask)
        tl.store(out_ptrs + n_channels, gamma * rstd, channel_mask)
        tl.store(out_ptrs + 2 * n_channels, beta, channel_mask)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_apply_kernel(
    y_ptr, x_ptr, coefficients_ptr, stride, length, groups, group_units, splits, split_tiles,
    CHANNELS_LAST: tl.constexpr, WHOLE_GROUP: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, ACTIVATION: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program normalises one tile. Programs go through x in reverse, since what was read last is still in L2."""
    pdl_wait(USE_PDL)
    program, n_channels = tl.num_programs(0) - 1 - tl.program_id(0), stride if CHANNELS_LAST else groups * group_units
    sample, _split, channels, part = locate(
        program, stride, length, groups, group_units, splits, split_tiles,
        CHANNELS_LAST, WHOLE_GROUP, UNIT, BLOCK_C, BLOCK_L,
    )  # fmt: skip
    ptrs = coefficients_ptr + sample * 3 * n_channels + channels
    center, gain = tl.load(ptrs, part.channel_mask), tl.load(ptrs + n_channels, part.channel_mask)
    offsets, mask = tile_at(part, 0, CHANNELS_LAST, BLOCK_L)
    beta = tl.load(ptrs + 2 * n_channels, part.channel_mask)
    _normalize_tile(y_ptr, x_ptr, offsets, mask, center, gain, beta, ACTIVATION)


def launch_forward(
    y: Tensor, x: Tensor, channels_last: bool, terms: Sequence[Tensor | None], options: GroupNormOptions
) -> Tensor:
    """Fills y, and returns each group's mean and rstd as [N, groups, 2]."""
    (samples, channels), (groups, eps, activation, _) = x.shape[:2], options
    length, group_size = x.shape[2:].numel(), channels // groups
    tiling = choose_tiling(x, groups, channels_last, forward=True)
    sizes, constants = tiling.arguments(x, groups)
    statistics = x.new_empty((samples, groups, 2), dtype=torch.float32)
    term_args, pdl = term_arguments(terms), pdl_options(x)
    if tiling.whole_group or x.numel() == 0:
        launch(
            group_norm_two_pass_kernel, tiling.grid(x), y, statistics, x, term_args, eps, *sizes,
            **constants, **pdl, ACTIVATION=activation,
        )  # fmt: skip
        return statistics

    block_l = clamp(next_power_of_two(length), 1024, 4096)
    l_tiles, fills_gpu = ceil_div(length, block_l), samples * groups >= device_info(x).sm_count
    if not channels_last and fills_gpu and length % 16 == 0 and group_size * l_tiles * block_l <= _MAX_REGISTER_GROUP:
        launch(
            group_norm_one_pass_kernel, (samples * groups,), y, statistics, x, term_args, eps, length, groups,
            GROUP_SIZE=group_size, L_TILES=l_tiles, BLOCK_C=math.gcd(group_size, 4096 // block_l), BLOCK_L=block_l,
            num_warps=16, **pdl, ACTIVATION=activation,
        )  # fmt: skip
        return statistics

    partials = statistics.new_empty((samples, channels, 2, tiling.splits))
    coefficients = statistics.new_empty((samples, 3, channels))
    launch(group_norm_moments_kernel, tiling.grid(x), partials, x, *sizes, **constants, **pdl)
    block_c = 4 if tiling.splits > 64 else 32
    launch(
        group_norm_merge_kernel, (samples * groups,), coefficients, statistics, partials, term_args, eps,
        length, groups, group_size, tiling.splits, tiling.split_length,
        BLOCK_C=block_c, BLOCK_SPLITS=2048 // block_c, **pdl,
    )  # fmt: skip
    tiling = tiling.one_tile_per_program(x)
    sizes, constants = tiling.arguments(x, groups)
    launch(
        group_norm_apply_kernel, tiling.grid(x), y, x, coefficients, *sizes, **constants, **pdl, ACTIVATION=activation
    )
    return statistics
