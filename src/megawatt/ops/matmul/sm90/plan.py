"""Chooses a launch's tiles, and the split-K of its last wave, by a cost model fitted on H100s and H200s."""

import functools
from typing import NamedTuple

from megawatt.ops.matmul.sm90.build import GemmVariant, HopperGemmTiles
from megawatt.runtime.arithmetic import ceil_div, clamp

# Microseconds for one K step with the whole GPU busy: for operands that fit L2, and for those of _STREAMED_BYTES.
STEP_TIMES = {
    HopperGemmTiles(64, 256, False, 2): (0.655, 0.655),
    HopperGemmTiles(128, 192, True, 2): (0.495, 0.495),
    HopperGemmTiles(128, 160, True, 2): (0.42, 0.445),
    HopperGemmTiles(128, 128, True, 2): (0.345, 0.405),
    HopperGemmTiles(64, 128, True, 1): (0.235, 0.4),
    HopperGemmTiles(64, 64, False, 1): (0.245, 0.41),
}
_STREAMED_BYTES = 56 << 20
_EDGE_TIME = 0.24  # TMA zero-fills rows past M slowly, which only the largest tile hides
# The cost of each output element, relative to a plain store's 53 picoseconds.
_EPILOGUE_WEIGHTS = {"plain": 1, "gate": 3, "exp": 3, "activate": 5, "activate_grad": 8, "gate_grad": 10}
_GROUP_BYTES = 8 << 20
_MAX_SPLITS = 16


class GemmShape(NamedTuple):
    """The shape of one output, with K counted in main-loop steps."""

    batch: int
    rows: int
    cols: int
    steps: int


class GemmPlan(NamedTuple):
    tiles: HopperGemmTiles
    counts: tuple[int, ...]  # tiles of each output; those of a cluster count as one
    whole_tiles: int  # those that are not split along K
    splits: int  # of each of the other tiles
    units: int  # whole tiles plus splits
    group_m: int  # rows of tiles that run together, to share operands in L2
    blocks: int


@functools.lru_cache(4096)
def plan_for(variant: GemmVariant, shapes: tuple[GemmShape, ...], sm_count: int) -> GemmPlan:
    plans = []
    for tiles in filter(functools.partial(_supports, variant), STEP_TIMES):
        plans.append(whole := plan_with(tiles, 1, variant, shapes, sm_count))
        clusters = sm_count // tiles.cluster
        if tail := whole.units % clusters:
            # Try the split counts that fill one, two or three waves.
            max_splits = min(min(shape.steps for shape in shapes) // 4, _MAX_SPLITS)
            counts = {
                min(splits, max_splits) for splits in (2, clusters // tail, 2 * clusters // tail, 3 * clusters // tail)
            }
            plans += [plan_with(tiles, splits, variant, shapes, sm_count) for splits in sorted(counts) if splits > 1]
    return min(plans, key=lambda plan: _microseconds(plan, variant, shapes, sm_count))


def plan_with(
    tiles: HopperGemmTiles, splits: int, variant: GemmVariant, shapes: tuple[GemmShape, ...], sm_count: int
) -> GemmPlan:
    height, width = tiles.cluster * tiles.tile_rows, tiles.cols // (2 if variant.epilogue == "gate" else 1)
    counts = tuple(shape.batch * ceil_div(shape.rows, height) * ceil_div(shape.cols, width) for shape in shapes)
    clusters = sm_count // tiles.cluster
    tail = sum(counts) % clusters if splits > 1 else 0
    units = sum(counts) + tail * (splits - 1)
    # A launch that accumulates is bound by DRAM, which is faster on whole rows.
    group_m = 2 if variant.accumulate else clamp(_GROUP_BYTES // (height * 128 * shapes[0].steps), 2048 // height, 1024)
    return GemmPlan(tiles, counts, sum(counts) - tail, splits, units, group_m, min(units, clusters) * tiles.cluster)


def _step_time(tiles: HopperGemmTiles, shapes: tuple[GemmShape, ...]) -> float:
    (in_l2, streamed), height, rows = STEP_TIMES[tiles], tiles.cluster * tiles.tile_rows, shapes[0].rows
    operand_bytes = max(shape.batch * (shape.rows + shape.cols) * shape.steps * 128 for shape in shapes)
    at_edge = (tiles.pingpong and -rows % height > 32) / ceil_div(rows, height)
    return in_l2 + (streamed - in_l2) * min(operand_bytes / _STREAMED_BYTES, 1) + at_edge * _EDGE_TIME


def _microseconds(plan: GemmPlan, variant: GemmVariant, shapes: tuple[GemmShape, ...], sm_count: int) -> float:
    """Returns the cost model's estimate of a plan's time."""
    tiles, clusters = plan.tiles, sm_count // plan.tiles.cluster
    elements, waves = tiles.tile_rows * tiles.cols, ceil_div(plan.whole_tiles, clusters)
    weight = (
        2
        if variant.epilogue == "activate" and variant.activation == "identity"
        else _EPILOGUE_WEIGHTS[variant.epilogue]
    )
    # A partly idle GPU has more power and more L2 for its busy SMs.
    busy = min(plan.units / (ceil_div(plan.units, clusters) * clusters), 1)
    main_loop = max(shape.steps for shape in shapes) * (
        busy * _step_time(tiles, shapes) + (1 - busy) * elements * 17.5e-6
    )
    epilogue = elements * 53e-6 * (weight + 2 * (variant.fp32_output or variant.unaligned_output))
    total = (
        waves * max(main_loop, (main_loop + epilogue) / 2) + epilogue
        if tiles.pingpong
        else waves * (main_loop + 0.7 * epilogue) + epilogue / 2
    )
    if plan.splits > 1:
        split_waves = ceil_div(plan.units - plan.whole_tiles, clusters)
        total += split_waves * (main_loop / plan.splits + elements * 270e-6) + plan.splits * (0.4 + elements * 35e-6)
    return total


def _supports(variant: GemmVariant, tiles: HopperGemmTiles) -> bool:
    if variant.operands.itemsize == 1:
        return tiles.cols == 256
    if variant.accumulate:  # measured: ping-pong is 5 to 8% slower there
        return not tiles.pingpong
    return variant.epilogue != "gate" or tiles.cols % 64 == 0
