"""Describes a launch of a compiled Triton kernel by its tensors' addresses, which Triton accepts as pointers."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime.replay.launch_code import STREAM, Address, Apply


def described(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Apply, list[Tensor]]:
    """Returns the launch, and the tensors whose addresses it takes."""
    tensors: list[Tensor] = []
    values, hooks = (*args, *map(kwargs.get, kernel.arg_names[len(args) :])), (None, None, None)
    run, (x, y, z) = compiled.run, (*grid, 1, 1)[:3]
    head = x, y, z, STREAM, compiled.function, compiled.packed_metadata, *hooks
    return Apply(run, (*head, *_with_addresses(values, tensors))), tensors


# A nested function that calls itself is a reference cycle, which would hold the tensors until a garbage collection.
def _with_addresses(value: Any, tensors: list[Tensor]) -> Any:
    """Returns `value` with an address for each tensor in it, and appends those to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Address(len(tensors) - 1)
    if hasattr(value, "block_shape"):
        fields = {name: each for name, each in vars(value).items() if name != "base"}
        return Apply(_descriptor, (type(value), fields, _with_addresses(value.base, tensors)))
    return tuple(_with_addresses(each, tensors) for each in value) if isinstance(value, tuple) else value


def _descriptor(kind: type, fields: Mapping[str, Any], address: int) -> Any:
    descriptor: Any = object.__new__(kind)
    vars(descriptor).update(fields, base=types.SimpleNamespace(data_ptr=address.__int__))
    return descriptor
