"""Selective recomputation: a backward rebuilds a tensor from others that are kept anyway, instead of saving it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.modes import checkpointing
from megawatt.runtime.notes import TensorNotes
from megawatt.runtime.private import base_of


class Recipe(NamedTuple):
    """A way to recompute a tensor, as `make(*sources)`."""

    make: Callable[..., Tensor]
    sources: tuple[Tensor | None, ...]


class _Omitted(NamedTuple):
    at: int  # among the kept tensors
    make: Callable[..., Tensor]
    sources: slice  # of the saved tensors
    view: tuple[Any, ...] | None = None  # the arguments of `as_strided`, for a view of what `make` returns


# The number of kept tensors, and those of them that were not saved.
RecomputeInfo = tuple[int, Sequence[_Omitted]]

_recipes = TensorNotes[Recipe]()
_weights = TensorNotes[Callable[[], Tensor]]()


def offer(tensor: Tensor, recipe: Recipe) -> None:
    """Gives an activation a recipe. Under a checkpoint it is not used, since the activation is recomputed anyway."""
    if tensor.requires_grad:
        _recipes.put(tensor, recipe, recipe.sources)


def offer_weight(weight: Tensor, make: Callable[[], Tensor]) -> None:
    """Gives a temporary weight and its views a recipe, which is used under a checkpoint too.

    `make` holds its own sources, so that a hook which offloads activations does not offload them.
    """
    _weights.put(weight, make)


def is_temporary_weight(tensor: Tensor) -> bool:
    return bool(_weights) and _weights.get(base_of(tensor)) is not None


def pack(kept: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], RecomputeInfo | None]:
    """Returns the tensors to save in place of `kept`, and what `unpack` needs to restore it."""
    saved, omitted = list(kept), []
    for at, x in enumerate(kept):
        if x is None:
            continue
        if _weights and (make := _weights.get(base := base_of(x))) is not None:
            view = None if x is base else (x.shape, x.stride(), x.storage_offset())
            omitted.append(_Omitted(at, make, slice(0), view))
            saved[at] = None
        elif (recipe := _recipes.get(x)) is not None and not checkpointing():
            omitted.append(_Omitted(at, recipe.make, slice(len(saved), len(saved) + len(recipe.sources))))
            saved[at] = None
            saved += recipe.sources
    return saved, (len(kept), omitted) if omitted else None


def unpack(saved: Sequence[Tensor | None], info: RecomputeInfo | None) -> Sequence[Tensor | None]:
    if info is None:
        return saved
    count, omitted = info
    kept, made = list(saved[:count]), dict[Any, Tensor]()
    for at, make, sources, view in omitted:
        if make not in made or saved[sources]:  # the views of one weight share it
            made[make] = make(*saved[sources])
        kept[at] = made[make] if view is None else made[make].as_strided(*view)
    return kept


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
