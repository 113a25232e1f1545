"""Tile sizes: a conservative default for each kind of call, and the candidates that a tuning table may choose from."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.targets import DeviceInfo
from megawatt.runtime.tuning import tuned

_L2_SHARE_BYTES = 24 << 20
_MAX_SPLITS = 128
_MIN_SPLIT_KEYS = 256
_MAX_QUERY_SPLITS = 16
_TILE_STEPS = 6  # the time of a backward tile's prologue and epilogue, or of summing the splits, in steps of its loop
_LONG_LOOP_KEYS = 1536  # on average: from here on, a tile's prologue and epilogue hardly count


class AttentionTiles(NamedTuple):
    queries: int  # BLOCK_M
    keys: int  # BLOCK_N
    warps: int
    stages: int
    registers: int = 0  # a cap that lets another program share the SM
    sharers: int = 0  # for split-KV: the programs to aim for on each SM

    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.queries, "BLOCK_N": self.keys, "num_warps": self.warps, "num_stages": self.stages}
        return sizes | {"maxnreg": self.registers} if self.registers else sizes


class HopperForward(NamedTuple):
    warpgroups: int
    keys: int  # BLOCK_N
    stages: int
    rotate: bool = False  # ping-pong scheduling
    sharers: int = 1  # programs on each SM

    @property
    def registers(self) -> int:
        """Returns each thread's share at launch, before the producer's warpgroup gives up most of its own."""
        return 512 // (self.sharers * (self.warpgroups + 1)) // 8 * 8


class HopperBackward(NamedTuple):
    fused: bool  # dq comes from the dk and dv kernel, which saves two matmuls and costs three fp32 passes over dq


DELTA_ONLY = AttentionTiles(32, 32, 4, 1)

# By kernel, then by padded head_dim, for 16-bit inputs.
_DEFAULTS = {
    "forward": {
        64: AttentionTiles(128, 64, 4, 2),
        128: AttentionTiles(128, 32, 8, 2),
        256: AttentionTiles(64, 32, 8, 1),
    },
    "queries": {64: AttentionTiles(64, 64, 4, 2), 128: AttentionTiles(64, 32, 4, 2), 256: AttentionTiles(32, 32, 8, 1)},
    "keys": {64: AttentionTiles(32, 64, 4, 2), 128: AttentionTiles(32, 64, 8, 2), 256: AttentionTiles(32, 32, 8, 1)},
}
# Small heads need a third warpgroup to hide their waits. A block mask rules that out, so they get a second program.
_TWO_PROGRAMS = HopperForward(2, 64, 3, rotate=True, sharers=2)
_HOPPER_FORWARD = {
    64: (
        HopperForward(2, 128, 4),
        HopperForward(3, 128, 4),
        HopperForward(3, 64, 4),
        HopperForward(2, 64, 4),
        _TWO_PROGRAMS,
    ),
    128: (
        HopperForward(2, 128, 2),
        HopperForward(3, 128, 2, rotate=True),
        HopperForward(3, 64, 4),
        HopperForward(2, 64, 4),
    ),
    256: (HopperForward(2, 64, 2), HopperForward(2, 64, 2, rotate=True)),
}


def padded_head_dim(x: Tensor) -> int:
    return max(next_power_of_two(x.shape[3]), 64)


def head_dim_parts(x: Tensor) -> tuple[int, int]:
    """Returns two powers of two that cover head_dim, such as 64 and 16 for 72. The second is 0 if one does as well."""
    whole = padded_head_dim(x)
    rest = max(next_power_of_two(x.shape[3] - whole // 2), 16)
    return (whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0)


def _max_tile_dim(operands: Operands) -> int:
    return max(padded_head_dim(operands.q), padded_head_dim(operands.v))


def tiles(kernel: str, operands: Operands, options: AttentionOptions) -> AttentionTiles:
    """Returns the tiles of a portable kernel: "forward", "queries" (dq) or "keys" (dk and dv)."""
    device, head_dim, kind = device_info(operands.q), _max_tile_dim(operands), _kind(operands, options)
    if device == INTERPRETER:
        return AttentionTiles(64, 64, 4, 1)
    return tuned(device, f"attention/{kernel}/{head_dim}/{kind}", _candidates(device, kernel, head_dim, kind))


def _kind(operands: Operands, options: AttentionOptions) -> str:
    """Returns the option that costs the most registers and shared memory, for the tuning key."""
    if operands.q.dtype == torch.float32:
        return "fp32" if operands.bias is None and not operands.is_masked else "fp32 masked"
    if operands.bias is not None:
        return "bias"
    if operands.is_masked:
        return "mask"
    return "plain" if operands.slopes is None and options.softcap is None and not options.dropout else "busy"


@functools.cache
def _candidates(device: DeviceInfo, kernel: str, head_dim: int, kind: str) -> tuple[AttentionTiles, ...]:
    """Returns the tiles to tune over, the default first."""
    if head_dim > 256 or "fp32" in kind:
        side = 32 if head_dim <= 128 else 16
        default = AttentionTiles(side, side, 4 if head_dim <= 64 else 8, 1)
    elif kind == "bias" and head_dim == 256 and device.has_little_shared_memory:
        default = AttentionTiles(32, 32, 8, 1)
    elif kind == "bias":
        warps = 4 if head_dim <= 128 else 8
        default = AttentionTiles(32, 64, warps, 2) if kernel == "keys" else AttentionTiles(64, 32, warps, 2)
    else:
        default = _DEFAULTS[kernel][head_dim]
    return tuple(dict.fromkeys((default, *_plausible(device, kernel, head_dim, kind))))


def _plausible(device: DeviceInfo, kernel: str, head_dim: int, kind: str) -> Iterator[AttentionTiles]:
    """Yields the tiles whose accumulators fit the registers, and whose stages fit shared memory beside an fp32 bias."""
    itemsize, wide = 4 if "fp32" in kind else 2, head_dim > 128 or "fp32" in kind
    shapes = ((32, 4), (64, 4), (64, 8), (128, 8)) if wide else ((64, 4), (128, 8))
    steps = (16, 32, 64) if wide else (32, 64, 128) if kind == "plain" else (32, 64)
    for (tile_rows, warps), step, stages in itertools.product(shapes, steps, (2,) if wide else (2, 3)):
        floats = {"forward": head_dim + step, "queries": head_dim + 2 * step, "keys": 2 * head_dim + 2 * step}[kernel]
        registers = tile_rows * floats // (32 * warps)
        staged = 2 * head_dim * itemsize + (4 * tile_rows if kind in ("bias", "fp32 masked") else 0)
        resident = (1 if kernel == "forward" else 2) * tile_rows * head_dim * itemsize
        if registers <= 208 and stages * step * staged + resident + 8192 <= device.shared_bytes:
            sizes = (step, tile_rows) if kernel == "keys" else (tile_rows, step)
            yield AttentionTiles(*sizes, warps, stages)
            if registers == 64 and stages == 3 and device.arch.startswith("sm_"):
                yield AttentionTiles(*sizes, warps, stages, registers=128)


def has_few_queries(operands: Operands, options: AttentionOptions) -> bool:
    """Returns whether to use Flash-Decoding, since tiles of one head's queries would be mostly padding or too few."""
    batch, heads, seqlen_q, _ = operands.q.shape
    if operands.block_table is not None or options.splits > 1 or seqlen_q <= 16:
        return True
    underfilled = batch * heads * ceil_div(seqlen_q, 128) < device_info(operands.q).sm_count // 2
    short = seqlen_q <= 64 and heads > operands.k.shape[1]
    return (underfilled or short) and _max_visible_keys(operands, options) >= max(8 * seqlen_q, 4 * _MIN_SPLIT_KEYS)


def split_tiles(operands: Operands, options: AttentionOptions) -> tuple[AttentionTiles, int]:
    """Returns Flash-Decoding's tiles and its number of KV splits."""
    q, k = operands[:2]
    device, head_dim, pairs = device_info(q), _max_tile_dim(operands), q.shape[2] * q.shape[1] // k.shape[1]
    is_wide = head_dim * q.itemsize > 512 or (q.itemsize == 4 and device.tensor_columns)
    rows = 16 if pairs <= 32 or is_wide else 64
    kind = "masked" if operands.bias is not None or operands.is_masked else "plain"
    kind = "paged" if operands.block_table is not None and kind == "plain" else kind
    programs, keys = q.shape[0] * k.shape[1] * ceil_div(pairs, rows), _max_visible_keys(operands, options)
    if kind == "paged" and programs >= 4 * device.sm_count and keys < _LONG_LOOP_KEYS:
        kind = "paged, short"  # whose loops hide their latency only by sharing an SM
    key = f"attention/split/{head_dim}/{rows} rows, {8 * q.itemsize} bits, {kind}"
    config = tuned(device, key, _split_candidates(device, head_dim * q.itemsize, rows, kind))
    useful = min(config.sharers * device.sm_count // programs, keys // _MIN_SPLIT_KEYS)
    return config, clamp(options.splits or useful, 1, _MAX_SPLITS)


@functools.cache
def _split_candidates(device: DeviceInfo, row_bytes: int, rows: int, kind: str) -> tuple[AttentionTiles, ...]:
    default = AttentionTiles(
        rows, clamp(8192 // row_bytes, 16, 64), 4, 3 if row_bytes <= 256 else 2 if row_bytes <= 512 else 1, sharers=4
    )
    stage_counts = (2, 3) if kind == "paged, short" else (3, 5)
    others = [
        AttentionTiles(rows, block_n, 4, stages, sharers=sharers)
        for block_n, stages, sharers in itertools.product((32, 64, 128), stage_counts, (1, 2, 3, 4, 8))
        if (block_n <= 64 or kind != "masked")
        and (stages - 1) * block_n * 2 * row_bytes <= device.shared_bytes * 2 // 3
    ]
    return tuple(dict.fromkeys((default, *others)))


def hopper_forward(operands: Operands, options: AttentionOptions) -> HopperForward:
    head_dim, kind = _max_tile_dim(operands), _loop_kind(operands, options)
    if operands.block_bits is not None:  # a tile may not span two blocks of keys, and gains nothing from more queries
        if head_dim == 64 and not (options.softcap or options.dropout):
            return _TWO_PROGRAMS
        keys = 64 * operands.block_bits.shape[2]
        return next(config for config in _HOPPER_FORWARD[head_dim] if config.warpgroups == 2 and config.keys <= keys)
    # Three warpgroups have neither the registers for a softcap or dropout, nor a use where tiles are few.
    if options.softcap or options.dropout or operands.q.shape[:3].numel() < 2 * 192 * device_info(operands.q).sm_count:
        return _HOPPER_FORWARD[head_dim][0]
    if head_dim == 128 and kind == "long" and options.right == UNBOUNDED:
        # Equal tiles run in waves, and three warpgroups gain only 3% on full ones (H200, 32,760 tokens).
        (batch, heads, seqlen_q, _), sm_count = operands.q.shape, device_info(operands.q).sm_count
        two, three = (rows * ceil_div(batch * heads * ceil_div(seqlen_q, rows), sm_count) for rows in (128, 192))
        if 1.03 * two < three:
            return _HOPPER_FORWARD[head_dim][0]
    return tuned(device_info(operands.q), f"attention/sm90 forward/{head_dim}/{kind}", _HOPPER_FORWARD[head_dim])


def hopper_backward(operands: Operands, options: AttentionOptions) -> HopperBackward:
    if (head_dim := _max_tile_dim(operands)) == 256:  # dq does not fit on chip
        return HopperBackward(False)
    key = f"attention/sm90 backward/{head_dim}/{_loop_kind(operands, options)}"
    return tuned(device_info(operands.q), key, (HopperBackward(True), HopperBackward(False)))


def _loop_kind(operands: Operands, options: AttentionOptions) -> str:
    visible, seqlen_q = _max_visible_keys(operands, options), operands.q.shape[2]
    if visible < operands.seqlen_k // 2:
        return "window"
    if operands.spans is not None:
        return "spans"
    return (
        "long" if visible - (min(seqlen_q, visible) // 2 if options.right == 0 else 0) >= _LONG_LOOP_KEYS else "short"
    )


def _max_visible_keys(operands: Operands, options: AttentionOptions) -> int:
    return min(operands.seqlen_k, options.left + options.right + 1)


def heads_per_tile(operands: Operands, key_blocks: int) -> int:
    """Returns how many heads of a GQA group one dk and dv program loops over: all, unless too few programs remain."""
    batch, heads = operands.q.shape[:2]
    if operands.block_slots is not None and operands.block_slots.shape[1] > 1:  # each head has its own blocks
        return 1
    group_size, enough = heads // operands.k.shape[1], 3 * device_info(operands.q).sm_count // 2
    fitting = (
        size
        for size in range(group_size, 1, -1)
        if group_size % size == 0 and batch * heads // size * key_blocks >= enough
    )
    return next(fitting, 1)


def query_splits(operands: Operands, options: AttentionOptions, tiles: int, tile_heads: int) -> int:
    """Returns how many Hopper programs share the queries of each block of keys, as cross-attention has few blocks."""
    sm_count = device_info(operands.q).sm_count
    if tiles >= 2 * sm_count or operands.spans is not None or min(options.left, options.right) < UNBOUNDED:
        return 1
    steps = tile_heads * ceil_div(operands.q.shape[2], 64)

    def cost(splits: int) -> int:
        waves, sums = ceil_div(tiles * splits, sm_count), _TILE_STEPS * (splits > 1)
        return waves * (ceil_div(steps, splits) + _TILE_STEPS) + sums

    return min(range(1, _MAX_QUERY_SPLITS + 1), key=cost)


def heads_in_l2(operands: Operands, scheduled_heads: int) -> int:
    """Returns how many heads to schedule together, such that the operands that they stream stay in L2."""
    q, k = operands[:2]
    streamed = 2 * k.shape[2] * k.shape[3] * k.itemsize * k.shape[1] * q.shape[1] // max(scheduled_heads, 1) ** 2
    # Tiles with different blocks do not stream in step, so all of a head must stay in L2, and its dq too.
    return (_L2_SHARE_BYTES if operands.block_slots is None else _L2_SHARE_BYTES // 2) // max(streamed, 1 << 16) + 1
