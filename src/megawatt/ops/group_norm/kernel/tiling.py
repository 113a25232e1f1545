"""The tiling of x as [N, C, L]: a program owns some channels of one sample, and one split of their L positions."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.device import INTERPRETER, device_info

_ELEMENTS_IN_FLIGHT = 16_384  # per SM
_MAX_TILES_PER_SPLIT = 16  # so that programs go through x roughly in memory order
_SMALL_GROUP = 16_384  # elements, which one program reads twice in less time than more launches take

UNSPECIALISED = ["length", "groups", "group_units", "splits", "split_tiles"]


class GroupNormTiling(NamedTuple):
    channels_last: bool
    whole_group: bool  # a program owns one whole group
    block_c: int  # channels of a tile
    block_l: int  # positions of a tile
    channel_blocks: int  # programs across the channels
    splits: int  # programs along the positions
    split_length: int  # positions of a split
    warps: int

    def grid(self, x: Tensor) -> tuple[int]:
        return (len(x) * self.channel_blocks * self.splits if x.numel() else 0,)

    def arguments(self, x: Tensor, groups: int) -> tuple[tuple[int, ...], dict[str, Any]]:
        """Returns the sizes and the constants that a kernel passes on to `locate`.

        Only the stride is specialised, so a group's channels are given as group_units * UNIT, from which Triton
        learns their alignment.
        """
        channels, length = x.shape[1], x.shape[2:].numel()
        group_size = channels // groups
        unit = min(group_size & -group_size, 8) if self.whole_group and self.channels_last else 1
        stride = channels if self.channels_last else length
        sizes = stride, length, groups, group_size // unit, self.splits, self.split_length // self.block_l
        return sizes, {
            "CHANNELS_LAST": self.channels_last,
            "WHOLE_GROUP": self.whole_group,
            "UNIT": unit,
            "BLOCK_C": self.block_c,
            "BLOCK_L": self.block_l,
            "num_warps": self.warps,
        }

    def one_tile_per_program(self, x: Tensor) -> "GroupNormTiling":
        """Returns the tiling of an elementwise pass. Channels-last, its tiles are as wide as whole rows allow.

        By the norms' times, an H200 starts at most a program in 1.3 ns, in which it can copy 1,400 16-bit values.
        """
        block_c, block_l, warps = self.block_c, self.block_l, self.warps
        if self.channels_last and device_info(x) != INTERPRETER:
            block_c, block_l, warps = (64, 32, 2) if x.shape[1] % 128 else (128, 16, 2)
        elif not self.channels_last and x.shape[2:].numel() >= 4 * block_l:
            block_l, warps = 2 * block_l, 2 * warps
        channel_blocks, splits = ceil_div(x.shape[1], block_c), ceil_div(x.shape[2:].numel(), block_l)
        return GroupNormTiling(self.channels_last, False, block_c, block_l, channel_blocks, splits, block_l, warps)


def choose_tiling(x: Tensor, groups: int, channels_last: bool, *, forward: bool) -> GroupNormTiling:
    """Returns the tiling of a pass that sums over positions, to whose cost each warp adds. Measured on an H200."""
    device, channels, length = device_info(x), x.shape[1], max(x.shape[2:].numel(), 1)
    group_size = max(channels // groups, 1)
    elements, warps = ((4096, 4) if channels_last else (1024, 1)) if forward else (2048, 4 if channels_last else 8)
    if device == INTERPRETER and x.numel() > 1 << 16:  # its time goes by the number of loop steps
        elements = 1 << 16
    elif forward and group_size <= 256 and group_size * length <= _SMALL_GROUP:
        block_c, block_l = next_power_of_two(group_size), 4096 // next_power_of_two(group_size)
        return GroupNormTiling(channels_last, True, block_c, block_l, groups, 1, ceil_div(length, block_l) * block_l, 8)
    # A row of 64 channels fills a cache line.
    block_c = 64 if channels_last else clamp(elements // next_power_of_two(length), 1, 64)
    block_l, channel_blocks = elements // block_c, ceil_div(channels, block_c)
    programs = max(_ELEMENTS_IN_FLIGHT // elements if forward else 4, 4) * device.sm_count
    target_splits = max(programs // max(len(x) * channel_blocks, 1), 1)
    max_tiles = _MAX_TILES_PER_SPLIT * (4 if forward and channels_last else 1)
    split_length = min(ceil_div(ceil_div(length, block_l), target_splits), max_tiles) * block_l
    splits = ceil_div(length, split_length)
    return GroupNormTiling(channels_last, False, block_c, block_l, channel_blocks, splits, split_length, warps)


class GroupNormSlice(NamedTuple):
    """The part of x that one program owns."""

    offsets: tl.tensor  # of each channel's first position, [BLOCK_C, 1]
    channel_mask: tl.tensor
    length: tl.tensor  # in positions
    stride: tl.tensor  # between positions if channels-last, else between channels


@triton.jit
def locate(
    program, stride, length, groups, group_units, splits, split_tiles,
    CHANNELS_LAST: tl.constexpr, WHOLE_GROUP: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr,
):  # fmt: skip
    """Returns a program's sample, its split, its channels [BLOCK_C, 1] and its `GroupNormSlice`."""
    group_size = group_units * UNIT
    n_channels, rows = stride if CHANNELS_LAST else groups * group_size, tl.arange(0, BLOCK_C)[:, None]
    channel_blocks = groups if WHOLE_GROUP else tl.cdiv(n_channels, BLOCK_C)
    sample, within = (program // (channel_blocks * splits)).to(tl.int64), program % (channel_blocks * splits)
    # Consecutive programs step along the contiguous axis.
    block = within % channel_blocks if CHANNELS_LAST else within // splits
    split = within // channel_blocks if CHANNELS_LAST else within % splits
    channels = block * (group_size if WHOLE_GROUP else BLOCK_C) + rows
    channel_mask = rows < group_size if WHOLE_GROUP else channels < n_channels
    origin = sample * length * stride + channels if CHANNELS_LAST else (sample * n_channels + channels) * stride
    start = split.to(tl.int64) * split_tiles * BLOCK_L
    split_length = tl.minimum((length if CHANNELS_LAST else stride) - start, split_tiles * BLOCK_L).to(tl.int32)
    offsets = origin + (start * stride if CHANNELS_LAST else start)
    return sample, split, channels, GroupNormSlice(offsets, channel_mask, split_length, stride)


@triton.jit
def tile_at(part, step, CHANNELS_LAST: tl.constexpr, BLOCK_L: tl.constexpr):
    """Returns the offsets and the mask, [BLOCK_C, BLOCK_L], of the `step`-th tile of a `GroupNormSlice`."""
    positions = step * BLOCK_L + tl.arange(0, BLOCK_L)[None, :]
    offsets = part.offsets + (positions.to(tl.int64) * part.stride if CHANNELS_LAST else positions)
    return offsets, part.channel_mask & (positions < part.length)
