"""Tensors that a backward makes again, from what is saved anyway, so that they need not be saved themselves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.modes import checkpointing
from megawatt.runtime.notes import TensorNotes


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor | None, ...]


_recipes = TensorNotes[Recipe]()


def offer(tensor: Tensor, recipe: Recipe) -> None:
    if tensor.requires_grad:
        _recipes.put(tensor, recipe, recipe.sources)


def pack(kept: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], Any]:
    """What to save in the place of `kept`, and what `unpack` needs beside it."""
    for index, tensor in enumerate(kept):
        if (recipe := _recipes.get(tensor)) is not None and not checkpointing():
            return (*kept[:index], None, *kept[index + 1 :], *recipe.sources), (index, len(kept), recipe.make)
    return kept, None


def unpack(saved: Sequence[Tensor | None], note: Any) -> Sequence[Tensor | None]:
    if note is None:
        return saved
    index, count, make = note
    return *saved[:index], make(*saved[count:]), *saved[index + 1 : count]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
