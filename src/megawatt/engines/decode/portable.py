"""A step by the model's own forward, on our Triton kernels. On a GPU it is captured, and replayed as a CUDA graph."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megawatt.engines.decode.cache import Cache
from megawatt.engines.decode.sampling import Sampler

# Takes the cache, tokens [B, T], and for a step the slot [1] that they go into. Returns the last one's fp32 logits.
Forward = Callable[[Cache, Tensor, Tensor | None], Tensor]

# cuBLAS keeps a workspace for each stream for good, and a graph goes on using that of its capture.
_spare_streams: dict[torch.device, list[Any]] = defaultdict(list)


class Portable:
    sampler, is_sound = Sampler, True

    def __init__(self, forward: Forward, cache: Cache, captures: bool) -> None:
        self.forward, self.cache, self.captures = forward, cache, captures and cache.starts.is_cuda
        self.tokens, self.slot = torch.empty_like(cache.starts), cache.starts.new_empty(1)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.layout: Any = None
        if self.captures:
            spare = _spare_streams[self.slot.device]
            self.stream = spare.pop() if spare else torch.cuda.Stream(self.slot.device)
            weakref.finalize(self, spare.append, self.stream)

    def prefill(self, prompt: Tensor) -> Tensor:
        return self.forward(self.cache, prompt, None)

    def check(self) -> None:
        pass

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        self.tokens.copy_(tokens)
        self.slot.fill_(self.cache.length)
        layout = self.cache.capacity, self.cache.is_padded
        if self.graph is not None and self.layout == layout:
            self.graph.replay()
            return self.logits.clone()
        if not self.captures:
            return self._run()
        self.graph, self.layout, caller = None, layout, torch.cuda.current_stream(self.slot.device)
        self.stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self.stream), _without_cached_casts():
                logits = self._run_and_capture()
        finally:
            caller.wait_stream(self.stream)
        logits.record_stream(caller)
        return logits

    def _run(self) -> Tensor:
        return self.forward(self.cache, self.tokens[:, None], self.slot)

    def _run_and_capture(self) -> Tensor:
        with _HostWatch() as watch:  # type: ignore[no-untyped-call]
            logits = self._run()
        self.captures = not watch.needs_host
        if self.captures:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.logits = self._run()
            finally:
                graph.capture_end()
            self.graph = graph
        return logits


class _HostWatch(TorchDispatchMode):
    """Sees whether a step reads values back or sends any over, as experts' routing does. A graph cannot hold that."""

    needs_host = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        places = {x.is_cuda for x in (result, *args) if isinstance(x, Tensor)}
        name = op.overloadpacket.__name__
        if name in ("_to_copy", "copy_"):
            self.needs_host |= len(places) > 1
        elif name == "index":
            self.needs_host |= any(x is not None and (x.dtype == torch.bool or not x.is_cuda) for x in args[1])
        elif True in places:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(op.tags)
            self.needs_host |= bool(reads) or name in ("lift_fresh", "_grouped_mm")
        return result


def _without_cached_casts() -> torch.autocast:
    """Autocast's copies of the weights would not outlive this call, nor follow an update."""
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)
