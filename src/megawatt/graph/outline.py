"""Describes what a guard holds in a form that is equal for modules which differ only in their tensors' values."""

import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from megawatt.graph.guard import CONTAINERS, IMMUTABLE, METADATA, Guard, cell_contents
from megawatt.graph.origin import is_hook_registry, is_library_hook
from megawatt.graph.proxy import target_of
from megawatt.runtime.private import no_subclass_functions


class Outline:
    """The guarded state, by value. A trace under one guard holds under any other whose outline has the same `key`.

    An object is given by its contents where the guard sees them, by a number when it is met again, so that aliases
    agree too, and otherwise by its identity.
    """

    def __init__(self, guard: Guard) -> None:
        self._guarded = set(map(id, guard.containers()))
        self._met: dict[int, tuple[int, Any]] = {}  # by id; the object is kept so that its id is not reused
        self._by_identity: list[Any] = []  # likewise, for as long as the key is in use
        with no_subclass_functions():
            # The names decide how far a guard reaches, and a trace for another shape may have met more.
            state = frozenset(guard.names), self._describe(guard.root), *map(self._describe_read, guard.reads())
            self.key: Hashable = *state, *map(self._describe, guard.tensors())  # a trace knows them by index
        self._met.clear()

    def _describe_read(self, read: tuple[Any, ...]) -> Hashable:
        *call, value = read
        return *map(self._describe_argument, call), self._describe(value)

    def _describe_argument(self, x: Any) -> Any:
        is_namespace = type(x) is dict and id(x) not in self._guarded  # of which only the value that was read counts
        return self._identity(x) if is_namespace else self._describe(x)

    def _describe(self, x: Any) -> Any:
        if type(x) is str or x is None:
            return x
        if type(x) in CONTAINERS and not x:  # as most of a module's are
            return type(x)
        x = target_of(x)
        if isinstance(x, IMMUTABLE):
            return type(x), repr(x)  # 0.0 equals -0.0
        if (parts := _parts_of(x)) is not None:
            return type(x), *map(self._describe, parts)
        if id(x) in self._met:
            return self._met[id(x)][0]
        self._met[id(x)] = len(self._met), x
        if isinstance(x, Tensor):
            return METADATA(x), self._describe(vars(x))
        if isinstance(x, types.FunctionType):
            state = x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)
            return self._identity(x.__code__), self._identity(x.__globals__), self._describe(state)
        if _is_outside_traces(x):
            return type(x)
        attributes = getattr(x, "__dict__", None)
        if id(attributes) in self._guarded or type(x) in CONTAINERS:
            return type(x), self._describe(attributes or None), *map(self._describe, self._items_of(x))
        return self._identity(x)

    def _items_of(self, x: Any) -> Iterable[Any]:
        if not isinstance(x, dict):
            return x if isinstance(x, CONTAINERS) else ()
        if id(x) not in self._guarded:
            return x.items()
        return [(key, self._without_unread_text(value)) for key, value in x.items()]

    def _without_unread_text(self, value: Any) -> Any:
        """Blanks the strings of a dict that no code has named. PEFT keeps each layer's path in one."""
        if type(value) is not dict or id(value) in self._guarded:
            return value
        return {key: "" if type(item) is str else item for key, item in value.items()}

    def _identity(self, x: Any) -> Hashable:
        self._by_identity.append(x)
        return id, id(x)


def _parts_of(x: Any) -> Sequence[Any] | None:
    """Returns the parts of a value that is no more than those."""
    if isinstance(x, tuple) and not getattr(x, "__dict__", None):
        return x
    if type(x) is functools.partial and not is_library_hook(x):
        return x.func, x.args, x.keywords
    if type(x) is types.CellType:
        return (cell_contents(x),)
    return (x.__func__, x.__self__) if type(x) is types.MethodType else None


def _is_outside_traces(x: Any) -> bool:
    """Returns whether this is a patch or a hook, whose state does not change what a trace computes."""
    is_ours = type(x).__module__.startswith("megawatt.") and not isinstance(x, nn.Module)
    return is_ours or is_library_hook(x) or is_hook_registry(x)
