"""Chunked prefill: more tokens for any rows of a cache, packed into one forward. Short chunks replay a CUDA graph."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.append import append
from megawatt.engines.decode.append_inputs import NewRope, PageSlots
from megawatt.engines.decode.buckets import TOKEN_BUCKETS, BucketRunner
from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.engines.decode.views import ForwardPlan
from megawatt.runtime.arithmetic import next_power_of_two
from megawatt.runtime.launch_modes import will_be_replayed

_MIN_KEYS, _MAX_CAPTURED_KEYS = 1024, 1 << 15
_MAX_GRAPHS = 12


class ChunkView:
    """A view of the cache for several rows' new tokens, packed as [1, tokens]. Their keys are packed to `length`.

    `segments` is int64 [4, n]: each row's index, its length so far, its count of new tokens and the offset of its
    positions. Rows that pad it have a length and a count of 0. No position reaches `longest`.
    """

    def __init__(self, cache: DecodeCache, segments: Tensor, tokens: int, length: int, longest: int) -> None:
        self.cache, self.length, self.longest = cache, length, longest
        self._rows, self._lengths, counts, offsets = segments
        token_ends, self._key_ends = counts.cumsum(0), (self._lengths + counts).cumsum(0)
        self._key_starts, self.last = self._key_ends - self._lengths - counts, token_ends - 1
        # Padding repeats the last token's query, and is not stored.
        columns, self._segment = _packed(token_ends, tokens)
        self._slots = columns + (self._lengths + counts - token_ends)[self._segment]
        self._is_padding = torch.arange(tokens, device=segments.device) > columns
        self.positions = (self._slots + offsets[self._segment])[None]
        self._spans, self._targets, self._sources = dict[object, Tensor](), dict[int, Tensor](), dict[object, Tensor]()

    @functools.cached_property
    def mask(self) -> Tensor:
        return torch.ones((1, self.length), dtype=torch.bool, device=self.last.device)

    def spans(self, window: int | None) -> Tensor:
        """Returns the first and the end key that each query sees, int32 [1, 2, tokens]."""
        if window not in self._spans:
            first = self._key_starts[self._segment]
            ends = first + self._slots + 1
            first = first if window is None else torch.maximum(first, ends - window)
            self._spans[window] = torch.stack((first, ends))[None].int()
        return self._spans[window]

    def append(self, layer: int, k: Tensor, v: Tensor, rope: NewRope | None = None) -> Tensor | None:
        pages, table = self.cache.allocate_pages(layer, k, v), self.cache.page_table(layer)
        if (width := table.shape[1]) not in self._targets:  # the whole table is read as one row
            targets = self._rows[self._segment] * (width * PAGE_TOKENS) + self._slots
            self._targets[width] = targets.masked_fill_(self._is_padding, -1)[None]
        return append(PageSlots(*pages, self._targets[width], table.view(1, -1)), k, v, rope)

    def gather(self, layer: int, pages: Tensor) -> Tensor:
        """Returns a packed copy of a layer's keys or values, [1, kv_heads, length, width]."""
        _, heads, _, width = pages.shape
        if (key := (self.cache.windows.get(layer), heads)) not in self._sources:
            self._sources[key] = self._sources_of(layer, heads)
        return pages.view(-1, width).index_select(0, self._sources[key]).view(1, heads, self.length, width)

    def _sources_of(self, layer: int, heads: int) -> Tensor:
        """Returns where each head's keys lie. One that no query sees repeats another, since its page may hold NaN."""
        columns, segment = _packed(self._key_ends, self.length)
        slots = columns - self._key_starts[segment]
        if (window := self.cache.windows.get(layer)) is not None:
            slots = torch.maximum(slots, (self._lengths + 1 - window)[segment])
        page = self.cache.page_table(layer)[self._rows[segment], slots // PAGE_TOKENS].long()
        head = torch.arange(heads, device=slots.device)[:, None]
        return torch.flatten((page * heads + head) * PAGE_TOKENS + slots % PAGE_TOKENS)


class ChunkRunner(BucketRunner):
    """Appends chunks to rows of a cache. `plan_for` takes the numbers of rows, tokens and keys."""

    def __init__(self, cache: DecodeCache, plan_for: Callable[[int, int, int], ForwardPlan], width: int) -> None:
        super().__init__(cache, width, _MAX_GRAPHS)
        self._plan_for = plan_for

    def __call__(self, tokens: Tensor, rows: Sequence[int], counts: Sequence[int]) -> Tensor:
        """Appends `counts[i]` tokens to row `rows[i]`. Returns each row's last logits, which the next call may reuse.

        If the model cannot run chunks, it raises Refusal and changes nothing.
        """
        if len(set(rows)) != len(counts) or min(counts) < 1 or tokens.shape != (sum(counts),):
            raise ValueError(f"a chunk needs distinct rows and 1 or more of its tokens for each, got counts {counts}")
        cache = self.cache
        lengths, offsets = ([x[row] for row in rows] for x in (cache.lengths, cache.offsets))
        sizes, is_short = self._padded_sizes(len(rows), len(tokens), sum(lengths) + len(tokens))
        plan, longest = self._plan_for(*sizes), max(map(sum, zip(lengths, counts, offsets, strict=True)))
        with torch.inference_mode(False), torch.no_grad():
            cache.reserve(rows, max(counts))
            spare = [0] * (sizes[0] - len(rows))
            segments = torch.tensor([[*x, *spare] for x in (rows, lengths, counts, offsets)], device="cpu")
            inputs = F.pad(tokens, (0, sizes[1] - len(tokens)))[None], segments.to(cache.device, non_blocking=True)
            run = functools.partial(_run_chunk, plan, cache, sizes[2], longest, is_short)
            is_replayable = is_short and plan.why_no_graph is None
            logits = self._replayed(run, inputs, (*sizes, plan.regime(longest))) if is_replayable else run(*inputs)
        for row, count in zip(rows, counts, strict=True):
            cache.lengths[row] += count
        return logits[: len(rows)]

    def _padded_sizes(self, rows: int, tokens: int, keys: int) -> tuple[tuple[int, int, int], bool]:
        """Returns the numbers of rows, tokens and keys to run, and whether they are buckets.

        They differ from each other and from 1, so that one trace serves all.
        """
        row_bucket = 2 if rows <= 2 else max(next_power_of_two(rows), 8)
        bucket = next((each for each in TOKEN_BUCKETS if max(tokens, row_bucket + 1) <= each <= self._max_tokens), None)
        if bucket is not None and keys <= _MAX_CAPTURED_KEYS:
            return (row_bucket, bucket, next_power_of_two(max(keys, bucket + 1, _MIN_KEYS))), True
        tokens = max(tokens, rows + 2)
        return (max(rows, 2), tokens, (max(keys, tokens) // PAGE_TOKENS + 1) * PAGE_TOKENS), False

    def _replayed(self, run: Callable[..., Tensor], inputs: Sequence[Tensor], key: tuple[int, ...]) -> Tensor:
        """Captures the second chunk of a bucket. The first runs the same kernels, so that results repeat."""
        self._drop_stale_graphs()
        if key not in self._seen or not self.cache.pages:
            self._seen.add(key)
            return run(*inputs)
        graph = self._graph_for(key, run, inputs)
        self.graphs[key] = self.graphs.pop(key)  # so that the least recently used is evicted
        return graph(*inputs)  # type: ignore[no-any-return]


def _packed(ends: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns `size` columns, of which those past the last end repeat the one before it, and the segment of each."""
    columns = torch.minimum(torch.arange(size, device=ends.device), ends[-1] - 1)
    return columns, torch.searchsorted(ends, columns, right=True)


def _run_chunk(
    plan: ForwardPlan, cache: DecodeCache, keys: int, longest: int, is_short: bool, tokens: Tensor, segments: Tensor
) -> Tensor:
    with will_be_replayed.set_to(is_short):
        return plan.run(ChunkView(cache, segments, tokens.shape[1], keys, longest), tokens)  # type: ignore[arg-type]
