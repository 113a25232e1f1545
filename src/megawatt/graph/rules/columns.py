"""Follows slices of one axis of a tensor, however they were taken, and the concatenations that join them."""

from collections.abc import Sequence
from typing import Any

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Value, values_in

CATS = ("cat", "concat")
_SPLITS = ("chunk", "split", "split_with_sizes")


def columns_of(value: Any) -> tuple[Any, range]:
    """Returns the tensor of whose last axis `value` is a slice, and which columns. For anything else it is None."""
    kind = value.kind if isinstance(value, Value) else None
    if kind == "item" and (split := value.args[0]).kind == "unbind":
        pairs, index, axis = split.args[0], value.args[1], split.bind_arguments(input=None, dim=0)[1]
    elif kind == "__getitem__" and len(value.reads) == 1 and repr(value.args[1]) in ("(Ellipsis, 0)", "(Ellipsis, 1)"):
        pairs, index, axis = value.args[0], value.args[1][1], -1
    else:
        return slice_of(value, -1)
    if pairs.kind in ("reshape", "unflatten") and pairs.shape[:-2] == (whole := pairs.args[0]).shape[:-1]:
        if pairs.shape[-1] == 2 and _is_axis(axis, -1, pairs):
            return whole, range(index, whole.shape[-1], 2)
        if pairs.ndim > 1 and _is_axis(axis, -2, pairs):
            return whole, range(index * pairs.shape[-1], (index + 1) * pairs.shape[-1])
    return None, range(0)


def slice_of(value: Any, axis: int) -> tuple[Any, range]:
    """Returns the tensor of whose axis `value` is a slice, and the indices. For anything else it is None."""
    if not (isinstance(value, Value) and value.is_tensor and value.ndim):
        return None, range(0)
    if value.kind == "__getitem__" and len(value.reads) == 1:
        if (places := indexed(value.args[1], value.args[0], axis)) is not None:  # Phi-3's rope has an empty one
            return value.args[0], places
    elif value.kind == "item" and (split := value.args[0]).kind in _SPLITS and len(split.reads) == 1:
        whole, index, sizes = split.args[0], value.args[1], split.args[1] if len(split.args) > 1 else None
        if _is_axis(split.kwargs.get("dim", (*split.args, 0, 0)[2]), axis, whole):
            if isinstance(sizes, list | tuple):
                start = sum(sizes[:index])
            elif isinstance(sizes, int):
                start = index * (ceil_div(whole.shape[axis], sizes) if split.kind == "chunk" else sizes)
            else:
                return None, range(0)
            return whole, range(start, start + value.shape[axis])
    return None, range(0)


def indexed(index: Any, x: Value, axis: int) -> range | None:
    """Returns what an index takes of one axis of x, if it takes all of the others, and else None."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice) for part in parts) or values_in(parts):
        return None
    at, rest = (*parts, ...).index(...), [part for part in parts if part is not ...]
    rest[at:at] = [None] * (x.ndim - len(rest))
    own = rest.pop(axis)
    return range(x.shape[axis])[own] if own and all(part in (None, slice(None)) for part in rest) else None


def parts_of(value: Any, *kinds: str, axis: int = -1) -> Sequence[Value]:
    """Returns what a node of one of the kinds joins along an axis, and nothing for any other value."""
    if not (isinstance(value, Value) and value.kind in kinds):
        return ()
    parts, dim, alias = value.bind_arguments(tensors=None, dim=0, axis=None)
    return parts if _is_axis(dim if alias is None else alias, axis, value) else ()


def _is_axis(given: Any, axis: int, x: Value) -> bool:
    return given in (axis % x.ndim, axis % x.ndim - x.ndim)
