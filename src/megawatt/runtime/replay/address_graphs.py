"""Launch plans as CUDA graphs, for training a model whose kernels are shorter than their launches.

A graph holds addresses, and PyTorch's allocator hands out the same ones step after step. So a replay allocates its
results as a plain one does, and then looks for the graph that was captured with its tensors where they are now.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.plan import LaunchPlan
from megawatt.runtime.replay.static_graph import captured, on_side_stream, stream_for
from megawatt.runtime.replay.static_plan import STAGING_BYTES, StaticPlan, is_capturable
from megawatt.runtime.threads import why_thread_unsafe

_MAX_PLANS, _MAX_GRAPHS = 16, 16  # plans per owner, graphs per plan
# A replay that finds no graph is slower than a plain one, so addresses that keep moving must end the attempt.
_MAX_MISSES, _HITS_PER_MISS = 64, 8


class _StreamResources:
    """The memory pool and the staging buffer that the graphs of one stream share, since they never overlap."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.lock = threading.Lock()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return stream_for(self, self.staging.device)

    def capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        sibling = next(iter(self._graphs), None)  # a pool lives only as long as one of its graphs
        # To begin a capture, PyTorch resets the random state on the GPU, which earlier and later graphs read.
        with on_side_stream(self._capture_stream):
            graph, _ = captured(function, sibling and sibling.pool())
        self._graphs.add(graph)
        return graph


_stream_resources = weakref.WeakValueDictionary[Hashable, _StreamResources]()

_Graphs = dict[Hashable, torch.cuda.CUDAGraph | None]  # by addresses; None for those seen only once
_PlanEntry = tuple[StaticPlan, _StreamResources, _Graphs]


class AddressGraphs:
    """Holds the graphs of one owner's plans. Their memory is freed with it."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _PlanEntry | None] = {}
        self._misses_left = float(_MAX_MISSES)
        self.why_not: str | None = None

    def replay(self, plan: LaunchPlan, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does what `plan.replay` does, for a plan that writes none of its inputs."""
        if self._misses_left < 0 or (stream_key := _stream_key(tensors[0])) is None:
            return plan.replay(tensors)
        if (key := (plan, stream_key)) not in self._plans:
            _put_bounded(self._plans, key, _entry_for(plan, tensors, stream_key), _MAX_PLANS)
        if (entry := self._plans.get(key)) is None:
            return plan.replay(tensors)
        static_plan, resources, graphs = entry
        with private.below_autograd(), resources.lock:
            return static_plan.replay(tensors, functools.partial(self._run, static_plan.body, resources, graphs))

    def _run(self, body: LaunchPlan, resources: _StreamResources, graphs: _Graphs, tensors: Sequence[Tensor]) -> None:
        key = _device_free_count(resources.staging), *map(Tensor.data_ptr, tensors)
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
            graph = resources.capture(lambda: body.replay(tensors)) if should_capture else None
            _put_bounded(graphs, key, graph, _MAX_GRAPHS)
        except torch.OutOfMemoryError:
            self._misses_left = -1
        if self._misses_left < 0:
            self._plans.clear()


def _entry_for(plan: LaunchPlan, tensors: Sequence[Tensor], stream_key: Hashable) -> _PlanEntry | None:
    if not is_capturable(plan.program):
        return None
    if (resources := _stream_resources.get(stream_key)) is None:
        resources = _stream_resources.setdefault(stream_key, _StreamResources(tensors[0].device))
    return StaticPlan(plan.program, tensors, resources.staging), resources, {}


def _stream_key(x: Tensor) -> Hashable | None:
    """Returns the device and the stream, unless no graph can run there now."""
    if not x.is_cuda or not _has_caching_allocator() or torch.cuda.is_current_stream_capturing():
        return None
    return x.get_device(), private.raw_stream(x.get_device())


@functools.cache
def _has_caching_allocator() -> bool:
    """Returns whether the native caching allocator is in use. With its cache turned off, it reserves nothing."""
    return not torch.version.hip and torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved() > 0


def _device_free_count(tensor: Tensor) -> int:
    """Returns how often memory went back to the driver. That invalidates a graph, even if the address returns."""
    return int(private.memory_stats(tensor.get_device())["num_device_free"])


def _put_bounded(entries: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
