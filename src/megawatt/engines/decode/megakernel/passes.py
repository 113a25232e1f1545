"""Rewrites of a network's stages before they are lowered."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.megakernel.stages import Buffer, ExpertsStage, GemvStage, Matrix, Stage
from megawatt.engines.decode.megakernel.stages.low_rank import LowRankStage


def in_int8(stages: Sequence[Stage], weights: Int8Weights) -> list[Stage]:
    """Gives each dense linear layer its int8 weight. A router keeps its own, since rounding would change its choice."""
    routers = {stage.router.logits for stage in stages if isinstance(stage, ExpertsStage)}

    def rounded(matrix: Matrix) -> Matrix:
        return matrix._replace(weight=weights.get(matrix.weight)) if isinstance(matrix.weight, Tensor) else matrix

    return [stage if stage.out in routers else _with_matrices(stage, rounded) for stage in stages]


def with_low_rank_stages(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Puts the adapters' first factors before each run of GEMVs of one input, whose weights load meanwhile."""
    for _, group in itertools.groupby(stages, lambda stage: id(stage.input if isinstance(stage, GemvStage) else stage)):
        run = [_with_both_adapters(stage) for stage in group]
        low_ranks: dict[tuple[int, float], LowRankStage] = {}  # the parts of a fused layer share one
        for index, stage in enumerate(run):
            if isinstance(stage, GemvStage):
                run[index] = _with_matrices(stage, _projector(stage, low_ranks))
        yield from (*low_ranks.values(), *run)


def _projector(stage: GemvStage, low_ranks: dict[tuple[int, float], LowRankStage]) -> Callable[[Matrix], Matrix]:
    def projected(matrix: Matrix) -> Matrix:
        if (adapter := matrix.adapter) is None:
            return matrix
        new = LowRankStage(out=Buffer(2 * len(adapter.a)), input=stage.input, adapter=adapter)
        low_rank = low_ranks.setdefault((id(adapter.a), adapter.scale), new)
        return matrix._replace(adapter=adapter._replace(projected=low_rank.out))

    return projected


def _with_both_adapters(stage: Stage) -> Stage:
    """If only one of a gate and an up projection has an adapter, gives the other the same one with a scale of 0."""
    if (
        not isinstance(stage, GemvStage)
        or stage.up is None
        or (given := stage.matrix.adapter or stage.up.adapter) is None
    ):
        return stage
    return _with_matrices(stage, lambda matrix: matrix._replace(adapter=matrix.adapter or given._replace(scale=0.0)))


def _with_matrices(stage: Stage, change: Callable[[Matrix], Matrix]) -> Stage:
    if not isinstance(stage, GemvStage):
        return stage
    return replace(stage, matrix=change(stage.matrix), up=stage.up and change(stage.up))
