"""The KV cache of continuous batching: rows come and go, share prefixes, and take memory as they need it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from megawatt.engines.decode.cache import PAGE_TOKENS, DecodeCache
from megawatt.engines.decode.prefix_pool import PrefixPool

_MIN_BYTES, _MIN_PAGES = 256 << 20, 256  # it starts at the lesser, since each growth costs new CUDA graphs


class BatchCache(DecodeCache):
    """A paged KV cache whose rows are opened and closed one by one. Its layers must have run once.

    The first `spare_rows` rows stay empty, for the columns that pad a step.
    """

    pools: dict[int | None, Any]

    def __init__(self, rows: int, spare_rows: int, device: torch.device, windows: Mapping[int, int]) -> None:
        super().__init__(total := rows + spare_rows, device, windows)
        self.pools = {window: PrefixPool(total, pool.kept, device) for window, pool in self.pools.items()}
        self.free_rows = list(range(total - 1, spare_rows - 1, -1))
        self.max_pages = sys.maxsize  # that rows may hold, in each pool
        self.memory_share = 1.0  # of what is free on the device or its own
        self._max_bytes, self._asked_bytes, self._room = sys.maxsize, 0, [0] * total
        self._dropped: dict[int, list[tuple[int, torch.Size, torch.dtype]]] = {}  # by layer: addresses and layouts

    @property
    def max_length(self) -> int:
        """Returns the most tokens that one row could hold now."""
        return min(self.max_pages, self._budget() // max(self._page_bytes(None), 1)) * PAGE_TOKENS

    @property
    def free_share(self) -> float:
        """Returns the fraction of the cache's largest known capacity that no row holds."""
        used = self._bytes_of({window: pool.used for window, pool in self.pools.items()})
        return 1 - max(used / self._max_bytes, self.pools[None].used / self.max_pages)

    def cached_pages(self, keys: Sequence[bytes]) -> int:
        """Returns the most pages of a prefix for which every layer still has what the next token would see."""
        pools, known = self.pools.values(), self.pools[None].known_pages(keys)
        return next(pages for pages in range(known, -1, -1) if all(pool.has_prefix(keys, pages) for pool in pools))

    def open(self, keys: Sequence[bytes], pages: int) -> int:
        """Returns a row that begins with some cached pages."""
        row = self.free_rows.pop()
        for pool in self.pools.values():
            pool.share(row, keys, pages)
        self.lengths[row] = self._room[row] = pages * PAGE_TOKENS
        return row

    def close(self, row: int) -> None:
        for pool in self.pools.values():
            pool.trim(row, sys.maxsize)
        self.lengths[row] = self._room[row] = 0
        self.free_rows.append(row)

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        for pool in self.pools.values():
            pool.publish(row, keys)

    def forget_prefixes(self) -> None:
        for pool in self.pools.values():
            pool.forget_keys()

    def make_room(self, row: int, new_tokens: int) -> bool:
        """Returns whether a row can now take more tokens."""
        if self.lengths[row] + new_tokens <= self._room[row]:
            return True
        wanted = {window: pool.entries_for(self.lengths[row], new_tokens) for window, pool in self.pools.items()}
        for window, pool in self.pools.items():
            pool.trim(row, wanted[window].start)
            count = len(wanted[window]) - len(pool.held[row])
            if pool.used + count > self.max_pages or (count > pool.spare and not self._add(window, count - pool.spare)):
                return False
        for window, pool in self.pools.items():
            pool.extend(row, wanted[window])
        self._room[row] = wanted[None].stop * PAGE_TOKENS
        return True

    def reserve(self, rows: Sequence[int], new_tokens: int) -> None:
        """Sends the tables to the device. `make_room` has given the rows their pages."""
        self.version += sum(pool.upload() for pool in self.pools.values())

    def expect(self, pages: int, rows: int, chunk_tokens: int) -> None:
        """Grows the pools in one go, within the budget, for rows that need `pages` pages of full attention."""
        wanted, least = {}, min(_MIN_BYTES // max(sum(map(self._page_bytes, self.pools)), 1), _MIN_PAGES)
        for window, pool in self.pools.items():
            in_windows = (rows * ((pool.kept or 0) + 2 * PAGE_TOKENS) + chunk_tokens) // PAGE_TOKENS
            count = pages if window is None else min(pages, in_windows)
            wanted[window] = min(max(pool.used + count, least), self.max_pages) + 1
        if not self._dropped and all(wanted[window] <= pool.size for window, pool in self.pools.items()):
            return
        scale = min(self._budget() / max(self._bytes_of(wanted), 1), 1)
        wanted = {window: max(int(size * scale), 1) for window, size in wanted.items()}
        if self._dropped:
            self._allocate_again(wanted)
        for window, pool in self.pools.items():
            if wanted[window] > pool.size:
                self._add(window, wanted[window] - pool.size)

    def drop_pages(self) -> int:
        """Frees the memory of a cache that has no open row, until `expect`. Returns its size."""
        nbytes = self.nbytes
        self._asked_bytes = nbytes or self._asked_bytes
        self._dropped |= {at: [(x.data_ptr(), x.shape, x.dtype) for x in pair] for at, pair in self.pages.items()}
        self.pages = {}
        self.forget_prefixes()
        return nbytes

    def limit_to_less(self) -> bool:
        """Drops the pages, and lowers the memory limit by a third unless it is small. Returns whether it fell."""
        self.drop_pages()
        if is_large := self._asked_bytes > _MIN_BYTES:
            self._max_bytes = self._asked_bytes = self._asked_bytes * 2 // 3
        return is_large

    def lift_limit(self) -> None:
        self._max_bytes = sys.maxsize

    def _page_bytes(self, window: int | None) -> int:
        layouts = self._dropped or {at: [(0, x.shape, x.dtype) for x in pair] for at, pair in self.pages.items()}
        pairs = (pair for layer, pair in layouts.items() if self.windows.get(layer) == window)
        return sum(shape[1:].numel() * dtype.itemsize for pair in pairs for _, shape, dtype in pair)

    def _bytes_of(self, sizes: Mapping[int | None, int]) -> int:
        return sum(size * self._page_bytes(window) for window, size in sizes.items())

    def _budget(self) -> int:
        if self.device.type != "cuda":
            return self._max_bytes
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + cached
        return min(int((free + self.nbytes) * self.memory_share), self._max_bytes)

    def _add(self, window: int | None, count: int) -> bool:
        """Adds at least `count` pages, and doubles the pool if it may. Returns False if there is no memory for that."""
        size, nbytes = self.pools[window].size, self.nbytes
        fitting = (self._budget() - nbytes) // max(self._page_bytes(window), 1)
        if count <= fitting:
            try:
                self._grow(window, min(max(count, size), fitting, self.max_pages + 1 - size))
                return True
            except torch.OutOfMemoryError:
                fitting = 0
        self._max_bytes = max(nbytes + max(fitting, 0) * self._page_bytes(window), 1)
        return False

    def _allocate_again(self, wanted: dict[int | None, int]) -> None:
        """Allocates the dropped pages again, in their old sizes if those suit.

        PyTorch then tends to return the same addresses, so the CUDA graphs stay valid.
        """
        sizes = {window: pool.size for window, pool in self.pools.items()}
        if self._bytes_of(sizes) > self._budget() or not all(n <= sizes[at] <= 2 * n for at, n in wanted.items()):
            sizes = wanted
        self._asked_bytes = self._bytes_of(sizes)
        pages = {
            layer: [
                torch.empty((sizes[self.windows.get(layer)], *shape[1:]), dtype=dtype, device=self.device)
                for _, shape, dtype in pair
            ]
            for layer, pair in self._dropped.items()
        }
        found = {(x.data_ptr(), x.shape, x.dtype): x for pair in pages.values() for x in pair}
        if all(layout in found for pair in self._dropped.values() for layout in pair):
            pages = {layer: [found[layout] for layout in pair] for layer, pair in self._dropped.items()}
        else:
            self.version += 1
        self.pages, self._dropped = {layer: (keys, values) for layer, (keys, values) in pages.items()}, {}
        for window, pool in self.pools.items():
            pool.reset(sizes[window])
