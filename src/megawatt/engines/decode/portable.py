"""A step by the model's own forward, on our Triton kernels. On a GPU it is captured, and replayed as a CUDA graph."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from megawatt.engines.decode.cache import Cache
from megawatt.engines.decode.sampling import Sampler
from megawatt.runtime.graphs import Graph

# Takes the cache, tokens [B, T], and for a step the slot [1] that they go into. Returns the last one's fp32 logits.
Forward = Callable[[Cache, Tensor, Tensor | None], Tensor]


class Portable:
    sampler, is_sound = Sampler, True

    def __init__(self, forward: Forward, cache: Cache, captures: bool) -> None:
        self.forward, self.cache = forward, cache
        self.tokens, self.slot = torch.empty_like(cache.starts), cache.starts.new_empty(1)
        self.graph = Graph(self.slot.device) if captures and self.slot.is_cuda else None
        self.captured: tuple[int, bool] | None = None

    def prefill(self, prompt: Tensor) -> Tensor:
        return self.forward(self.cache, prompt, None)

    def check(self) -> None:
        pass

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        self.tokens.copy_(tokens)
        self.slot.fill_(self.cache.length)
        if self.graph is None or self.graph.why_not is not None:
            return self._run()
        if self.captured == (layout := (self.cache.capacity, self.cache.is_padded)):
            return cast(Tensor, self.graph.replay().clone())
        self.captured = None
        logits: Tensor = self.graph.run_and_capture(self._run)
        self.captured = layout
        return logits

    def _run(self) -> Tensor:
        return self.forward(self.cache, self.tokens[:, None], self.slot)
