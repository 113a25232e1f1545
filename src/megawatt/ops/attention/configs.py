"""Tile sizes: a cautious default for each kind of call, and the candidates among which a table may choose."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div, clamp, power_of_two
from megawatt.runtime.device import INTERPRETER, DeviceInfo, device_info
from megawatt.runtime.tuning import tuned

_L2_SHARE_BYTES = 24 << 20
_MOST_SPLITS = 128
_SHORTEST_SPLIT = 256  # keys
_LONG_WALK = 1536  # keys, on average: from here on, the start and the end of a tile hardly count


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0  # a cap that lets another program share the multiprocessor
    sharers: int = 0  # where keys are split: the programs to aim for on each multiprocessor

    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.queries, "BLOCK_N": self.keys, "num_warps": self.warps, "num_stages": self.stages}
        return sizes | {"maxnreg": self.registers} if self.registers else sizes


class HopperForward(NamedTuple):
    warpgroups: int
    keys: int
    stages: int
    rotate: bool = False


class HopperBackward(NamedTuple):
    fused: bool  # dq comes from the keys' kernel, which saves two products and costs three passes over it in fp32


DELTA_ALONE = AttentionTiles(32, 32, 4, 1)

# By kernel, then by width, for 16-bit inputs.
_DEFAULTS = {
    "forward": {
        64: AttentionTiles(128, 64, 4, 2),
        128: AttentionTiles(128, 32, 8, 2),
        256: AttentionTiles(64, 32, 8, 1),
    },
    "queries": {64: AttentionTiles(64, 64, 4, 2), 128: AttentionTiles(64, 32, 4, 2), 256: AttentionTiles(32, 32, 8, 1)},
    "keys": {64: AttentionTiles(32, 64, 4, 2), 128: AttentionTiles(32, 64, 8, 2), 256: AttentionTiles(32, 32, 8, 1)},
}
_HOPPER_FORWARD = {
    64: (HopperForward(2, 128, 4), HopperForward(3, 128, 4), HopperForward(3, 64, 4), HopperForward(2, 64, 4)),
    128: (HopperForward(2, 128, 2), HopperForward(3, 128, 2, rotate=True), HopperForward(3, 64, 4)),
    256: (HopperForward(2, 64, 2), HopperForward(2, 64, 2, rotate=True)),
}


def tile_width(x: Tensor) -> int:
    return max(power_of_two(x.shape[3]), 64)


def part_widths(x: Tensor) -> tuple[int, int]:
    """Two powers of two that cover a head, such as 64 and 16 for one of 72. The second is 0 where one does as well."""
    whole = tile_width(x)
    rest = max(power_of_two(x.shape[3] - whole // 2), 16)
    return (whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0)


def _width(operands: Operands) -> int:
    return max(tile_width(operands.q), tile_width(operands.v))


def tiles(kernel: str, operands: Operands, options: AttentionOptions) -> AttentionTiles:
    """Of the portable "forward", and of the backward's "queries" and "keys"."""
    card, width, kind = device_info(operands.q), _width(operands), _kind(operands, options)
    if card == INTERPRETER:
        return AttentionTiles(64, 64, 4, 1)
    return tuned(card, f"attention/{kernel}/{width}/{kind}", _candidates(card, kernel, width, kind))


def _kind(operands: Operands, options: AttentionOptions) -> str:
    """What weighs most on registers and shared memory."""
    if operands.q.dtype == torch.float32:
        return "fp32" if operands.bias is None and operands.mask is None else "fp32 masked"
    if operands.bias is not None:
        return "bias"
    if operands.mask is not None:
        return "mask"
    return "plain" if operands.slopes is None and options.softcap is None and not options.dropout else "busy"


@functools.cache
def _candidates(card: DeviceInfo, kernel: str, width: int, kind: str) -> tuple[AttentionTiles, ...]:
    """The default first."""
    if width > 256 or "fp32" in kind:
        side = 32 if width <= 128 else 16
        default = AttentionTiles(side, side, 4 if width <= 64 else 8, 1)
    elif kind == "bias":
        warps = 4 if width <= 128 else 8
        default = AttentionTiles(32, 64, warps, 2) if kernel == "keys" else AttentionTiles(64, 32, warps, 2)
    else:
        default = _DEFAULTS[kernel][width]
    return tuple(dict.fromkeys((default, *_plausible(card, kernel, width, kind))))


def _plausible(card: DeviceInfo, kernel: str, width: int, kind: str) -> Iterator[AttentionTiles]:
    """Tiles whose accumulators fit the registers, and whose stages fit shared memory beside an fp32 bias."""
    itemsize, wide = 4 if "fp32" in kind else 2, width > 128 or "fp32" in kind
    shapes = ((32, 4), (64, 4), (64, 8), (128, 8)) if wide else ((64, 4), (128, 8))
    steps = (16, 32, 64) if wide else (32, 64, 128) if kind == "plain" else (32, 64)
    for (owned, warps), step, stages in itertools.product(shapes, steps, (2,) if wide else (2, 3)):
        floats = {"forward": width + step, "queries": width + 2 * step, "keys": 2 * width + 2 * step}[kernel]
        registers = owned * floats // (32 * warps)
        staged = 2 * width * itemsize + (4 * owned if kind in ("bias", "fp32 masked") else 0)
        resident = (1 if kernel == "forward" else 2) * owned * width * itemsize
        if registers <= 208 and stages * step * staged + resident + 8192 <= card.shared_bytes:
            sizes = (step, owned) if kernel == "keys" else (owned, step)
            yield AttentionTiles(*sizes, warps, stages)
            if registers == 64 and stages == 3 and card.arch.startswith("sm_"):
                yield AttentionTiles(*sizes, warps, stages, registers=128)


def has_few_queries(operands: Operands, options: AttentionOptions) -> bool:
    """Whether tiles of one head's queries would be mostly padding, or too few to fill the card."""
    batch, heads, queries, _ = operands.q.shape
    if operands.pages is not None or options.splits > 1 or queries <= 16:
        return True
    starved = batch * heads * ceil_div(queries, 128) < device_info(operands.q).sm_count // 2
    short = queries <= 64 and heads > operands.k.shape[1]
    return (starved or short) and _most_seen(operands, options) >= max(8 * queries, 4 * _SHORTEST_SPLIT)


def split_tiles(operands: Operands, options: AttentionOptions) -> tuple[AttentionTiles, int]:
    """For few queries: the tiles, and the number of splits."""
    q, k = operands[:2]
    card, width, pairs = device_info(q), _width(operands), q.shape[2] * q.shape[1] // k.shape[1]
    rows = 16 if pairs <= 32 or width * q.itemsize > 512 else 64
    kind = "masked" if operands.bias is not None or operands.mask is not None else "plain"
    kind = "paged" if operands.pages is not None and kind == "plain" else kind
    key = f"attention/split/{width}/{rows} rows, {8 * q.itemsize} bits, {kind}"
    config = tuned(card, key, _split_candidates(card, width * q.itemsize, rows, kind))
    programs = q.shape[0] * k.shape[1] * ceil_div(pairs, rows)
    useful = min(config.sharers * card.sm_count // programs, _most_seen(operands, options) // _SHORTEST_SPLIT)
    return config, clamp(options.splits or useful, 1, _MOST_SPLITS)


@functools.cache
def _split_candidates(card: DeviceInfo, row_bytes: int, rows: int, kind: str) -> tuple[AttentionTiles, ...]:
    default = AttentionTiles(
        rows, clamp(8192 // row_bytes, 16, 64), 4, 3 if row_bytes <= 256 else 2 if row_bytes <= 512 else 1, sharers=4
    )
    others = [
        AttentionTiles(rows, keys, 4, stages, sharers=sharers)
        for keys, stages, sharers in itertools.product((32, 64, 128), (3, 5), (1, 2, 3, 4, 8))
        if (keys <= 64 or kind != "masked") and (stages - 1) * keys * 2 * row_bytes <= card.shared_bytes * 2 // 3
    ]
    return tuple(dict.fromkeys((default, *others)))


def hopper_forward(operands: Operands, options: AttentionOptions) -> HopperForward:
    width, kind = _width(operands), _walk_kind(operands, options)
    # Three warpgroups have neither the registers for a softcap or dropout, nor a use where tiles are few.
    if options.softcap or options.dropout or operands.q.shape[:3].numel() < 2 * 192 * device_info(operands.q).sm_count:
        return _HOPPER_FORWARD[width][0]
    return tuned(device_info(operands.q), f"attention/sm90 forward/{width}/{kind}", _HOPPER_FORWARD[width])


def hopper_backward(operands: Operands, options: AttentionOptions) -> HopperBackward:
    if (width := _width(operands)) == 256:  # dq has no room on the chip
        return HopperBackward(False)
    key = f"attention/sm90 backward/{width}/{_walk_kind(operands, options)}"
    return tuned(device_info(operands.q), key, (HopperBackward(True), HopperBackward(False)))


def _walk_kind(operands: Operands, options: AttentionOptions) -> str:
    seen, queries = _most_seen(operands, options), operands.q.shape[2]
    if seen < operands.keys // 2:
        return "window"
    if operands.spans is not None:
        return "spans"
    return "long" if seen - (min(queries, seen) // 2 if options.right == 0 else 0) >= _LONG_WALK else "short"


def _most_seen(operands: Operands, options: AttentionOptions) -> int:
    return min(operands.keys, options.left + options.right + 1)


def team_size(operands: Operands, key_blocks: int) -> int:
    """How many heads of a group one program walks for dk and dv: all, unless that leaves too few programs."""
    batch, heads = operands.q.shape[:2]
    group, enough = heads // operands.k.shape[1], 3 * device_info(operands.q).sm_count // 2
    fitting = (
        size for size in range(group, 1, -1) if group % size == 0 and batch * heads // size * key_blocks >= enough
    )
    return next(fitting, 1)


def section(operands: Operands, owned_heads: int) -> int:
    """How many matrices take turns, such that what they stream stays in L2."""
    q, k = operands[:2]
    streamed = 2 * k.shape[2] * k.shape[3] * k.itemsize * k.shape[1] * q.shape[1] // max(owned_heads, 1) ** 2
    return _L2_SHARE_BYTES // max(streamed, 1 << 16) + 1
