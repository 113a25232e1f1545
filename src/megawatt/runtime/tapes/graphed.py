"""Tapes as CUDA graphs, for a model whose kernels are shorter than their launches.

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

from megawatt.runtime.graphs import captured, diverted_to, stream_for
from megawatt.runtime.tapes.pinned import STAGE_BYTES, Pinned, suits_a_graph
from megawatt.runtime.tapes.tape import Tape

_MOST_TAPES, _MOST_GRAPHS = 16, 16  # of an owner, and of a tape
# A replay that finds no graph is slower than a plain one, so addresses that keep moving must end the attempt.
_MOST_MISSES, _HITS_FOR_A_MISS = 64, 8


class _Stage:
    """What the graphs of one stream share, since they never overlap: their scratch, and the copies of small tensors."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(STAGE_BYTES, dtype=torch.uint8, device=device)
        self.turn = threading.Lock()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    @functools.cached_property
    def _side(self) -> Any:
        return stream_for(self, self.memory.device)

    def capture(self, function: Callable[[], Any]) -> Any:
        sibling = next(iter(self._graphs), None)  # a pool lives only as long as one of its graphs
        # To begin, PyTorch resets the random state on the card, which earlier and later graphs read.
        with diverted_to(self._side):
            graph, _ = captured(function, sibling and sibling.pool())
        self._graphs.add(graph)
        return graph


_stages = weakref.WeakValueDictionary[Hashable, _Stage]()


class Graphs:
    """Those of one owner's tapes. Their memory goes when it does."""

    def __init__(self) -> None:
        self._tapes: dict[Hashable, tuple[Pinned, _Stage, dict[Hashable, Any]] | None] = {}
        self._patience = float(_MOST_MISSES)

    def replay(self, tape: Tape, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """As `tape.replay`, for a tape that writes none of its inputs."""
        if self._patience < 0 or (place := _place_of(tensors[0])) is None:
            return tape.replay(tensors)
        found = self._tapes[tape, place] if (tape, place) in self._tapes else self._add(tape, tensors, place)
        if found is None:
            return tape.replay(tensors)
        pinned, stage, graphs = found
        with torch._C._AutoDispatchBelowADInplaceOrView(), stage.turn:
            return pinned.replay(tensors, functools.partial(self._run, pinned.body, stage, graphs))

    def _add(self, tape: Tape, tensors: Sequence[Tensor], place: Hashable) -> Any:
        found: Any = None
        if suits_a_graph(tape):
            stage = _stages.get(place) or _stages.setdefault(place, _Stage(tensors[0].device))
            found = Pinned(tape, tensors, stage.memory), stage, {}
        return _put(self._tapes, (tape, place), found, _MOST_TAPES)

    def _run(self, body: Tape, stage: _Stage, graphs: dict[Hashable, Any], tensors: Sequence[Tensor]) -> None:
        key = _frees(stage.memory), *map(Tensor.data_ptr, tensors)
        if (graph := graphs.get(key)) is not None:
            self._patience = min(self._patience + 1 / _HITS_FOR_A_MISS, _MOST_MISSES)
            graph.replay()
            return
        # It also does whatever cuDNN and cuBLAS do only once, which a capture might not allow.
        body.replay(tensors)
        self._patience -= 1
        try:
            _put(graphs, key, stage.capture(lambda: body.replay(tensors)) if key in graphs else None, _MOST_GRAPHS)
        except torch.OutOfMemoryError:
            self._patience = -1
        if self._patience < 0:
            self._tapes.clear()


def _place_of(x: Tensor) -> Hashable | None:
    """The device and the stream, unless no graph can run there now."""
    if not x.is_cuda or not _has_usual_allocator() or torch.cuda.is_current_stream_capturing():
        return None
    return x.get_device(), torch._C._cuda_getCurrentRawStream(x.get_device())


@functools.cache
def _has_usual_allocator() -> bool:
    """With its cache turned off, it reserves nothing."""
    return not torch.version.hip and torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved() > 0


def _frees(beside: Tensor) -> int:
    """Memory that went back to the driver is not the same to a graph, even if it returns at the same address."""
    return int(torch._C._cuda_memoryStats(beside.get_device())["num_device_free"])


def _put(entries: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> Any:
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
    return value
