"""Launch plans as CUDA graphs that all the layers of a model share, for batches whose addresses never repeat.

A replay copies its inputs, weights included, into a staging buffer, and its results out of it. That takes the GPU less
time than the launches would take the host, for a layer that is small enough.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.graph_pool import GraphPool, pool_for, put_bounded, stream_key
from megawatt.runtime.replay.plan import LaunchPlan
from megawatt.runtime.replay.static_plan import StaticPlan, scratch_bytes, staged_bytes
from megawatt.runtime.threads import why_thread_unsafe

_MAX_PLANS = 96
_MAX_STAGED_BYTES, _MAX_SCRATCH_BYTES = 192 << 20, 512 << 20


@dataclass
class _Staged:
    plan: StaticPlan
    pool: GraphPool
    scratch_bytes: int
    graph: torch.cuda.CUDAGraph | None = None


class StagedGraphs:
    """Holds one graph for each plan. Their memory is freed with it."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Staged | None] = {}
        self.why_not: str | None = None

    def replay(self, plan: LaunchPlan, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does what `plan.replay` does, for a plan that writes none of its inputs and draws no random numbers."""
        if (stream := stream_key(tensors[0])) is None:
            return plan.replay(tensors)
        if (key := (plan, stream)) not in self._plans:
            self.why_not = why_thread_unsafe()
            if self.why_not is None:
                put_bounded(self._plans, key, _staged(plan, tensors, stream), _MAX_PLANS)
        if (staged := self._plans.get(key)) is None:
            return plan.replay(tensors)
        with private.below_autograd(), staged.pool.lock:
            return staged.plan.replay(tensors, functools.partial(self._run, key, staged))

    def _run(self, key: Hashable, staged: _Staged, tensors: Sequence[Tensor]) -> None:
        if staged.graph is not None:
            staged.graph.replay()
            return
        # It also does whatever cuDNN and cuBLAS do only once, which a capture might not allow.
        run = functools.partial(staged.plan.body.replay, tensors)
        run()
        try:
            staged.graph = staged.pool.capture(run, staged.scratch_bytes)
        except torch.OutOfMemoryError:
            self._plans[key], self.why_not = None, "its capture ran out of memory"


def _staged(plan: LaunchPlan, tensors: Sequence[Tensor], stream: Hashable) -> _Staged | None:
    size, scratch = staged_bytes(plan.program), scratch_bytes(plan.program)
    if size is None or scratch is None or size > _MAX_STAGED_BYTES or scratch > _MAX_SCRATCH_BYTES:
        return None
    pool = pool_for(stream, tensors[0].device)
    return _Staged(StaticPlan(plan.program, tensors, pool.staging(size), stages_all=True), pool, scratch)
