"""The tiles of a launch, and the splitting of its last wave: the quickest by a model, fitted on H100s and H200s."""

import functools
from typing import NamedTuple

from megawatt.ops.matmul.sm90.build import HopperGemmTiles, Variant
from megawatt.runtime.arithmetic import ceil_div, clamp

# Microseconds for one step with the whole card at work: for operands that fit L2, and for those of _STREAMED_BYTES.
STEP_TIMES = {
    HopperGemmTiles(64, 256, False, 2): (0.655, 0.655),
    HopperGemmTiles(128, 192, True, 2): (0.495, 0.495),
    HopperGemmTiles(128, 160, True, 2): (0.42, 0.445),
    HopperGemmTiles(128, 128, True, 2): (0.345, 0.405),
    HopperGemmTiles(64, 128, True, 1): (0.235, 0.4),
    HopperGemmTiles(64, 64, False, 1): (0.245, 0.41),
}
_STREAMED_BYTES = 56 << 20
_EDGE_TIME = 0.24  # TMA is slow to make the zeros below the last row, which only the largest tile hides
# For each sum, against a plain store's 53 picoseconds.
_EPILOGUE_WEIGHTS = {"plain": 1, "gate": 3, "exponentiate": 3, "activate": 5, "slope": 8, "gate_slope": 10}
_BAND_BYTES = 8 << 20
_MOST_SPLITS = 16


class GemmShape(NamedTuple):
    """Of one output."""

    batch: int
    rows: int
    cols: int
    steps: int


class Plan(NamedTuple):
    tiles: HopperGemmTiles
    counts: tuple[int, ...]  # of each output's tiles; those of a cluster count as one
    whole_tiles: int
    splits: int
    units: int
    band: int
    blocks: int


@functools.lru_cache(4096)
def plan_for(variant: Variant, sizes: tuple[GemmShape, ...], processors: int) -> Plan:
    plans = []
    for tiles in filter(functools.partial(_suits, variant), STEP_TIMES):
        plans.append(whole := plan_with(tiles, 1, variant, sizes, processors))
        workers = processors // tiles.cluster
        if tail := whole.units % workers:
            # As many splits as fill one round, or two, or three.
            most = min(min(size.steps for size in sizes) // 4, _MOST_SPLITS)
            counts = {min(splits, most) for splits in (2, workers // tail, 2 * workers // tail, 3 * workers // tail)}
            plans += [plan_with(tiles, splits, variant, sizes, processors) for splits in sorted(counts) if splits > 1]
    return min(plans, key=lambda plan: _microseconds(plan, variant, sizes, processors))


def plan_with(
    tiles: HopperGemmTiles, splits: int, variant: Variant, sizes: tuple[GemmShape, ...], processors: int
) -> Plan:
    height, width = tiles.cluster * tiles.tile_rows, tiles.cols // (2 if variant.epilogue == "gate" else 1)
    counts = tuple(size.batch * ceil_div(size.rows, height) * ceil_div(size.cols, width) for size in sizes)
    workers = processors // tiles.cluster
    tail = sum(counts) % workers if splits > 1 else 0
    units = sum(counts) + tail * (splits - 1)
    # A launch that accumulates waits for DRAM, which likes whole rows.
    band = 2 if variant.accumulate else clamp(_BAND_BYTES // (height * 128 * sizes[0].steps), 2048 // height, 1024)
    return Plan(tiles, counts, sum(counts) - tail, splits, units, band, min(units, workers) * tiles.cluster)


def _step_time(tiles: HopperGemmTiles, sizes: tuple[GemmShape, ...]) -> float:
    (held, streamed), height, rows = STEP_TIMES[tiles], tiles.cluster * tiles.tile_rows, sizes[0].rows
    operand_bytes = max(size.batch * (size.rows + size.cols) * size.steps * 128 for size in sizes)
    at_edge = (tiles.pingpong and -rows % height > 32) / ceil_div(rows, height)
    return held + (streamed - held) * min(operand_bytes / _STREAMED_BYTES, 1) + at_edge * _EDGE_TIME


def _microseconds(plan: Plan, variant: Variant, sizes: tuple[GemmShape, ...], processors: int) -> float:
    tiles, workers = plan.tiles, processors // plan.tiles.cluster
    sums, rounds = tiles.tile_rows * tiles.cols, ceil_div(plan.whole_tiles, workers)
    weight = (
        2
        if variant.epilogue == "activate" and variant.activation == "identity"
        else _EPILOGUE_WEIGHTS[variant.epilogue]
    )
    # A card that is partly idle has more power and more of L2 for the rest.
    busy = min(plan.units / (ceil_div(plan.units, workers) * workers), 1)
    product = max(size.steps for size in sizes) * (busy * _step_time(tiles, sizes) + (1 - busy) * sums * 17.5e-6)
    epilogue = sums * 53e-6 * (weight + 2 * (variant.wide or variant.loose))
    total = (
        rounds * max(product, (product + epilogue) / 2) + epilogue
        if tiles.pingpong
        else rounds * (product + 0.7 * epilogue) + epilogue / 2
    )
    if plan.splits > 1:
        split_rounds = ceil_div(plan.units - plan.whole_tiles, workers)
        total += split_rounds * (product / plan.splits + sums * 270e-6) + plan.splits * (0.4 + sums * 35e-6)
    return total


def _suits(variant: Variant, tiles: HopperGemmTiles) -> bool:
    if variant.operands.itemsize == 1:
        return tiles.cols == 256
    if variant.accumulate:  # measured: ping-pong is 5 to 8% slower there
        return not tiles.pingpong
    return variant.epilogue != "gate" or tiles.cols % 64 == 0
