"""A call captured as a CUDA graph, if it needs nothing of the host."""

import contextlib
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# cuBLAS keeps a workspace for each stream for good, and a graph goes on using that of its capture.
_spare_streams: dict[torch.device, list[Any]] = defaultdict(list)
_INDEXING = ("index", "index_put", "index_put_")


class _Thread(threading.local):
    prepares_graph = False


_thread = _Thread()


def launches_are_free() -> bool:
    """Whether this call will be replayed, so that only its time on the card counts."""
    return not torch.compiler.is_compiling() and _thread.prepares_graph


def stream_for(owner: object, device: torch.device) -> Any:
    """One to capture on, which is the owner's for as long as that lives."""
    spare = _spare_streams[device]
    stream = spare.pop() if spare else torch.cuda.Stream(device)
    weakref.finalize(owner, spare.append, stream)
    return stream


class Graph:
    """`replay` gives the result of the capture, which the next replay overwrites."""

    def __init__(self, device: torch.device) -> None:
        self.stream = stream_for(self, device)
        self.why_not: str | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def run_and_capture(self, function: Callable[[], Any]) -> Any:
        """The result of a plain call, after which there is a graph or `why_not`."""
        self._graph = self._result = None
        with diverted_to(self.stream) as caller, preparing_a_graph():
            with _HostWatch() as watch:  # type: ignore[no-untyped-call]
                result = function()
            self.why_not = watch.finding
            if self.why_not is None:
                self._graph, self._result = captured(function)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                leaf.record_stream(caller)
        return result

    def replay(self) -> Any:
        assert self._graph is not None
        self._graph.replay()
        return self._result


@contextlib.contextmanager
def diverted_to(stream: Any) -> Iterator[Any]:
    """Work goes there, in order with that of the caller's stream, which is yielded."""
    caller = torch.cuda.current_stream(stream.device)
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield caller
    finally:
        caller.wait_stream(stream)


def captured(function: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """On the current stream, which may not be the default one."""
    graph = torch.cuda.CUDAGraph()
    # The collector might free the graph of a dropped model, and CUDA ends a capture in which that happens.
    with no_collection():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def preparing_a_graph() -> Iterator[None]:
    """Autocast's copies of the weights would not outlive the call, nor follow an update."""
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    previous, _thread.prepares_graph = _thread.prepares_graph, True
    try:
        with torch.autocast("cuda", dtype, enabled, cache_enabled=False):
            yield
    finally:
        _thread.prepares_graph = previous


class _HostWatch(TorchDispatchMode):
    """Finds an op that reads values back or sends any over, as the routing of experts does."""

    finding: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.finding is None and _needs_host(op, args, result):
            self.finding = f"it needs the host for {op}"
        return result


def _needs_host(op: Any, args: Any, result: Any) -> bool:
    name, places = op.overloadpacket.__name__, {x.is_cuda for x in (result, *args) if isinstance(x, Tensor)}
    if name in ("_to_copy", "copy_", "to"):
        return len(places) > 1
    if name in _INDEXING:
        return any(x is not None and (x.dtype == torch.bool or not x.is_cuda) for x in args[1])
    return True in places and (reads_values(op, args) or name in ("lift_fresh", "_grouped_mm"))


def reads_values(op: Any, args: Any) -> bool:
    """Whether it hands Python a value, or makes a tensor whose shape depends on values."""
    if (name := op.overloadpacket.__name__) in _INDEXING:
        return name == "index" and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return (
        name == "is_nonzero" or torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    )
