"""A launch of a compiled Triton kernel, with its tensors left open."""

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime.replay.plan import Bind

Maker = Callable[[Sequence[int]], Any]  # of an argument, from the addresses


def opened(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Bind, list[Tensor]]:
    """Returns the arguments of `Recorder.launched`."""
    tensors: list[Tensor] = []
    values, hooks = (*args, *map(named.get, kernel.arg_names[len(args) :])), (None, None, None)
    run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
    make = _maker((compiled.function, compiled.packed_metadata, *hooks, *values), tensors)

    def bind(addresses: Sequence[int]) -> Callable[[int], None]:
        assert make is not None
        rest = make(addresses)
        return lambda stream: run(x, y, z, stream, *rest)

    return bind, tensors


def _maker(value: Any, tensors: list[Tensor]) -> Maker | None:
    """Returns None for an argument that holds no tensor. Triton takes an integer for a pointer."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return operator.itemgetter(len(tensors) - 1)
    if not isinstance(value, tuple):
        return _descriptor_maker(value, tensors) if hasattr(value, "block_shape") else None
    makers = {at: maker for at, part in enumerate(value) if (maker := _maker(part, tensors)) is not None}
    constants = [None if at in makers else part for at, part in enumerate(value)]
    finish = getattr(value, "_make", tuple)

    def make(addresses: Sequence[int]) -> Any:
        items = constants.copy()
        for at, maker in makers.items():
            items[at] = maker(addresses)
        return finish(items)

    return make if makers else None


def _descriptor_maker(descriptor: Any, tensors: list[Tensor]) -> Maker:
    at, fields = len(tensors), {name: value for name, value in vars(descriptor).items() if name != "base"}
    tensors.append(descriptor.base)
    kind = type(descriptor)

    def make(addresses: Sequence[int]) -> Any:
        made = object.__new__(kind)
        vars(made).update(fields, base=types.SimpleNamespace(data_ptr=addresses[at].__int__))
        return made

    return make
