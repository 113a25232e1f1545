"""Launch plans as CUDA graphs, for training a model whose kernels are shorter than their launches.

A graph holds addresses, and PyTorch's allocator hands out the same ones step after step. So a replay allocates its
results as a plain one does, and then looks for the graph that was captured with its tensors where they are now.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.graph_pool import GraphPool, pool_for, put_bounded, stream_key
from megawatt.runtime.replay.plan import LaunchPlan
from megawatt.runtime.replay.static_plan import STAGING_BYTES, StaticPlan, scratch_bytes
from megawatt.runtime.threads import why_thread_unsafe

_MAX_PLANS, _MAX_GRAPHS = 16, 16  # plans per owner, graphs per plan
# A replay that finds no graph is slower than a plain one, so addresses that keep moving must end the attempt.
_MAX_MISSES, _HITS_PER_MISS = 64, 8
# A graph holds its scratch for as long as it lives. A plan that needs more keeps the GPU busy without one.
_MAX_SCRATCH_BYTES = 256 << 20


_Graphs = dict[Hashable, torch.cuda.CUDAGraph | None]  # by addresses; None for those seen only once
_PlanEntry = tuple[StaticPlan, GraphPool, _Graphs]


class AddressGraphs:
    """Holds the graphs of one owner's plans. Their memory is freed with it."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _PlanEntry | None] = {}
        self._misses_left = float(_MAX_MISSES)
        self.why_not: str | None = None

    def replay(self, plan: LaunchPlan, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does what `plan.replay` does, for a plan that writes none of its inputs."""
        if self._misses_left < 0 or (stream := stream_key(tensors[0])) is None:
            return plan.replay(tensors)
        if (key := (plan, stream)) not in self._plans:
            put_bounded(self._plans, key, _entry_for(plan, tensors, stream), _MAX_PLANS)
        if (entry := self._plans.get(key)) is None:
            return plan.replay(tensors)
        static_plan, pool, graphs = entry
        with private.below_autograd(), pool.lock:
            return static_plan.replay(tensors, functools.partial(self._run, static_plan.body, pool, graphs))

    def _run(self, body: LaunchPlan, pool: GraphPool, graphs: _Graphs, tensors: Sequence[Tensor]) -> None:
        key = _device_free_count(tensors[0]), *map(Tensor.data_ptr, tensors)
        if (graph := graphs.get(key)) is not None:
            self._misses_left = min(self._misses_left + 1 / _HITS_PER_MISS, _MAX_MISSES)
            graph.replay()
            return
        # It also does whatever cuDNN and cuBLAS do only once, which a capture might not allow.
        body.replay(tensors)
        self._misses_left -= 1
        self.why_not = why_thread_unsafe()
        should_capture = key in graphs and self.why_not is None
        try:
            graph = pool.capture(lambda: body.replay(tensors)) if should_capture else None
            put_bounded(graphs, key, graph, _MAX_GRAPHS)
        except torch.OutOfMemoryError:
            self._misses_left = -1
        if self._misses_left < 0:
            self._plans.clear()


def _entry_for(plan: LaunchPlan, tensors: Sequence[Tensor], stream: Hashable) -> _PlanEntry | None:
    if (scratch := scratch_bytes(plan.program)) is None or scratch > _MAX_SCRATCH_BYTES:
        return None
    pool = pool_for(stream, tensors[0].device)
    return StaticPlan(plan.program, tensors, pool.staging(STAGING_BYTES, 1)), pool, {}


def _device_free_count(tensor: Tensor) -> int:
    """Returns how often memory went back to the driver. That invalidates a graph, even if the address returns."""
    return int(private.memory_stats(tensor.get_device())["num_device_free"])
