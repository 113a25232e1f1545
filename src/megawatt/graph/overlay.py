"""Runs a function's own code with a few of its globals replaced, and leaves the function and its module as they are."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from megawatt.graph.proxy import Proxy


class _Overlay(dict[str, Any], Proxy):
    """Globals in which any other name is looked up in the module on each use, so that they cannot go stale."""

    def __init__(self, target: dict[str, Any], replacements: Mapping[str, Any]) -> None:
        # The interpreter reads these without calling `__missing__`.
        super().__init__({name: value for name, value in target.items() if name.startswith("__")}, **replacements)
        self.target = target

    def __missing__(self, name: str) -> Any:
        return self.target[name]


def with_globals(function: Any, replacements: Mapping[str, Any], copies: bool = False) -> Callable[..., Any] | None:
    """Returns the function, within its decorators, with other globals. It is None if a decorator hides it.

    With `copies`, the rest are those of now, in a plain dict. Dynamo needs that, and would go by its `__name__`.
    """
    if type(function) is not types.FunctionType:
        return None
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        if copies:
            scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(replacements)
        else:
            scope = _Overlay(scope, replacements)
    else:
        holds = [cell == types.CellType(inner) for cell in cells or ()]
        if not any(holds) or (new := with_globals(inner, replacements, copies)) is None:
            return None
        cells = tuple(types.CellType(new) if found else cell for cell, found in zip(cells or (), holds, strict=True))
    result = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
