"""Launch plans as CUDA graphs, for training a model whose kernels are shorter than their launches.

A graph holds addresses. On a fixed shape PyTorch's allocator hands out the same ones step after step, so a replay
allocates its results as a plain one does, and looks for the graph that was captured with its tensors where they are
now. With varying shapes it copies all of them, weights included, through a staging buffer, and layers share one graph.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.graph_pool import GraphPool, pool_for, stream_key
from megawatt.runtime.replay.plan import LaunchPlan
from megawatt.runtime.replay.static_plan import STAGING_BYTES, StaticPlan, scratch_bytes, staged_bytes
from megawatt.runtime.threads import why_thread_unsafe

_MAX_PLANS, _MAX_STAGED_PLANS, _MAX_GRAPHS = 16, 96, 16  # plans per owner, graphs per plan
# A replay that finds no graph is slower than a plain one, so addresses that keep moving must end the attempt.
_MAX_MISSES, _HITS_PER_MISS = 64, 8
# A graph holds its scratch for as long as it lives. A plan that needs more keeps the GPU busy without one.
_MAX_BYTES = 256 << 20
_MAX_STAGED_SCRATCH = 512 << 20  # a checkpoint's backward has its forward's activations among its scratch


class _GraphedPlan(NamedTuple):
    plan: StaticPlan
    pool: GraphPool
    reserved_bytes: int
    graphs: dict[Hashable, torch.cuda.CUDAGraph | None]  # by addresses; None for those seen only once


class PlanGraphs:
    """Holds the graphs of one owner's plans. Their memory is freed with it."""

    def __init__(self, stages_all: bool = False) -> None:
        self._stages_all, self._misses_left = stages_all, float(_MAX_MISSES)
        self._plans: dict[Hashable, _GraphedPlan | None] = {}
        self.why_not: str | None = None

    def replay(self, plan: LaunchPlan, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does what `plan.replay` does, for a plan that writes none of its inputs."""
        if self._misses_left < 0 or (stream := stream_key(tensors[0])) is None:
            return plan.replay(tensors)
        if (key := (plan, stream)) not in self._plans:
            # A thread that is busy for a step must not use up the misses of graphs that need only one safe moment.
            self.why_not = why_thread_unsafe() if self._stages_all else None
            if self.why_not is not None:
                return plan.replay(tensors)
            limit = _MAX_STAGED_PLANS if self._stages_all else _MAX_PLANS
            _put_bounded(self._plans, key, self._graphed(plan, tensors, stream), limit)
        if (graphed := self._plans.get(key)) is None:
            return plan.replay(tensors)
        with private.below_autograd(), graphed.pool.lock:
            return graphed.plan.replay(tensors, functools.partial(self._run, graphed))

    def _run(self, graphed: _GraphedPlan, tensors: Sequence[Tensor]) -> None:
        key = None if self._stages_all else (_device_free_count(tensors[0]), *map(Tensor.data_ptr, tensors))
        if (graph := graphed.graphs.get(key)) is not None:
            self._misses_left = min(self._misses_left + 1 / _HITS_PER_MISS, _MAX_MISSES)
            graph.replay()
            return
        # It also does whatever cuDNN and cuBLAS do only once, which a capture might not allow.
        run = functools.partial(graphed.plan.body.replay, tensors)
        run()
        self._misses_left -= 1
        self.why_not = why_thread_unsafe()
        should_capture = (self._stages_all or key in graphed.graphs) and self.why_not is None
        try:
            graph = graphed.pool.capture(run, graphed.reserved_bytes) if should_capture else None
            _put_bounded(graphed.graphs, key, graph, _MAX_GRAPHS)
        except torch.OutOfMemoryError:
            self._misses_left, self.why_not = -1, "its capture ran out of memory"
        if self._misses_left < 0:
            self._plans.clear()

    def _graphed(self, plan: LaunchPlan, tensors: Sequence[Tensor], stream: Hashable) -> _GraphedPlan | None:
        size, scratch = staged_bytes(plan.program) if self._stages_all else STAGING_BYTES, scratch_bytes(plan.program)
        max_scratch = _MAX_STAGED_SCRATCH if self._stages_all else _MAX_BYTES
        if size is None or scratch is None or size > _MAX_BYTES or scratch > max_scratch:
            return None
        pool = pool_for(stream, tensors[0].device)
        staging, reserved = (pool.staging(size), scratch) if self._stages_all else (pool.staging(size, 1), 0)
        return _GraphedPlan(StaticPlan(plan.program, tensors, staging, self._stages_all), pool, reserved, {})


def _put_bounded(entries: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]


def _device_free_count(tensor: Tensor) -> int:
    """Returns how often memory went back to the driver. That invalidates a graph, even if the address returns."""
    return int(private.memory_stats(tensor.get_device())["num_device_free"])
