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
from megawatt.runtime.replay.static_graph import captured, diverted_to, stream_for
from megawatt.runtime.replay.static_plan import STAGING_BYTES, StaticPlan, suits_a_graph
from megawatt.runtime.threads import why_not_alone

_MAX_PLANS, _MAX_GRAPHS = 16, 16  # of an owner, and of a plan
# A replay that finds no graph is slower than a plain one, so addresses that keep moving must end the attempt.
_MAX_MISSES, _HITS_FOR_A_MISS = 64, 8


class _Shared:
    """What the graphs of one stream share, since they never overlap: their scratch, and the copies of small tensors."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.lock = threading.Lock()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    @functools.cached_property
    def _side(self) -> Any:
        return stream_for(self, self.staging.device)

    def capture(self, function: Callable[[], Any]) -> Any:
        sibling = next(iter(self._graphs), None)  # a pool lives only as long as one of its graphs
        # To begin, PyTorch resets the random state on the GPU, which earlier and later graphs read.
        with diverted_to(self._side):
            graph, _ = captured(function, sibling and sibling.pool())
        self._graphs.add(graph)
        return graph


_shared = weakref.WeakValueDictionary[Hashable, _Shared]()


class AddressGraphs:
    """Holds the graphs of one owner's plans. Their memory goes when it does."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[StaticPlan, _Shared, dict[Hashable, Any]] | None] = {}
        self._misses_left = float(_MAX_MISSES)
        self.why_not: str | None = None

    def replay(self, plan: LaunchPlan, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Does what `plan.replay` does, for a plan that writes none of its inputs."""
        if self._misses_left < 0 or (place := _place_of(tensors[0])) is None:
            return plan.replay(tensors)
        found = self._plans[plan, place] if (plan, place) in self._plans else self._add(plan, tensors, place)
        if found is None:
            return plan.replay(tensors)
        pinned, shared, graphs = found
        with private.below_autograd(), shared.lock:
            return pinned.replay(tensors, functools.partial(self._run, pinned.body, shared, graphs))

    def _add(self, plan: LaunchPlan, tensors: Sequence[Tensor], place: Hashable) -> Any:
        found: Any = None
        if suits_a_graph(plan.program):
            shared = _shared.get(place) or _shared.setdefault(place, _Shared(tensors[0].device))
            found = StaticPlan(plan.program, tensors, shared.staging), shared, {}
        return _put(self._plans, (plan, place), found, _MAX_PLANS)

    def _run(self, body: LaunchPlan, shared: _Shared, graphs: dict[Hashable, Any], tensors: Sequence[Tensor]) -> None:
        key = _frees(shared.staging), *map(Tensor.data_ptr, tensors)
        if (graph := graphs.get(key)) is not None:
            self._misses_left = min(self._misses_left + 1 / _HITS_FOR_A_MISS, _MAX_MISSES)
            graph.replay()
            return
        # It also does whatever cuDNN and cuBLAS do only once, which a capture might not allow.
        body.replay(tensors)
        self._misses_left -= 1
        self.why_not = why_not_alone()
        is_due = key in graphs and self.why_not is None
        try:
            _put(graphs, key, shared.capture(lambda: body.replay(tensors)) if is_due else None, _MAX_GRAPHS)
        except torch.OutOfMemoryError:
            self._misses_left = -1
        if self._misses_left < 0:
            self._plans.clear()


def _place_of(x: Tensor) -> Hashable | None:
    """Returns the device and the stream, unless no graph can run there now."""
    if not x.is_cuda or not _has_usual_allocator() or torch.cuda.is_current_stream_capturing():
        return None
    return x.get_device(), private.raw_stream(x.get_device())


@functools.cache
def _has_usual_allocator() -> bool:
    """With its cache turned off, the allocator reserves nothing."""
    return not torch.version.hip and torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved() > 0


def _frees(beside: Tensor) -> int:
    """Memory that went back to the driver is not the same to a graph, even if it returns at the same address."""
    return int(private.memory_stats(beside.get_device())["num_device_free"])


def _put(entries: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> Any:
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
    return value
