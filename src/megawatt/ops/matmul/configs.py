"""Tile sizes of the portable GEMM: a conservative default, and the candidates that a tuning table may choose."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue, GemmTerm
from megawatt.runtime.arithmetic import ceil_div, clamp
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.targets import DeviceInfo
from megawatt.runtime.tuning import tuned

FEW_ROWS = 16
FEW_GROUP_ROWS = 8  # on average, so that few groups have more than FEW_ROWS
_MIN_SPLIT_K = 256
_MAX_STREAMING_ROWS, _MIN_STREAMED_ELEMENTS = 256, 1 << 20
# Estimates for Hopper, in bytes per microsecond: what one SM and all SMs read from L2, and what DRAM delivers.
_SM_RATE, _L2_RATE, _DRAM_RATE = 70e3, 5.5e6, 4.2e6
_REDUCTION_MICROSECONDS = 3
_PIPELINE_BYTES = 192 << 10  # over half of an SM's shared memory, so that PDL cannot put two programs on one


class GemmTiles(NamedTuple):
    rows: int
    cols: int
    depth: int  # BLOCK_K; tuning tables store these field names
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.rows, "BLOCK_N": self.cols, "BLOCK_K": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


# A small M only streams the weights, and narrow tiles fill the GPU without split-K.
_STREAMING = GemmTiles(16, 16, 256, 2, 5), GemmTiles(16, 32, 256, 4, 4)


def portable_tiles(term: GemmTerm, epilogue: str) -> GemmTiles:
    device, (m, k), n = device_info(term.a), term.a.shape[-2:], term.b.shape[-1]
    if device == INTERPRETER:
        return _interpreter_tiles(m, n, k, term.b.itemsize)
    itemsize = term.b.itemsize
    if n <= 32:
        return GemmTiles(
            64, 16 if n <= 16 else 32, FP8_BLOCK if itemsize == 1 else 64, 4, 3 if device.capability else 2
        )
    if m <= FEW_ROWS and _can_stream(device, term.b):
        return _STREAMING[0] if n < 4096 or epilogue == "gate" else _STREAMING[1]
    if m <= 32 or m * n < 1 << 19:
        tiles = GemmTiles(16 if m <= 32 else 64, 64, 128 // itemsize, 4, 3 if device.capability else 2)
        return _within_tensor_memory(tiles, device, itemsize, epilogue)
    return _large_tiles(device, itemsize, epilogue)


class StreamingPlan(NamedTuple):
    """The launch of a GEMM that is bound by reading its weights, though it has more than FEW_ROWS."""

    tiles: GemmTiles
    splits: int
    prefetched_bytes: int = 64 << 10  # of each program's weights, into L2 while the previous kernel runs


def is_streaming(device: DeviceInfo, m: int, n: int, k: int) -> bool:
    """Returns whether a 16-bit GEMM with K-major operands has a `StreamingPlan`."""
    return device.capability == 90 and FEW_ROWS < m <= _MAX_STREAMING_ROWS and n * k >= _MIN_STREAMED_ELEMENTS


def streaming_plan(terms: Sequence[GemmTerm], epilogue: Epilogue) -> StreamingPlan | None:
    first, device = terms[0], device_info(terms[0].a)
    (m, k), is_gated = first.a.shape[-2:], epilogue.kind == "gate"
    is_forward = epilogue.kind in ("plain", "activate", "gate") and first.a.ndim == 2
    has_layout = all(term.a.stride(-1) == 1 and term.a.itemsize == 2 and _can_stream(device, term.b) for term in terms)
    if not (is_forward and has_layout and is_streaming(device, m, first.b.shape[-1], k)):
        return None
    widths = tuple(term.b.shape[-1] for term in (terms if epilogue.is_separate else terms[:1]))
    return _fastest_streaming_plan(device.sm_count, m, widths, k, is_gated)


@functools.lru_cache(4096)
def _fastest_streaming_plan(sm_count: int, m: int, widths: tuple[int, ...], k: int, is_gated: bool) -> StreamingPlan:
    """Each program reads its rows of x from L2, so narrow tiles fill the GPU but multiply that traffic.

    Split-K lets wide tiles fill it, at the cost of a second kernel. A gate and separate outputs are never split.
    """

    def microseconds(plan: StreamingPlan) -> tuple[float, float]:
        tiles, splits = plan.tiles, plan.splits
        programs = splits * ceil_div(m, tiles.rows) * sum(ceil_div(n, tiles.cols) for n in widths)
        loads = ceil_div(programs, sm_count) * (tiles.rows + tiles.cols * (1 + is_gated)) * 2 * k / splits / _SM_RATE
        reduction = _REDUCTION_MICROSECONDS + 8 * splits * m * widths[0] / _L2_RATE if splits > 1 else 0
        return max(loads, 2 * sum(widths) * (1 + is_gated) * k / _DRAM_RATE) + reduction, loads

    heights = (128, 64) if m > 32 else (32,)  # under 64 rows there is no WGMMA, and a tile is slower for its bytes
    all_tiles = (streaming_tiles(rows, cols, is_gated) for rows in heights for cols in (16, 32, 64, 128))
    plans = (
        StreamingPlan(tiles, splits)
        for tiles in all_tiles
        for splits in ((1,) if is_gated or len(widths) > 1 else (1, 2, 4, 8))
        if splits == 1 or k >= 2 * splits * tiles.depth
    )
    return min(plans, key=microseconds)


def streaming_tiles(rows: int, cols: int, is_gated: bool) -> GemmTiles:
    """Returns tiles with the longest K step that leaves the pipeline four stages."""
    row_count = rows + cols * (1 + is_gated)
    depth = next(depth for depth in (256, 128, 64) if 4 * 2 * depth * row_count <= _PIPELINE_BYTES)
    return GemmTiles(rows, cols, depth, 8 if rows == 128 else 4, _PIPELINE_BYTES // (2 * depth * row_count))


def grouped_tiles(b: Tensor, m: int, n: int, k: int, epilogue: str) -> GemmTiles:
    """Returns the tiles of a grouped GEMM whose groups have these sizes on average."""
    device, itemsize = device_info(b), b.itemsize
    if device == INTERPRETER:
        return _interpreter_tiles(m, n, k, itemsize)
    if m <= FEW_GROUP_ROWS and _can_stream(device, b):
        return GemmTiles(16, 32, 128, 4, 5) if epilogue == "gate" else GemmTiles(16, 64, 128, 4, 4)  # on an H100
    if m <= 32 or n <= 32:
        rows, cols = (16 if size <= 16 else 32 if size <= 32 else 64 for size in (m, n))
        return GemmTiles(rows, cols, 128 // itemsize, 4, 3 if device.capability else 2)
    tiles = _large_tiles(device, itemsize, epilogue)
    return tiles._replace(warps=8) if epilogue == "scored_gate_grad" else tiles  # with fewer it spills


def _large_tiles(device: DeviceInfo, itemsize: int, epilogue: str) -> GemmTiles:
    # A compute-heavy epilogue needs a second program on the SM, to keep the tensor cores busy meanwhile.
    kind = "plain" if epilogue == "plain" or itemsize != 2 else "fused"
    tiles = tuned(device, f"matmul/{8 * itemsize} bits/{kind}", _candidates(device, itemsize, kind))
    tiles = tiles._replace(cols=tiles.cols // 2) if epilogue == "gate" or epilogue.endswith("_grad") else tiles
    return _within_tensor_memory(tiles, device, itemsize, epilogue)


def _within_tensor_memory(tiles: GemmTiles, device: DeviceInfo, itemsize: int, epilogue: str) -> GemmTiles:
    if not device.tensor_columns or itemsize < 4:
        return tiles
    return tiles._replace(cols=min(tiles.cols, 32 if epilogue == "gate" else 64))


def _can_stream(device: DeviceInfo, b: Tensor) -> bool:
    return b.itemsize == 2 and b.stride(-2) == 1 and bool(device.capability)


def _interpreter_tiles(m: int, n: int, k: int, itemsize: int) -> GemmTiles:
    cols, depth = (FP8_BLOCK if itemsize == 1 else _interpreter_block(size) for size in (n, k))
    return GemmTiles(_interpreter_block(m), cols, depth, 4, 1)


def _interpreter_block(size: int) -> int:
    """Returns a large block, since the interpreter pays per step. Mid sizes take several, so tests reach the edges."""
    return 32 if size <= 32 else 128 if size <= 512 else 256 if size <= 1024 else 512


@functools.cache
def _candidates(device: DeviceInfo, itemsize: int, kind: str) -> tuple[GemmTiles, ...]:
    """Returns the tiles that fit the device, with the default first."""
    block_k = 128 // itemsize
    default = GemmTiles(128 if itemsize == 2 else 64, 128, block_k, 8, 3 if device.shared_bytes > 110_000 else 2)
    shapes = [(64, 128, 4), (128, 128, 8)]
    if itemsize == 2:
        shapes += [(128, 128, 4), (128, 256, 8)] if kind == "plain" else [(128, 128, 4)]
    others = (
        GemmTiles(rows, cols, block_k, warps, stages)
        for (rows, cols, warps), stages in itertools.product(shapes, (2, 3, 4))
        if stages * (rows + cols) * 128 <= device.shared_bytes * (1 if itemsize == 2 else 0.6)
    )
    return tuple(dict.fromkeys((default, *others)))


def portable_splits(term: GemmTerm, programs: int) -> int:
    """Returns the split-K factor, which exceeds 1 only if the tiles alone would leave half of the SMs idle."""
    sm_count = device_info(term.a).sm_count
    return 1 if 2 * programs > sm_count else clamp(term.a.shape[-1] // _MIN_SPLIT_K, 1, 2 * sm_count // programs)
