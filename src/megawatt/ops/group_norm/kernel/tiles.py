"""How x is cut: a program owns some channels of one sample, and a share of their positions."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div, clamp, power_of_two
from megawatt.runtime.device import INTERPRETER, device_info

_ELEMENTS_IN_FLIGHT = 16_384  # for each processor
_LONGEST_SHARE = 16  # tiles, so that programs go through x roughly in the order of its memory
_SMALL_GROUP = 16_384  # elements, which one program reads twice in less time than more launches take


class Cut(NamedTuple):
    last: bool  # channels are the contiguous axis
    local: bool  # a program owns one whole group
    channels: int  # of a tile
    positions: int  # of a tile
    across: int  # programs across the channels
    splits: int  # programs along the positions
    share: int  # the positions of one
    warps: int

    def grid(self, x: Tensor) -> tuple[int]:
        return (len(x) * self.across * self.splits if x.numel() else 0,)

    def arguments(self, x: Tensor, groups: int) -> tuple[tuple[int, ...], dict[str, Any]]:
        """For `locate`. Only the stride is specialised, so Triton learns a group's alignment from UNIT."""
        channels, size = x.shape[1], x.shape[2:].numel()
        width = channels // groups
        unit = min(width & -width, 8) if self.local and self.last else 1
        sizes = channels if self.last else size, size, groups, width // unit, self.splits, self.share // self.positions
        constants = {"LAST": self.last, "LOCAL": self.local, "UNIT": unit, "CHANNELS": self.channels}
        return sizes, constants | {"POSITIONS": self.positions, "num_warps": self.warps}

    def by_tile(self, x: Tensor) -> "Cut":
        """With a program for each tile. Channels-last, those are as wide as whole rows allow.

        By the norms' times, an H200 starts at most a program in 1.3 ns, in which it can copy 1,400 16-bit values.
        """
        tall, long, warps = self.channels, self.positions, self.warps
        if self.last and device_info(x) != INTERPRETER:
            tall, long, warps = (64, 32, 2) if x.shape[1] % 128 else (128, 16, 2)
        elif not self.last and x.shape[2:].numel() >= 4 * long:
            long, warps = 2 * long, 2 * warps
        across, splits = ceil_div(x.shape[1], tall), ceil_div(x.shape[2:].numel(), long)
        return Cut(self.last, False, tall, long, across, splits, long, warps)


UNSPECIALISED = ["size", "groups", "units", "splits", "steps"]


def cut_of(x: Tensor, groups: int, last: bool, *, forward: bool) -> Cut:
    """Measured on an H200. Each warp adds to the cost of a sum over positions."""
    card, channels, size = device_info(x), x.shape[1], max(x.shape[2:].numel(), 1)
    width = max(channels // groups, 1)
    elements, warps = ((4096, 4) if last else (1024, 1)) if forward else (2048, 4 if last else 8)
    if card == INTERPRETER and x.numel() > 1 << 16:  # whose cost is mostly by the step
        elements = 1 << 16
    elif forward and width <= 256 and width * size <= _SMALL_GROUP:
        tall, long = power_of_two(width), 4096 // power_of_two(width)
        return Cut(last, True, tall, long, groups, 1, ceil_div(size, long) * long, 8)
    # A row of 64 channels fills a line of the cache.
    tall = 64 if last else clamp(elements // power_of_two(size), 1, 64)
    long, across = elements // tall, ceil_div(channels, tall)
    programs = max(_ELEMENTS_IN_FLIGHT // elements if forward else 4, 4) * card.sm_count
    wanted, longest = max(programs // max(len(x) * across, 1), 1), _LONGEST_SHARE * (4 if forward and last else 1)
    share = min(ceil_div(ceil_div(size, long), wanted), longest) * long
    return Cut(last, False, tall, long, across, ceil_div(size, share), share, warps)


@triton.jit
def locate(
    program, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """(sample, tile, split), the channels with their mask, and a walk for `tile_at`."""
    width = units * UNIT
    count, lanes = stride if LAST else groups * width, tl.arange(0, CHANNELS)[:, None]
    across = groups if LOCAL else tl.cdiv(count, CHANNELS)
    sample, within = (program // (across * splits)).to(tl.int64), program % (across * splits)
    tile, split = within % across if LAST else within // splits, within // across if LAST else within % splits
    channels = tile * (width if LOCAL else CHANNELS) + lanes  # [CHANNELS, 1]
    channel_mask = lanes < width if LOCAL else channels < count
    origin = sample * size * stride + channels if LAST else (sample * count + channels) * stride
    start = split.to(tl.int64) * steps * POSITIONS
    length = tl.minimum((size if LAST else stride) - start, steps * POSITIONS).to(tl.int32)
    walk = origin + (start * stride if LAST else start), channel_mask, length, stride
    return (sample, tile, split), channels, channel_mask, walk


@triton.jit
def tile_at(walk, step, LAST: tl.constexpr, POSITIONS: tl.constexpr):
    """Offsets and their mask, [CHANNELS, POSITIONS]."""
    origin, channel_mask, length, stride = walk
    positions = step * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    return origin + (positions.to(tl.int64) * stride if LAST else positions), channel_mask & (positions < length)


def term_arguments(terms: Any) -> tuple[tuple[Any, ...], ...]:
    """For `load_term`: nothing, or a pointer with its strides by sample and by channel."""
    return tuple(() if t is None else (t, t.stride(0) if t.ndim == 2 else 0, t.stride(-1)) for t in terms)


@triton.jit
def load_term(term, sample, channels, mask, absent):
    if len(term) > 0:
        return tl.load(term[0] + sample * term[1] + channels * term[2], mask, 0.0).to(tl.float32)
    else:
        return tl.full(channels.shape, absent, tl.float32)


@triton.jit
def load_offset(terms, sample, channels, mask):
    """What is added to x. It is the same all along a channel, so it only moves the channel's mean."""
    return load_term(terms[0], sample, channels, mask, 0.0) + load_term(terms[1], sample, channels, mask, 0.0)


@triton.jit
def load_affine(terms, sample, channels, mask):
    """Both maps after the norm, as one factor and one term."""
    scale = load_term(terms[4], sample, channels, mask, 1.0)
    shift = load_term(terms[3], sample, channels, mask, 0.0) * scale + load_term(terms[5], sample, channels, mask, 0.0)
    return load_term(terms[2], sample, channels, mask, 1.0) * scale, shift
