"""The sizes to which short prompts and chunks are padded, and the few CUDA graphs that then serve them all."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache
from megawatt.runtime.bounded import newest
from megawatt.runtime.replay.static_graph import StaticGraph

TOKEN_BUCKETS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)
# Over all rows. A graph holds its activations, and wide GEMMs soon outlast their launches.
_MAX_TOKENS, _MAX_WIDE_TOKENS, _MIN_WIDE = 2048, 1024, 3072


class BucketRunner:
    """Keeps a CUDA graph for each bucket of a forward into `cache`. `width` is the model's hidden size."""

    def __init__(self, cache: DecodeCache, width: int, max_graphs: int) -> None:
        self.cache, self._version, self._max_graphs = cache, cache.version, max_graphs
        self._max_tokens = _MAX_TOKENS if width < _MIN_WIDE else _MAX_WIDE_TOKENS
        self.graphs: dict[Hashable, StaticGraph] = {}  # the first is the next to be evicted
        self._seen: set[Hashable] = set()  # the buckets that have run without a graph

    def _drop_stale_graphs(self) -> None:
        if self._version != self.cache.version:
            self.graphs, self._version = {}, self.cache.version

    def _graph_for(self, key: Hashable, run: Callable[..., Any], inputs: Sequence[Tensor]) -> StaticGraph:
        if key not in self.graphs:
            self.graphs = newest(self.graphs, self._max_graphs - 1)
            self.graphs[key] = StaticGraph(run, [torch.empty_like(x) for x in inputs], self.cache.device)
        return self.graphs[key]
