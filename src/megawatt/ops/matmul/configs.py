"""The portable product's tiles: a cautious default, and the candidates among which a table may choose."""

import functools
import itertools
from typing import NamedTuple

from megawatt.ops.matmul.gemm import FP8_BLOCK, GemmTerm
from megawatt.runtime.arithmetic import clamp
from megawatt.runtime.device import INTERPRETER, DeviceInfo, device_info
from megawatt.runtime.tuning import tuned

FEW_ROWS = 16
_SHORTEST_SPLIT = 256


class GemmTiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.rows, "BLOCK_N": self.cols, "BLOCK_K": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


# For few rows, which only stream the weights: narrow tiles fill the card without a split.
_STREAMING = GemmTiles(16, 16, 256, 2, 5), GemmTiles(16, 32, 256, 4, 4)


def portable_tiles(term: GemmTerm, epilogue: str) -> GemmTiles:
    card, (rows, depth), cols = device_info(term.a), term.a.shape[-2:], term.b.shape[-1]
    if card == INTERPRETER:
        if term.a_scales is not None:
            return GemmTiles(_interpreted(rows), FP8_BLOCK, FP8_BLOCK, 4, 1)
        return GemmTiles(_interpreted(rows), _interpreted(cols), _interpreted(depth), 4, 1)
    itemsize = term.b.itemsize
    if cols <= 32:
        return GemmTiles(
            64, 16 if cols <= 16 else 32, FP8_BLOCK if itemsize == 1 else 64, 4, 3 if card.capability else 2
        )
    if rows <= FEW_ROWS and itemsize == 2 and term.b.stride(-2) == 1 and card.capability:
        return _STREAMING[0] if cols < 4096 or epilogue == "gate" else _STREAMING[1]
    if rows <= 32 or rows * cols < 1 << 19:
        return GemmTiles(16 if rows <= 32 else 64, 64, 128 // itemsize, 4, 3 if card.capability else 2)
    # An epilogue that computes wants a second program on the multiprocessor, to multiply meanwhile.
    kind = "plain" if epilogue == "plain" or itemsize != 2 else "fused"
    tiles = tuned(card, f"matmul/{8 * itemsize} bits/{kind}", _candidates(card, itemsize, kind))
    return tiles._replace(cols=tiles.cols // 2) if epilogue in ("gate", "slope", "gate_slope") else tiles


def _interpreted(size: int) -> int:
    """The interpreter's cost is mostly by the step. Middling sizes still take several, so that tests meet edges."""
    return 32 if size <= 32 else 128 if size <= 512 else 256 if size <= 1024 else 512


@functools.cache
def _candidates(card: DeviceInfo, itemsize: int, kind: str) -> tuple[GemmTiles, ...]:
    """The default first."""
    depth = 128 // itemsize
    default = GemmTiles(128 if itemsize == 2 else 64, 128, depth, 8, 3 if card.shared_bytes > 110_000 else 2)
    shapes = [(64, 128, 4), (128, 128, 8)]
    if itemsize == 2:
        shapes += [(128, 128, 4), (128, 256, 8)] if kind == "plain" else [(128, 128, 4)]
    others = (
        GemmTiles(rows, cols, depth, warps, stages)
        for (rows, cols, warps), stages in itertools.product(shapes, (2, 3, 4))
        if stages * (rows + cols) * 128 <= card.shared_bytes * (1 if itemsize == 2 else 0.6)
    )
    return tuple(dict.fromkeys((default, *others)))


def portable_splits(term: GemmTerm, programs: int) -> int:
    """Of the depth, where the tiles alone would leave the card half empty."""
    processors = device_info(term.a).sm_count
    return 1 if 2 * programs > processors else clamp(term.a.shape[-1] // _SHORTEST_SPLIT, 1, 2 * processors // programs)
