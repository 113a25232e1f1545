"""The memory that the CUDA graphs of launch plans share on one stream, where they never overlap."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.static_graph import captured, on_side_stream, stream_for

_HEADROOM = 1.3  # of a buffer that has to grow, so that a slightly larger plan fits it too


class GraphPool:
    """A pool of scratch and a staging buffer. They last as long as the graphs that use them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._graphs, self._scratch_bytes = weakref.WeakSet[torch.cuda.CUDAGraph](), 0
        self._staging: Tensor | None = None

    def staging(self, size: int, headroom: float = _HEADROOM) -> Tensor:
        if self._staging is None or len(self._staging) < size:
            with torch.inference_mode(False):
                self._staging = torch.empty(int(size * headroom), dtype=torch.uint8, device=self.device)
        return self._staging

    def capture(self, function: Callable[[], object], scratch_bytes: int = 0) -> torch.cuda.CUDAGraph:
        """Captures a call. Given its `scratch_bytes`, the pool takes one block that plans of all sizes divide up."""
        sibling = next(iter(self._graphs), None)  # a pool lives only as long as one of its graphs
        held = 0 if sibling is None else self._scratch_bytes
        self._scratch_bytes = held if held >= scratch_bytes else int(scratch_bytes * _HEADROOM)

        def run() -> None:
            if not held:
                torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.device)
            function()

        # To begin a capture, PyTorch resets the random state on the GPU, which earlier and later graphs read.
        with on_side_stream(self._capture_stream):
            graph, _ = captured(run, sibling and sibling.pool())
        self._graphs.add(graph)
        return graph

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return stream_for(self, self.device)


_pools = weakref.WeakValueDictionary[Hashable, GraphPool]()


def pool_for(key: Hashable, device: torch.device) -> GraphPool:
    return _pools.get(key) or _pools.setdefault(key, GraphPool(device))


def stream_key(x: Tensor) -> Hashable | None:
    """Returns the device and the stream, unless no graph can run there now."""
    if not x.is_cuda or not _has_caching_allocator() or torch.cuda.is_current_stream_capturing():
        return None
    return x.get_device(), private.raw_stream(x.get_device())


@functools.cache
def _has_caching_allocator() -> bool:
    """Returns whether the native caching allocator is in use. With its cache turned off, it reserves nothing."""
    return not torch.version.hip and torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved() > 0
