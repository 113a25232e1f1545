"""Runs equal prompts once, as several samples for one prompt have them, and lets their rows share its pages."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.prompts import Padding

_MIN_SAVED_TOKENS = 64  # fewer cost less to compute than their pages do to copy

Prefill = Callable[[Tensor, list[int]], tuple[Tensor, Padding]]


def prefill_once_each(
    prefill: Prefill, cache: DecodeCache, prompt: Tensor, starts: list[int], keys: Sequence[Hashable], room: int
) -> tuple[Tensor, Padding]:
    """Prefills each distinct prompt once, and forks its row for the repeats.

    Rows with equal `keys` have equal prompts. `prefill` begins as many of the cache's first rows as it is given.
    """
    first_rows: dict[Hashable, int] = {}
    repeats = [row for row, key in enumerate(keys) if first_rows.setdefault(key, row) != row]
    if len(repeats) * prompt.shape[1] < _MIN_SAVED_TOKENS:
        return prefill(prompt, starts)
    distinct = list(first_rows.values())
    places = {row: place for place, row in enumerate(distinct + repeats)}
    sources = [places[first_rows[key]] for key in keys]
    with torch.inference_mode(False):
        cache.begin(dict.fromkeys(range(len(distinct), len(keys)), 0), 0)
        logits, padding = prefill(prompt[cache.indices(distinct)], [starts[row] for row in distinct])
        cache.fork({places[row]: sources[row] for row in repeats}, max(room, 1))
        cache.reorder([places[row] for row in range(len(keys))])
    index = cache.indices(sources)
    return logits[index], {layer: (k[index], v[index]) for layer, (k, v) in padding.items()}
