"""A launch of a compiled Triton kernel, with its tensors left open."""

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime.tapes.tape import Bind, Maker, maker_of


def opened(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Bind, list[Tensor]]:
    """For `Recorder.launched`."""
    tensors: list[Tensor] = []
    values, hooks = (*args, *map(named.get, kernel.arg_names[len(args) :])), (None, None, None)
    run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
    whole = compiled.function, compiled.packed_metadata, *hooks, *values
    make = maker_of(whole, lambda value: _pointer_maker(value, tensors))

    def bind(addresses: Sequence[int]) -> Callable[[int], None]:
        assert make is not None
        rest = make(addresses)
        return lambda stream: run(x, y, z, stream, *rest)

    return bind, tensors


def _pointer_maker(value: Any, tensors: list[Tensor]) -> Maker | None:
    """Triton takes an integer for a pointer."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return operator.itemgetter(len(tensors) - 1)
    return _descriptor_maker(value, tensors) if hasattr(value, "block_shape") else None


def _descriptor_maker(descriptor: Any, tensors: list[Tensor]) -> Maker:
    at, fields = len(tensors), {name: value for name, value in vars(descriptor).items() if name != "base"}
    tensors.append(descriptor.base)
    kind = type(descriptor)

    def make(addresses: Sequence[int]) -> Any:
        made = object.__new__(kind)
        vars(made).update(fields, base=types.SimpleNamespace(data_ptr=addresses[at].__int__))
        return made

    return make
