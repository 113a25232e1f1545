"""A pool of pages that rows share by their contents, as in vLLM's automatic prefix caching."""

import hashlib
from array import array
from collections.abc import Sequence

import torch

from megawatt.engines.decode.page_pool import PAGE_TOKENS, BasePool
from megawatt.runtime.arithmetic import next_power_of_two

_MIN_TABLE_WIDTH = 16


def page_keys(tokens: "array[int]") -> list[bytes]:
    """Returns a key for each full page, which stands for its tokens and all before them."""
    keys, key = [], b""
    for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        keys.append(key := hashlib.blake2b(key + tokens[end - PAGE_TOKENS : end].tobytes(), digest_size=16).digest())
    return keys


class PrefixPool(BasePool):
    """A pool in which a page with a key outlives its rows, until it is evicted."""

    def __init__(self, rows: int, kept: int | None, device: torch.device) -> None:
        super().__init__(rows, _MIN_TABLE_WIDTH, device)
        self.kept = kept
        self._entries, self._is_uploaded = torch.zeros_like(self.table, device="cpu").numpy(), True
        self.reset(1)

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def spare(self) -> int:
        return len(self._free) + len(self._idle)

    def reset(self, size: int) -> None:
        """Forgets all keys, and takes another size. No row may hold a page."""
        self.size, self._free, self._users = 1, list[int](), dict[int, int]()
        self._pages, self._keys, self._idle = dict[bytes, int](), dict[int, bytes](), dict[int, None]()
        self.add_pages(size - 1)

    def forget_keys(self) -> None:
        self._free += self._idle
        self._pages, self._keys, self._idle = {}, {}, {}

    def has_prefix(self, keys: Sequence[bytes], pages: int) -> bool:
        return all(keys[entry] in self._pages for entry in self.entries_for(pages * PAGE_TOKENS, 0))

    def known_pages(self, keys: Sequence[bytes]) -> int:
        """Returns how many of the first keys have a page."""
        return next((index for index, key in enumerate(keys) if key not in self._pages), len(keys))

    def share(self, row: int, keys: Sequence[bytes], pages: int) -> None:
        """Gives an empty row what it needs of a prefix that the pool has."""
        self._hold(row, entries := self.entries_for(pages * PAGE_TOKENS, 0))
        for entry in entries:
            self._entries[row, entry] = page = self._pages[keys[entry]]
            self._users[page] = self._users.get(page, 0) + 1
            self._idle.pop(page, None)

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        """Lets other rows find this row's first pages by these keys."""
        for entry in range(self.held[row].start, min(self.held[row].stop, len(keys))):
            if keys[entry] not in self._pages and (page := int(self._entries[row, entry])) not in self._keys:
                self._pages[keys[entry]], self._keys[page] = page, keys[entry]

    def trim(self, row: int, first: int) -> None:
        """Releases a row's pages before an entry, the last first, so that a prefix is evicted from its end."""
        held = self.held[row]
        for entry in reversed(range(held.start, min(first, held.stop))):
            page, self._entries[row, entry], self._is_uploaded = int(self._entries[row, entry]), 0, False
            if users := self._users.pop(page) - 1:
                self._users[page] = users
            elif page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        self.held[row] = range(max(first, held.start), held.stop) if first < held.stop else range(0)

    def extend(self, row: int, entries: range) -> None:
        """Gives a row new pages for those of these entries that lie past its own."""
        first = max(entries.start, self.held[row].stop)
        self._hold(row, entries)
        for entry in range(first, entries.stop):
            self._entries[row, entry] = page = self._free.pop() if self._free else self._evicted()
            self._users[page] = 1

    def upload(self) -> bool:
        """Brings the table on the device up to date. Returns whether its address has changed."""
        if is_new := self.table.shape != self._entries.shape:
            self.table = self.table.new_empty(self._entries.shape)
        if not self._is_uploaded:
            entries = torch.from_numpy(self._entries)  # a large copy from pageable memory would wait for the device
            self.table.copy_(entries.pin_memory() if self.table.is_cuda else entries, non_blocking=True)
            self._is_uploaded = True
        return is_new

    def _hold(self, row: int, entries: range) -> None:
        self.held[row], self._is_uploaded = entries, False
        if entries.stop > (width := self._entries.shape[1]):
            extra = next_power_of_two(entries.stop) - width
            self._entries = torch.nn.functional.pad(torch.from_numpy(self._entries), (0, extra)).numpy()

    def _evicted(self) -> int:
        page = next(iter(self._idle))
        del self._idle[page], self._pages[self._keys.pop(page)]
        return page
