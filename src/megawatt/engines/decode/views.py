"""How one forward pass reads and writes a `DecodeCache`. A CUDA graph can hold all that these classes do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.append import append
from megawatt.engines.decode.append_inputs import NewRope, PageSlots
from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.ops.precision import accumulator_dtype


class PromptView:
    """Prompts that begin all rows. They are padded on the left to `length`, and row r starts at `starts[r]`."""

    def __init__(self, cache: DecodeCache, starts: Tensor, length: int, longest: int) -> None:
        self.cache, self.starts, self.length, self.longest = cache, starts, length, longest
        self.kept_padding = slice(0)  # the columns whose keys and values are copied to `padding`
        self.padding: dict[int, tuple[Tensor, Tensor]] = {}
        self._columns = torch.arange(length, device=starts.device)
        self._slots = self._columns - starts[:, None]
        self._spans: dict[int | None, Tensor] = {}

    @property
    def positions(self) -> Tensor:
        return self._slots.clamp(min=0)

    @property
    def mask(self) -> Tensor:
        return self._slots >= 0

    def spans(self, window: int | None) -> Tensor:
        """Returns the first and the end column that each query sees, int32 [B, 2, T]."""
        if window not in self._spans:
            ends = self._columns + 1
            bounds = torch.stack((ends - (window or self.length), ends))
            self._spans[window] = torch.maximum(bounds, self.starts[:, None, None]).int()
        return self._spans[window]

    def append(self, layer: int, k: Tensor, v: Tensor) -> None:
        pages = self.cache.allocate_pages(layer, k, v)
        append(PageSlots(*pages, self._slots, self.cache.page_table(layer)), k, v)
        if self.kept_padding.stop:
            self.padding[layer] = k[:, :, self.kept_padding].clone(), v[:, :, self.kept_padding].clone()

    def store_tail(self, layer: int, x: Tensor, kept: int) -> None:
        """Keeps the last of a convolution's inputs, which are [B, T, channels]."""
        last = x[:, -kept:].transpose(1, 2)
        tail = last if last.shape[2] == kept else F.pad(last, (kept - last.shape[2], 0))
        self._store(self.cache.allocate_tail(layer, x.shape[2], kept, x.dtype), tail)

    def store_state(self, layer: int, state: Tensor) -> None:
        self._store(self.cache.allocate_state(layer, state.shape[1:], accumulator_dtype(state.dtype)), state)

    def _store(self, history: Tensor, x: Tensor) -> None:
        if len(history) == 1:
            history[0, : len(x)] = x
        else:
            rows = torch.arange(len(x), device=x.device)
            history[(self.length - self.starts) % len(history), rows] = x.to(history.dtype)


class StepColumns(NamedTuple):
    """A step's inputs on the device, each [C]."""

    rows: Tensor
    slots: Tensor
    running: Tensor  # int32; a column whose flag is 0 attends to nothing
    offsets: Tensor | None = None  # of the positions from the slots


class StepView:
    """One new token in each column. No position reaches `longest`, and no row needs more than `pages` pages.

    With `in_order`, column i is row i. With `is_draft`, the columns are consecutive tokens of one row.
    """

    def __init__(
        self, cache: DecodeCache, columns: StepColumns, pages: int, in_order: bool, longest: int, is_draft: bool = False
    ) -> None:
        self.cache, self.columns, self.pages, self.in_order, self.longest = cache, columns, pages, in_order, longest
        self.is_draft = is_draft
        self.slots, self.length = columns.slots[:, None], pages * PAGE_TOKENS
        self.positions = self.slots if columns.offsets is None else self.slots + columns.offsets[:, None]
        self._spans, self._tables = dict[int | None, Tensor](), dict[int | None, Tensor]()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # each history that was read, and the columns' part of it

    @functools.cached_property
    def mask(self) -> Tensor:
        return torch.arange(self.length, device=self.slots.device) <= self.slots

    @functools.cached_property
    def is_finished(self) -> Tensor:
        return self.columns.running[:, None] == 0

    def spans(self, window: int | None) -> Tensor:
        """Returns the first and the end slot that each query sees, int32 [C, 2, 1]."""
        if window not in self._spans:
            ends = torch.addcmul(self.columns.running, self.columns.running, self.columns.slots).int()
            first = torch.zeros_like(ends) if window is None else (ends - window).clamp_(min=0)
            self._spans[window] = torch.stack((first, ends), 1)[:, :, None]
        return self._spans[window]

    def spans_for(self, layer: int, spans: Tensor) -> Tensor:
        """Narrows a mask's spans to the keys that a layer keeps, as a cache with a sliding window does."""
        window = self.cache.windows.get(layer)
        if window is None or spans is self._spans.get(window):
            return spans
        return torch.maximum(spans, self.spans(window)[:, :1])

    def table(self, layer: int) -> Tensor:
        if (window := self.cache.windows.get(layer)) not in self._tables:
            rows = slice(len(self.slots)) if self.in_order else self.columns.rows
            self._tables[window] = self.cache.page_table(layer)[rows, : self.pages].contiguous()
        return self._tables[window]

    def append(self, layer: int, k: Tensor, v: Tensor, rope: NewRope | None = None) -> Tensor | None:
        return append(PageSlots(*self.cache.pages[layer], self.slots, self.table(layer)), k, v, rope)

    def gather(self, layer: int, pages: Tensor) -> Tensor:
        """Returns a dense copy of a layer's keys or values, [C, kv_heads, length, width], with zeros after each row."""
        return torch.where(self.mask[:, None, :, None], pages[self.table(layer)].transpose(1, 2).flatten(2, 3), 0)

    def tail(self, layer: int) -> Tensor:
        """Returns the columns' convolution inputs, for the caller to update in place."""
        return self._current(self.cache.tails[layer])

    def state(self, layer: int) -> Tensor:
        return self._current(self.cache.states[layer])

    def store_state(self, layer: int, state: Tensor) -> None:
        if (own := self.state(layer)).data_ptr() != state.data_ptr():
            own.copy_(state)

    def recur(self, update: Callable[..., Tensor], has_columns: Sequence[bool], state: Tensor, *args: Any) -> Tensor:
        """Runs an op that updates the columns' states in place. In a draft, each begins as the one before it ends."""
        if not self.is_draft:
            return update(state, *args)
        outputs = []
        for at in range(len(state)):
            if at:
                state[at] = state[at - 1]
            own = (x[at : at + 1] if is_split else x for x, is_split in zip(args, has_columns, strict=True))
            outputs.append(update(state[at : at + 1], *own))
        return torch.cat(outputs)

    def commit(self) -> None:
        """Writes back the recurrent states that could not be updated where they lie, and advances the slots."""
        rows, slots, *_ = self.columns
        slots += 1
        for history, x in self._copies.values():
            kept = slice(-len(history) if self.is_draft else 0, None)
            history[slots[kept] % len(history), rows[kept]] = x[kept]

    def discard(self) -> None:
        """Forgets the updates that `commit` would write back."""
        self._copies.clear()

    def _current(self, history: Tensor) -> Tensor:
        if self.in_order and len(history) == 1:
            return history[0, : len(self.slots)]
        if id(history) not in self._copies:
            self._copies[id(history)] = history, history[self.columns.slots % len(history), self.columns.rows]
        return self._copies[id(history)][1]


CacheView = PromptView | StepView


class ForwardPlan(NamedTuple):
    """A model's forward for some sizes. It takes a view and tokens [B, T], and returns the last logits [B, V]."""

    run: Callable[[CacheView, Tensor], Tensor]
    why_no_graph: str | None
    ignores_padding: bool = False  # more padding on the left changes no result
    max_short_length: int | None = None  # a graph holds for rows up to this length, or for longer ones, but not both
    why_not_fused: str | None = None  # as a whole, so that it runs the model's Python
    chains_states: bool = False  # all updates of recurrent states go through `StepView.recur`

    def regime(self, longest: int) -> bool:
        return self.max_short_length is not None and longest > self.max_short_length
