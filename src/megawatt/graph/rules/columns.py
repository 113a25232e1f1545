"""Follows slices of a tensor's last axis, however they were taken, and the concatenations that join them."""

from collections.abc import Sequence
from typing import Any

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Value

CATS = ("cat", "concat")
_SPLITS = ("chunk", "split", "split_with_sizes")


def columns_of(value: Any) -> tuple[Any, range]:
    """Returns the tensor of whose last axis `value` is a slice, and which columns. For anything else it is None."""
    if not (isinstance(value, Value) and value.is_tensor and value.ndim):
        return None, range(0)
    if value.kind == "__getitem__" and len(value.reads) == 1:
        whole, index = value.args
        *leading, last = index if isinstance(index, tuple) and index else (index,)
        if isinstance(last, slice) and leading in ([...], [slice(None)] * (whole.ndim - 1)):
            return whole, range(whole.shape[-1])[last]
    elif value.kind == "item" and (split := value.args[0]).kind in (*_SPLITS, "unbind"):
        whole, index = split.args[0], value.args[1]
        if split.kind == "unbind":
            is_paired = whole.kind in ("reshape", "unflatten") and whole.shape[:-2] == whole.args[0].shape[:-1]
            if is_paired and whole.shape[-1] == 2 and _is_last(split.bind_arguments(input=None, dim=0)[1], whole):
                return whole.args[0], range(index, whole.args[0].shape[-1], 2)
        elif len(split.reads) == 1 and _is_last(split.kwargs.get("dim", (*split.args, 0, 0)[2]), whole):
            sizes = split.args[1] if len(split.args) > 1 else None
            if isinstance(sizes, list | tuple):
                start = sum(sizes[:index])
            elif isinstance(sizes, int):
                start = index * (ceil_div(whole.shape[-1], sizes) if split.kind == "chunk" else sizes)
            else:
                return None, range(0)
            return whole, range(start, start + value.shape[-1])
    return None, range(0)


def parts_of(value: Any, *kinds: str) -> Sequence[Value]:
    """Returns what a node of one of the kinds joins along its last axis, and nothing for any other value."""
    if not (isinstance(value, Value) and value.kind in kinds):
        return ()
    parts, dim, axis = value.bind_arguments(tensors=None, dim=0, axis=None)
    return parts if _is_last(dim if axis is None else axis, value) else ()


def _is_last(axis: Any, x: Value) -> bool:
    return axis in (-1, x.ndim - 1)
