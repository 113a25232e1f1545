"""Assigns pages to rows, for all layers that have one window size."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch

from megawatt.runtime.arithmetic import ceil_div

PAGE_TOKENS = 64
_MIN_TABLE_WIDTH = 8


class BasePool:
    """A page table and a free list. Row r holds the pages at entries `held[r]` of `table[r]`, whose others are 0.

    Page 0 belongs to no row. It takes the writes that must go nowhere, such as those of padding.
    """

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.kept: int | None = None  # how many of a row's last tokens must stay, or None for all
        self.held = [range(0)] * rows
        self.table = torch.zeros((rows, width), dtype=torch.int32, device=device)
        self.size, self._free = 1, list[int]()

    def entries_for(self, length: int, new_tokens: int) -> range:
        """Returns the entries that a row of this length must hold to take `new_tokens` more."""
        first = 0 if self.kept is None else max(length - self.kept, 0) // PAGE_TOKENS
        return range(first, ceil_div(length + new_tokens, PAGE_TOKENS))

    def add_pages(self, count: int) -> None:
        self._free[:0] = range(self.size + count - 1, self.size - 1, -1)
        self.size += count


class PagePool(BasePool):
    """A pool in which several rows may hold a page that is full. It is free when the last has released it."""

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__(rows, _MIN_TABLE_WIDTH, device)
        self.width = _MIN_TABLE_WIDTH
        self._extra_holders = Counter[int]()  # of each shared page
        self._entries = array("i", bytes(4 * rows * self.width))  # the table, on the host

    def needed(self, row: int, length: int, new_tokens: int) -> range:
        """Returns the entries that a row must hold to take `new_tokens` more, with any that it has reserved."""
        entries, held = self.entries_for(length, new_tokens), self.held[row]
        return range(max(entries.start, held.start), max(entries.stop, held.stop))

    def shortfall(self, wanted: dict[int, range]) -> int:
        """Returns how many pages must be added before `assign`."""
        count = sum(len(entries) - len(self.held[row]) for row, entries in wanted.items()) - len(self._free)
        if self._extra_holders:
            dropped = Counter(map(self._entries.__getitem__, self._dropped(wanted)))
            count += (dropped & self._extra_holders).total()
        return count

    def widen(self, width: int) -> None:
        self.table = self.table.new_zeros((len(self.held), width))
        extra = array("i", bytes(4 * (width - self.width)))
        self._entries, self.width = _joined(self._line(row) + extra for row in range(len(self.held))), width

    def assign(self, wanted: dict[int, range]) -> None:
        """Makes each row hold just these entries. Those that it already holds keep their pages."""
        for index in self._dropped(wanted):
            page, self._entries[index] = self._entries[index], 0
            if page not in self._extra_holders:
                self._free.append(page)
            elif (holders := self._extra_holders.pop(page)) > 1:
                self._extra_holders[page] = holders - 1
        for row, entries in wanted.items():
            for index in _without(entries, self.held[row], row * self.width):
                self._entries[index] = self._free.pop()
            self.held[row] = entries

    def share(self, sources: Mapping[int, int], lengths: Sequence[int]) -> None:
        """Makes each of some empty rows hold the full pages of its source."""
        for row, source in sources.items():
            self.held[row] = range(self.held[source].start, lengths[source] // PAGE_TOKENS)
            for entry in self.held[row]:
                self._entries[row * self.width + entry] = page = self.page(source, entry)
                self._extra_holders[page] += 1

    def page(self, row: int, entry: int) -> int:
        return self._entries[row * self.width + entry]

    def reorder(self, order: Sequence[int]) -> None:
        self.held, self._entries = [self.held[row] for row in order], _joined(map(self._line, order))

    def upload(self) -> None:
        # The driver has read pageable memory by the time that the call returns, so the host may go on writing to it.
        self.table.copy_(torch.frombuffer(self._entries, dtype=torch.int32).view_as(self.table), non_blocking=True)

    def _dropped(self, wanted: dict[int, range]) -> list[int]:
        return [at for row, entries in wanted.items() for at in _without(self.held[row], entries, row * self.width)]

    def _line(self, row: int) -> "array[int]":
        return self._entries[row * self.width : (row + 1) * self.width]


def _joined(lines: Iterable["array[int]"]) -> "array[int]":
    return array("i", b"".join(lines))


def _without(a: range, b: range, offset: int) -> list[int]:
    """Returns the members of `a` that are not in `b`, plus `offset`."""
    return [offset + x for x in (*range(a.start, min(a.stop, b.start)), *range(max(a.start, b.stop), a.stop))]
