"""Datasets of random words, and a tokenizer that makes one token of each word."""

import importlib
import random
from collections.abc import Mapping
from typing import Any

from megawatt.harness import models

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_MAX_DRAWS = 10_000


def word_tokenizer(vocab_size: int) -> Any:
    tokenizers = importlib.import_module("tokenizers")
    words = [*_SPECIAL.values(), *(f"w{index}" for index in range(vocab_size - len(_SPECIAL)))]
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, _SPECIAL["pad_token"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return models.transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL)


def random_lengths(
    columns: Mapping[str, tuple[int, int]], batch: int, batches: int, generator: random.Random | None = None
) -> list[list[dict[str, int]]]:
    """Returns each column's length in each row of each batch. No two batches pad to the same length.

    `columns` gives each column's min and max number of words.
    """
    generator, by_length = generator or random.Random(0), dict[int, list[dict[str, int]]]()
    for _ in range(_MAX_DRAWS):
        rows = [{name: generator.randint(*bounds) for name, bounds in columns.items()} for _ in range(batch)]
        by_length.setdefault(max(map(_sequence_length, rows)), rows)
        if len(by_length) == batches:
            return list(by_length.values())
    raise ValueError(f"columns of {dict(columns)} words do not give {batches} batches of different lengths")


def random_rows(
    columns: Mapping[str, tuple[int, int]], batch: int, batches: int, vocab_size: int
) -> list[dict[str, str]]:
    """Returns the rows of consecutive batches, as text of the lengths that `random_lengths` draws."""
    generator = random.Random(0)

    def text(length: int) -> str:
        return "".join(f" w{index}" for index in generator.choices(range(vocab_size - len(_SPECIAL)), k=length))

    lengths = random_lengths(columns, batch, batches, generator)
    return [{name: text(length) for name, length in row.items()} for rows in lengths for row in rows]


def _sequence_length(row: Mapping[str, int]) -> int:
    """Returns the length of a row's longest sequence, which is the prompt followed by one other column."""
    return row.get("prompt", 0) + max((length for name, length in row.items() if name != "prompt"), default=0)
