"""Composite tensors: quantised weights of other libraries, which keep their scales and settings in attributes."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Composite(NamedTuple):
    """The facts that a guard and a tracer need about one class of composite tensor."""

    nested: tuple[str, ...] = ()  # the path of attributes through the objects that hold more of its state
    # For a wrapper, which has no memory of its own: what to trace in the place of F.linear with it as the weight.
    linear: Callable[..., Tensor] | None = None


# By the full name of a class or of one of its bases, so that its library need not be imported.
COMPOSITES: dict[str, Composite] = {}


def composite_of(kind: type) -> Composite | None:
    return _composite_of(kind, len(COMPOSITES))


@functools.lru_cache(256)
def _composite_of(kind: type, _: int) -> Composite | None:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((COMPOSITES[name] for name in names if name in COMPOSITES), None)


class CompositeParts:
    """A live view of a module's composite parameter, whose items are the tensors among its attributes.

    It holds none of them, so a weight that is moved or quantised again is freed.
    """

    def __init__(self, parameters: dict[str, Any], name: str, composite: Composite) -> None:
        self._parameters, self._name, self._nested = parameters, name, composite.nested
        paths = [
            (".".join((*self._nested[:depth], key)), isinstance(value, Tensor))
            for depth, attributes in enumerate(self.dicts())
            for key, value in attributes.items()
            if not (key in self._nested and value is not None)
        ]
        self._read_tensors = _reader([path for path, is_tensor in paths if is_tensor])
        self._read_settings = _reader([path for path, is_tensor in paths if not is_tensor])

    def __iter__(self) -> Iterator[Tensor]:
        try:
            return iter(self._read_tensors(self._parameters[self._name]))
        except (KeyError, AttributeError):  # another kind of weight has taken its place
            return iter(())

    def dicts(self) -> list[dict[str, Any]]:
        """Returns the attributes of the parameter, and of each object that is nested in it."""
        found = [getattr(self._parameters.get(self._name), "__dict__", {})]
        for name in self._nested:
            found.append(getattr(found[-1].get(name), "__dict__", {}))
        return found

    def settings(self) -> tuple[Any, ...]:
        """Returns the attributes that are not tensors, and how many attributes there are."""
        try:
            return *self._read_settings(self._parameters[self._name]), *map(len, self.dicts())
        except (KeyError, AttributeError):
            return ()


def _reader(paths: Sequence[str]) -> Callable[[Any], Iterable[Any]]:
    getters = [operator.attrgetter(path) for path in paths]
    return operator.attrgetter(*paths) if len(paths) > 1 else lambda x: [get(x) for get in getters]
