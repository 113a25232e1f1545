"""The test of whether a guarded value is still the same."""

import functools
import math
import operator
from typing import Any

from megawatt.graph.origin import is_library_hook
from megawatt.graph.proxy import target_of


def are_same(now: list[Any], known: list[Any]) -> bool:
    return len(now) == len(known) and (all(map(operator.is_, now, known)) or all(map(is_same, now, known)))


def is_same(now: Any, known: Any) -> bool:
    """Returns whether two values are identical, or equal up to rounding.

    A LoRA's scale is multiplied for a call and divided again, and a trainer rebuilds some settings in each step.
    """
    now, known = target_of(now), target_of(known)
    if now is known or type(now) is not type(known):
        return now is known
    if is_library_hook(now) and is_library_hook(known):  # as offloading makes anew after each image
        return True
    if type(now) is functools.partial:
        return is_same(*((each.func, each.args, each.keywords) for each in (now, known)))
    if type(now) in (tuple, list, dict):
        return are_same(contents_of(now), contents_of(known))
    return math.isclose(now, known, rel_tol=1e-12) if type(now) is float else type(now) in (int, str) and now == known


def contents_of(container: Any) -> list[Any]:
    """Returns a container's items, or a dict's keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
