"""Runs the chunks and the steps of continuous batching. Each row's next token stays on the device."""

from array import array
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megawatt.engines.decode.batch_cache import BatchCache
from megawatt.engines.decode.chunks import ChunkRunner
from megawatt.engines.decode.graph_engine import GraphEngine, pages_for
from megawatt.engines.decode.loop import Engine
from megawatt.engines.decode.views import ForwardPlan
from megawatt.runtime.bounded import newest

MAX_ROWS = 1024
_COLUMN_BUCKETS = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, MAX_ROWS)
_MAX_SPARE_COLUMNS = 256
_MAX_GRAPHS = 16  # of steps; each holds its activations and its logits

# Takes each row's last token and its logits. Returns the next tokens, and then any other results.
Choose = Callable[[Tensor, Tensor], Sequence[Tensor]]


class BatchEngine:
    """Runs the prefill chunks and the decode steps of a changing set of rows.

    The constructor runs one token, so it raises Refusal for a model that cannot take chunks or steps.
    """

    def __init__(
        self,
        device: torch.device,
        windows: Mapping[int, int],
        plan_chunk: Callable[[int, int, int], ForwardPlan],
        plan_step: Callable[[int, int], ForwardPlan],
        width: int,
    ) -> None:
        self.cache = cache = BatchCache(MAX_ROWS, _MAX_SPARE_COLUMNS, device, windows)
        self.chunks, self._plan_step = ChunkRunner(cache, plan_chunk, width), plan_step
        self.megakernel: Engine | None = None
        self.last_engine: Engine = GraphEngine(cache, plan_step)
        self._graph_engines: dict[tuple[int, int], GraphEngine] = {}  # by columns and pages, the latest last
        self._tokens = torch.zeros(len(cache.lengths), dtype=torch.int64, device=device)
        self._columns: list[int] = []
        cache.make_room(row := cache.open((), 0), 1)
        self.chunks(self._tokens[:1], [row], [1])
        cache.close(row)
        cache.drop_pages()

    def prefill(self, tokens: "array[int]", rows: list[int], counts: list[int], choose: Choose) -> Sequence[Tensor]:
        """Appends a chunk of `counts[i]` tokens to each row `rows[i]`, and chooses the tokens that follow."""
        ends = torch.tensor(counts, device="cpu").cumsum(0)
        on_host = torch.frombuffer(tokens, dtype=torch.int64)
        parts = on_host, on_host[ends - 1], torch.tensor(rows, device="cpu")
        chunk, last, index = self._sent(torch.cat(parts)).split(list(map(len, parts)))
        results = choose(last, self.chunks(chunk, rows, counts))
        self._tokens[index] = results[0]
        return results

    def step(self, rows: list[int], choose: Choose, takes_megakernel: Callable[[int], bool]) -> Sequence[Tensor]:
        """Feeds each row the token that was last chosen for it, and chooses the next."""
        cache, count = self.cache, len(rows)
        size = next(each for each in _COLUMN_BUCKETS if each >= count)
        if (columns := [*rows, *range(size - count)]) != self._columns:
            self._columns, self._index = columns, self._sent(torch.tensor(columns, device="cpu"))
            self._running = (self._index >= _MAX_SPARE_COLUMNS).int()
        cache.reserve(rows, 1)
        engine = self.megakernel if takes_megakernel(size) else None
        self.last_engine = engine or self._graph_engine(size, max(map(cache.lengths.__getitem__, rows)) + 1)
        tokens = self._tokens[self._index]
        logits = self.last_engine.step(tokens, columns, self._running)
        cache.advance(rows)
        results = choose(tokens[:count], logits[:count])
        self._tokens[self._index[:count]] = results[0]
        return results

    def drop_graphs(self) -> None:
        self._graph_engines, self.chunks.graphs = {}, {}
        self.last_engine = GraphEngine(self.cache, self._plan_step)

    def _graph_engine(self, columns: int, longest: int) -> GraphEngine:
        if (engine := self._graph_engines.pop(key := (columns, pages_for(longest)), None)) is None:
            self._graph_engines = newest(self._graph_engines, _MAX_GRAPHS - 1)
            engine = GraphEngine(self.cache, self._plan_step)
        self._graph_engines[key] = engine
        return engine

    def _sent(self, x: Tensor) -> Tensor:
        """Copies to the device through pinned memory, so that the host does not wait."""
        return x.pin_memory().to(self.cache.device, non_blocking=True) if self._tokens.is_cuda else x
