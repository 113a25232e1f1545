"""All that a batch carries from one token to the next: paged keys and values, and recurrent states."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megawatt.engines.decode.page_pool import PAGE_TOKENS, PagePool
from megawatt.ops.precision import matmul_dtype

__all__ = ["PAGE_TOKENS", "DecodeCache", "max_repeats"]

_WINDOW_SLACK = 16  # tokens that stay after they leave a window, so that steps which ran ahead can be undone


class DecodeCache:
    """A paged KV cache (PagedAttention) with a length for each row. Padding is never stored.

    `windows` has the sliding window of each layer that has one. A row's recurrent state can be rolled back by up to
    `history - 1` tokens. A layer's tensors are allocated when their shapes are first known.

    - `pages[layer]` is keys and values, each [pages, kv_heads, PAGE_TOKENS, width]. Token p of row r is at
      `[page_table(layer)[r, p // PAGE_TOKENS], :, p % PAGE_TOKENS]`. Whatever else a page holds may be NaN.
    - `tails[layer]` is a convolution's last inputs, [history, rows, channels, kept], the newest last.
    - `states[layer]` is a recurrent matrix, fp32 [history, rows, ...]. Both are at index n % history after n tokens.
    - A token's position, for a rope or an embedding, is its index in its row plus `offsets[row]`.
    - `version` changes whenever an address or a shape of these, or of a page table, does.
    """

    def __init__(
        self, rows: int, device: torch.device, windows: Mapping[int, int] | None = None, history: int = 1
    ) -> None:
        self.device, self.windows, self.history = device, dict(windows or {}), history
        self.lengths, self.version = [0] * rows, 0
        self.free()

    def free(self) -> None:
        """Empties every row, and gives back all memory."""
        rows, self.version = len(self.lengths), self.version + 1
        self.lengths[:], self.offsets = [0] * rows, [0] * rows
        self.pages: dict[int, tuple[Tensor, Tensor]] = {}
        self.key_dtypes: dict[int, torch.dtype] = {}  # before autocast
        self.tails: dict[int, Tensor] = {}
        self.states: dict[int, Tensor] = {}
        self.pools = {window: PagePool(rows, self.device) for window in (None, *self.windows.values())}
        self.reuse_window_pages(True)
        self._floors = [0] * rows  # the lengths at which rows were forked
        self._oldest_states = [0] * rows  # no row has the recurrent state of a shorter length

    def reuse_window_pages(self, reuses: bool) -> None:
        """Chooses whether keys that have left a window may be overwritten. Call it before the rows begin."""
        for window, pool in self.pools.items():
            pool.kept = window - 1 + max(_WINDOW_SLACK, self.history - 1) if window and reuses else None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*(x for pair in self.pages.values() for x in pair), *self._recurrent()))

    def page_table(self, layer: int) -> Tensor:
        """Returns int32 [rows, n]. An entry that its row does not hold names a page that belongs to no row."""
        return self.pools[self.windows.get(layer)].table

    def allocate_pages(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a layer's pages, made on first use for tensors like these, [B, kv_heads, T, width]."""
        if layer not in self.pages:
            size = self.pools[self.windows.get(layer)].size
            shapes = ((size, x.shape[1], PAGE_TOKENS, x.shape[3]) for x in (keys, values))
            k, v = (keys.new_zeros(shape, dtype=matmul_dtype(keys)) for shape in shapes)  # as attention reads them
            self.key_dtypes[layer] = keys.dtype
            self.pages[layer], self.version = (k, v), self.version + 1
        if any(x.shape[1::2] != y.shape[1::2] for x, y in zip(self.pages[layer], (keys, values), strict=True)):
            raise ValueError(f"layer {layer} of the cache has keys or values of another shape than the model's")
        return self.pages[layer]

    def allocate_tail(self, layer: int, channels: int, kept: int, dtype: torch.dtype) -> Tensor:
        return self._allocate(self.tails, layer, (channels, kept), dtype)

    def allocate_state(self, layer: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return self._allocate(self.states, layer, shape, dtype)

    def begin(self, lengths: Mapping[int, int], new_tokens: int) -> None:
        """Empties some rows, and gives them these lengths and room for more. The caller then writes their state."""
        for pool in self.pools.values():
            pool.assign(dict.fromkeys(lengths, range(0)))
        for row, length in lengths.items():
            self.lengths[row] = self._oldest_states[row] = length
            self.offsets[row] = self._floors[row] = 0
        self.reserve(list(lengths), new_tokens)

    def fork(self, sources: Mapping[int, int], new_tokens: int = 1) -> None:
        """Makes each row a copy of its source, which is none of them, with room for more. Full pages are shared."""
        for pool in self.pools.values():
            pool.assign(dict.fromkeys(sources, range(0)))
            pool.share(sources, self.lengths)
        for row, source in sources.items():
            self.lengths[row], self.offsets[row] = self.lengths[source], self.offsets[source]
            self._oldest_states[row] = self._oldest_states[source]
            self._floors[row] = self._floors[source] = self.lengths[source]
        self.reserve(list(sources), new_tokens)
        entries = {pair: at // PAGE_TOKENS for pair in sources.items() if (at := self.lengths[pair[0]]) % PAGE_TOKENS}
        for window, pool in self.pools.items() if entries else ():
            pages = [[pool.page(row, entry) for row in pair] for pair, entry in entries.items()]
            targets, origins = self.indices(pages).t()
            for x in (x for layer, pair in self.pages.items() if self.windows.get(layer) == window for x in pair):
                x[targets] = x[origins]
        if recurrent := self._recurrent():
            targets, origins = self.indices([list(sources), list(sources.values())])
            for x in recurrent:
                x[:, targets] = x[:, origins]

    def has_room(self, rows: Sequence[int]) -> bool:
        """Returns whether each of these rows can take one more token, for each time that it is named."""
        lengths, count = self.lengths, max_repeats(rows)
        held = (pool.held for pool in self.pools.values())
        return all(lengths[row] + count <= entries[row].stop * PAGE_TOKENS for entries in held for row in rows)

    def reserve(self, rows: Sequence[int], new_tokens: int) -> None:
        """Makes room for more tokens in these rows, first in the pages that have fallen out of a window."""
        for window, pool in self.pools.items():
            wanted = {row: pool.needed(row, self.lengths[row], new_tokens) for row in rows}
            if (shortfall := pool.shortfall(wanted)) > 0:
                self._grow(window, max(shortfall, pool.size // 2))
            if (width := max((entries.stop for entries in wanted.values()), default=0)) > pool.width:
                self.version += 1
                pool.widen(1 << (width - 1).bit_length())
            pool.assign(wanted)
            pool.upload()

    def advance(self, rows: Sequence[int]) -> None:
        """Counts one more token in each of these rows."""
        for row in rows:
            self.lengths[row] += 1

    def rollback(self, counts: Sequence[int]) -> None:
        """Forgets the last `counts[r]` tokens of each row r. Changes nothing if it raises ValueError."""
        if len(counts) != len(self.lengths):
            raise ValueError(f"counts must have {len(self.lengths)} entries, one for each row, got {len(counts)}")
        for row, count in enumerate(counts):
            limit, cause = self._max_rollback(row)
            if not 0 <= count <= limit:
                raise ValueError(f"row {row} can be rolled back by 0 to {limit} tokens, since {cause}; got {count}")
        for row, count in enumerate(counts):
            self._oldest_states[row] = self._oldest_state(row)
            self.lengths[row] -= count

    def reorder(self, order: Sequence[int]) -> None:
        """Permutes the rows, so that row r is what row `order[r]` was. No page is copied, and no address changes."""
        for each in (self.lengths, self.offsets, self._floors, self._oldest_states):
            each[:] = [each[row] for row in order]
        for pool in self.pools.values():
            pool.reorder(order)
            pool.upload()
        index = self.indices(order)
        for x in self._recurrent():
            x.copy_(x.index_select(1, index))

    def page_index(self, layer: int, slots: Tensor) -> tuple[Tensor, slice, Tensor]:
        """Returns the index into a layer's pages that reads `slots` [rows, T], as [rows, T, kv_heads, width]."""
        return self.page_table(layer).gather(1, slots // PAGE_TOKENS).long(), slice(None), slots % PAGE_TOKENS

    def indices(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device="cpu").to(self.device, non_blocking=True)

    def _recurrent(self) -> list[Tensor]:
        return [*self.tails.values(), *self.states.values()]

    def _allocate(self, layers: dict[int, Tensor], layer: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if layer not in layers:
            layers[layer] = torch.zeros((self.history, len(self.lengths), *shape), dtype=dtype, device=self.device)
            self.version += 1
        return layers[layer]

    def _grow(self, window: int | None, count: int) -> None:
        """Adds pages, one layer at a time to limit peak memory. The cache stays valid if memory runs out."""
        pool, self.version = self.pools[window], self.version + 1
        for layer in [layer for layer in self.pages if self.windows.get(layer) == window]:
            keys, values = (_extended(x[: pool.size], count) for x in self.pages[layer])
            self.pages[layer] = keys, values
        pool.add_pages(count)

    def _oldest_state(self, row: int) -> int:
        return max(self._oldest_states[row], self.lengths[row] - self.history + 1)

    def _max_rollback(self, row: int) -> tuple[int, str]:
        length = self.lengths[row]
        limits = [(length, "that is its length")]
        if self._floors[row]:
            limits.append((length - self._floors[row], "earlier tokens are shared with another row"))
        if self.tails or self.states:
            limits.append((length - self._oldest_state(row), "no older recurrent state is kept"))
        for window, pool in self.pools.items():
            if window is not None and (first := pool.held[row].start * PAGE_TOKENS):
                limits.append((length - first - window + 1, f"older keys have left the window of {window}"))
        return min(limits)


def max_repeats(rows: Sequence[int]) -> int:
    """Returns an upper bound on how often one row occurs in `rows`."""
    return len(rows) - len(set(rows)) + 1


def _extended(pages: Tensor, count: int) -> Tensor:
    extended = pages.new_zeros((len(pages) + count, *pages.shape[1:]))
    extended[: len(pages)] = pages
    return extended
