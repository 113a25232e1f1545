"""Keeps a traced call right when a rule changes the memory layout of its input."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.call import order_of


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """Returns x with its axes in memory in that order."""
    return x.permute(*order).contiguous().movedim(tuple(range(x.ndim)), tuple(order))


def for_any_layout(function: Any, name: str, given: Any, named: Any, args: Any, is_random: bool) -> Any:
    """Makes a call independent of its input's layout, which rules may change.

    A view becomes a reshape, and an op that depends on the layout first restores it.
    """
    rest = (*given[1:], *named.values())
    reinterprets = name in ("view", "view_as_complex") and all(isinstance(each, torch.dtype) for each in rest)
    if reinterprets or (is_random and name.endswith("_like")):  # a random op fills memory in its order
        return functools.partial(_in_its_order, function, order_of(args[0])), "", given, named
    if name in ("view", "view_as"):
        name = name.replace("view", "reshape")
        return getattr(Tensor, name), name, (given[0], *rest), {}
    return function, name, given, named


def _in_its_order(function: Callable[..., Any], order: Sequence[int], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(in_order(x, order), *args, **kwargs)
