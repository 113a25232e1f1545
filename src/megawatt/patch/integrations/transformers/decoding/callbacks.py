"""Tells what the caller's code could touch when it runs between our steps, from the names in its bytecode."""

import gc
import logging
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from megawatt.graph.origin import bindings_of, is_installed, is_users, with_inner_code

_MAX_OBJECTS = 5000
_REFLECTION = frozenset({"getattr", "setattr", "vars", "__dict__", "globals", "eval", "exec", "modules"})


class Reach(NamedTuple):
    model: bool = False  # any module, parameter or config
    cache: bool = False


def reach_of(callbacks: Sequence[Any]) -> Reach:
    """Returns whether the callbacks could touch the model or the cache. In doubt, it says that they could.

    An attribute of an object of the user's counts only if some code that is reached names it.
    """
    if not callbacks:
        return Reach()
    from transformers import Cache, PreTrainedConfig, PreTrainedTokenizerBase

    search, reach = _Search(callbacks), Reach()
    for value in search.pending:
        if isinstance(value, nn.Module | nn.Parameter | PreTrainedConfig):
            reach = reach._replace(model=True)
        elif isinstance(value, Cache):
            reach = reach._replace(cache=True)
        elif len(search.pending) > _MAX_OBJECTS:
            return Reach(True, True)
        elif not isinstance(value, Tensor | PreTrainedTokenizerBase | logging.Logger):
            search.expand(value)
    return reach


class _Search:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.pending, self._seen, self._names = list[Any](), set[int](), {"put", "end"}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._add(roots)

    def expand(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._add([value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)])
            for code in with_inner_code(value.__code__) if is_users(value) else ():
                self._name(code.co_names)
                self._add(space.get(name) for space, name in bindings_of(code, value.__globals__))
        elif isinstance(value, types.ModuleType):
            self._add_when_named({} if is_installed(value) else vars(value))
        elif isinstance(value, type):
            for base in filter(_is_users_class, value.__mro__):
                self._add_when_named(vars(base))
        elif hasattr(value, "__dict__") and all(map(_is_users_class, type(value).__mro__[:1])):
            self._add([type(value), *(gc.get_referents(value) if isinstance(value, dict | list | tuple) else ())])
            self._add_when_named(vars(value))
        else:
            self._add(gc.get_referents(value))

    def _add(self, values: Iterable[Any]) -> None:
        for value in filter(gc.is_tracked, values):  # the others hold only numbers and strings
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self.pending.append(value)

    def _add_when_named(self, attributes: Any) -> None:
        for name, value in list(attributes.items()):
            is_implicit = name.startswith("__") and name not in ("__init__", "__builtins__")
            if is_implicit or name in self._names or not self._names.isdisjoint(_REFLECTION):
                self._add([value])
            else:
                self._unnamed[name].append(value)

    def _name(self, names: Iterable[str]) -> None:
        self._names.update(names)
        for name in names if self._names.isdisjoint(_REFLECTION) else list(self._unnamed):
            self._add(self._unnamed.pop(name, ()))


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or not is_installed(module)
