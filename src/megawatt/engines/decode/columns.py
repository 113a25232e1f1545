"""A step's columns. A row that is repeated in adjacent columns takes consecutive slots, as a draft's tokens do."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache

MAX_POSITIONS = 8  # of one row, that a step of the megakernel takes at once


class Places(NamedTuple):
    """The place of each column's token: its slot, which counts the row's earlier tokens, and its RoPE position."""

    rows: list[int]
    slots: list[int]
    positions: list[int]

    @classmethod
    def of(cls, cache: DecodeCache, rows: Sequence[int]) -> "Places":
        lengths, offsets = cache.lengths, cache.offsets
        slots = [lengths[row] for row in rows]
        if (distinct := len(set(rows))) < len(rows):
            slots = [lengths[row] + at for row, run in itertools.groupby(rows) for at, _ in enumerate(run)]
            if sum(1 for _ in itertools.groupby(rows)) > distinct:
                raise ValueError(f"the columns of a row must be adjacent, got rows {list(rows)}")
        return cls(list(rows), slots, [slot + offsets[row] for row, slot in zip(rows, slots, strict=True)])

    @property
    def repeats_a_row(self) -> bool:
        return len(set(self.rows)) < len(self.rows)


def step_in_parts(
    step: Callable[[Tensor, Places, Tensor | None], Tensor],
    width: int,
    tokens: Tensor,
    places: Places,
    running: Tensor | None,
) -> Tensor:
    """Runs a step as several, each of at most `width` columns of one row."""
    if len(tokens) <= width and places.rows[0] == places.rows[-1]:
        return step(tokens, places, running)
    logits, first = [], 0
    for _, run in itertools.groupby(places.rows):
        end = first + len(list(run))
        for part in (slice(start, min(start + width, end)) for start in range(first, end, width)):
            flags = None if running is None else running[part]
            logits.append(step(tokens[part], Places(*(x[part] for x in places)), flags).clone())
        first = end
    return torch.cat(logits)
