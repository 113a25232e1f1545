"""The decode engine that runs the model's own forward on our Triton kernels, as a CUDA graph on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.sampling import TokenSampler
from megawatt.runtime.replay.static_graph import StaticGraph

# Takes the KV cache, tokens [B, T] and, for a step, their slot [1] in it. Returns the last position's fp32 logits.
ForwardFn = Callable[[KVCache, Tensor, Tensor | None], Tensor]


class PortableEngine:
    sampler, is_healthy = TokenSampler, True

    def __init__(self, forward: ForwardFn, cache: KVCache, why_no_graph: str | None) -> None:
        self.forward, self.cache, self._why_no_graph = forward, cache, why_no_graph
        self.tokens, self.slot = torch.empty_like(cache.starts), cache.starts.new_empty(1)
        self.graph: StaticGraph | None = None
        self._graph_key = 0, False

    def prefill(self, prompt: Tensor) -> Tensor:
        return self.forward(self.cache, prompt, None)

    def check(self) -> None:
        pass

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        self.tokens.copy_(tokens)
        self.slot.fill_(self.cache.length)
        if (key := (self.cache.capacity, self.cache.is_padded)) != self._graph_key or self.graph is None:
            run = partial(self.forward, self.cache, self.tokens[:, None], self.slot)
            self.graph, self._graph_key = StaticGraph(run, (), self.slot.device, self._why_no_graph), key
        logits: Tensor = self.graph().clone()
        return logits
