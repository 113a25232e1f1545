"""A launch of a compiled Triton kernel, with its tensors left open."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime.tapes.tape import Bind, mapped


class _Address(int):
    """Enough of a tensor for a descriptor."""

    def data_ptr(self) -> int:
        return int(self)


def opened(
    kernel: Any, compiled: Any, grid: Sequence[int], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Bind, list[Tensor]]:
    """For `Recorder.launched`. Until it is bound, an address holds the index of its tensor."""
    tensors: list[Tensor] = []

    def open_up(tensor: Tensor) -> _Address:
        tensors.append(tensor)
        return _Address(len(tensors) - 1)

    template = _changed([*args, *map(named.get, kernel.arg_names[len(args) :])], Tensor, open_up)
    run, sizes, hooks = compiled.run, (*grid, 1, 1)[:3], (None, None, None)

    def bind(addresses: Sequence[int]) -> Callable[[int], None]:
        values = _changed(template, _Address, lambda index: _Address(addresses[index]))
        rest = compiled.function, compiled.packed_metadata, *hooks, *values
        return lambda stream: run(*sizes, stream, *rest)

    return bind, tensors


def _changed(values: Sequence[Any], kind: type, change: Callable[[Any], Any]) -> list[Any]:
    def rebased(descriptor: Any) -> Any:
        descriptor = copy.copy(descriptor)
        descriptor.base = change(descriptor.base)
        return descriptor

    return [rebased(x) if hasattr(x, "block_shape") else mapped(x, kind, change) for x in values]
