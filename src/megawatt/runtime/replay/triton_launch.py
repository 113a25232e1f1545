"""Describes a launch of a compiled Triton kernel by its tensors' addresses, which Triton accepts as pointers."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.launch_code import STREAM, Address, Apply

_MAX_TENSOR_MAPS = 128  # for each argument of a launch; the layers of a model share a plan


def described(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Apply, list[Tensor]]:
    """Returns the launch, and the tensors whose addresses it takes."""
    tensors: list[Tensor] = []
    values: tuple[Any, ...] = *args, *map(kwargs.get, kernel.arg_names[len(args) :])
    run, (x, y, z), hooks = compiled.run, (*grid, 1, 1)[:3], (None, None, None)
    head, tail = (x, y, z, STREAM, compiled.function), (compiled.packed_metadata, *hooks)
    if (bare := private.bare_launcher(compiled)) is None:
        return Apply(run, (*head, *tail, *_with_addresses(values, tensors))), tensors
    flat, descriptors = list[Any](), iter(bare.descriptors)
    for value, described_value in zip(values, _with_addresses(values, tensors), strict=True):
        if hasattr(value, "block_shape"):
            kind, fields, address = described_value.args
            expand = functools.partial(_expanded, next(descriptors), kind, fields)
            tensor_map = functools.lru_cache(_MAX_TENSOR_MAPS)(lambda address, expand=expand: expand(address)[0])
            flat += [Apply(tensor_map, (address,)), *expand(value.base.data_ptr())[1:]]
        else:
            flat.append(described_value)
    return Apply(bare.launch, (*head, *bare.options, *tail, *flat)), tensors


def _expanded(expand: Callable[[Any], list[Any]], kind: type, fields: Mapping[str, Any], address: int) -> list[Any]:
    return expand(_descriptor(kind, fields, address))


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
