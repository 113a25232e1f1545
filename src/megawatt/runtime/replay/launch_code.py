"""Compiles a kernel's launch into one Python expression over its tensors' addresses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from megawatt.runtime.ir import function_of

STREAM = object()  # stands for the stream among a launch's arguments


class Address(NamedTuple):
    """The address of the launch's tensor of this index."""

    tensor: int


class Apply(NamedTuple):
    """A call whose arguments may hold addresses, the stream and other such calls, also within tuples."""

    function: Callable[..., Any]
    args: Sequence[Any]


def compiled_launch(call: Apply, offsets: Sequence[int]) -> Callable[..., Any]:
    """Returns a function of the stream and of a base tensor for each address, which lies at an offset in bytes."""
    constants: list[Any] = []

    def source_of(item: Any) -> str:
        if item is STREAM:
            return "v0"
        if type(item) is Address:
            offset = offsets[item.tensor]
            return f"v{item.tensor + 1}.data_ptr()" + (f" + {source_of(offset)}" if offset else "")
        if type(item) is Apply:
            return f"{source_of(item.function)}({', '.join(map(source_of, item.args))})"
        if _varies(item):
            return f"({', '.join(map(source_of, item))},)"
        constants.append(item)
        return f"c{len(constants) - 1}"

    return function_of(f"return {source_of(call)}", 1 + len(offsets), constants)


def _varies(item: Any) -> bool:
    return item is STREAM or type(item) in (Address, Apply) or (isinstance(item, tuple) and any(map(_varies, item)))
