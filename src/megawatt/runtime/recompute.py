"""Selective recomputation: a backward rebuilds a tensor from others that are saved anyway, instead of saving it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.modes import checkpointing
from megawatt.runtime.notes import TensorNotes


class Recipe(NamedTuple):
    """`make(*sources)` recomputes a tensor."""

    make: Callable[..., Tensor]
    sources: tuple[Tensor | None, ...]


# The recomputed tensor's index, the number of kept tensors, and the recipe's function.
RecomputeInfo = tuple[int, int, Callable[..., Tensor]]

_recipes = TensorNotes[Recipe]()


def offer(tensor: Tensor, recipe: Recipe) -> None:
    if tensor.requires_grad:
        _recipes.put(tensor, recipe, recipe.sources)


def pack(kept: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], RecomputeInfo | None]:
    """Returns the tensors to save in place of `kept`, and what `unpack` needs to restore it."""
    for index, tensor in enumerate(kept):
        if (recipe := _recipes.get(tensor)) is not None and not checkpointing():
            return (*kept[:index], None, *kept[index + 1 :], *recipe.sources), (index, len(kept), recipe.make)
    return kept, None


def unpack(saved: Sequence[Tensor | None], info: RecomputeInfo | None) -> Sequence[Tensor | None]:
    if info is None:
        return saved
    index, count, make = info
    return *saved[:index], make(*saved[count:]), *saved[index + 1 : count]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
