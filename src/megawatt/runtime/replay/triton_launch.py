"""Turns a launch of a compiled Triton kernel into a function of its tensors' addresses."""

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime.replay.plan import Bind

Maker = Callable[[Sequence[int]], Any]  # builds one kernel argument from the addresses


def make_binder(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Bind, list[Tensor]]:
    """Returns a function that binds the launch to new addresses, and the tensors whose addresses it takes."""
    tensors: list[Tensor] = []
    values, hooks = (*args, *map(kwargs.get, kernel.arg_names[len(args) :])), (None, None, None)
    run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
    make = _maker((compiled.function, compiled.packed_metadata, *hooks, *values), tensors)

    def bind(addresses: Sequence[int]) -> Callable[[int], None]:
        assert make is not None
        rest = make(addresses)
        return lambda stream: run(x, y, z, stream, *rest)

    return bind, tensors


def _maker(value: Any, tensors: list[Tensor]) -> Maker | None:
    """Returns a maker of `value`, or None if it holds no tensor. Triton accepts an integer as a pointer."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return operator.itemgetter(len(tensors) - 1)
    if not isinstance(value, tuple):
        return _descriptor_maker(value, tensors) if hasattr(value, "block_shape") else None
    makers = {index: maker for index, part in enumerate(value) if (maker := _maker(part, tensors)) is not None}
    constants = [None if index in makers else part for index, part in enumerate(value)]
    finish = getattr(value, "_make", tuple)

    def make(addresses: Sequence[int]) -> Any:
        items = constants.copy()
        for index, maker in makers.items():
            items[index] = maker(addresses)
        return finish(items)

    return make if makers else None


def _descriptor_maker(descriptor: Any, tensors: list[Tensor]) -> Maker:
    index, fields = len(tensors), {name: value for name, value in vars(descriptor).items() if name != "base"}
    tensors.append(descriptor.base)
    kind = type(descriptor)

    def make(addresses: Sequence[int]) -> Any:
        copy = object.__new__(kind)
        vars(copy).update(fields, base=types.SimpleNamespace(data_ptr=addresses[index].__int__))
        return copy

    return make
