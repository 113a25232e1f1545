"""The rule for RoPE: x * cos + rotate_half(x) * sin, where rotate_half maps each pair (a, b) to (-b, a)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph.rewriter import Chain, Rewriter, before_widening, is_float, operands, single_use
from megawatt.ops.rope.op import rope
from megawatt.runtime.ir import Value

_ATTENTION = ("attention", "scaled_dot_product_attention")


class Rotation(NamedTuple):
    cos: Value
    sin: Value
    interleaved: bool
    head_axis: int
    x: Value
    out: Value


def rotation(rewriter: Rewriter, node: Value) -> None:
    """Fuses a rotary embedding. It takes q and k together if they share their cos and sin tables."""
    if (first := _rotation_at(node)) is None:
        return
    sums = (reader for mul in first.cos.readers for reader in mul.readers if reader is not node)
    partners = (other for other in map(_rotation_at, sums) if other is not None and _can_join(first, other))
    both = [first, *filter(None, [next(partners, None)])]
    outputs, head_axis = [each.out for each in both], first.head_axis
    # Attention would only narrow again what fp32 tables have widened.
    dtypes = [None if all(x.kind in _ATTENTION for x in out.readers) else out.dtype for out in outputs]
    tables = (_without_heads(table, head_axis) for table in (first.cos, first.sin))
    rewriter.fuse(outputs, _run, [each.x for each in both], *tables, first.interleaved, head_axis, dtypes)


def _rotation_at(node: Value) -> Rotation | None:
    for cos_term, sin_term in operands(node, "add"):
        for x, cos in operands(single_use(cos_term, "mul"), "mul"):
            for rotated, sin in operands(single_use(sin_term, "mul"), "mul"):
                source, interleaved = _before_rotate_half(before_widening(rotated))
                fits = is_float(cos, node) and is_float(sin, node) and cos.shape == sin.shape and node.ndim == 4
                if fits and source is not None and before_widening(source) is before_widening(x):
                    return _described(node, x, cos, sin, interleaved)
    return None


def _described(node: Value, x: Value, cos: Value, sin: Value, interleaved: bool) -> Rotation | None:
    chain, table = Chain(node), (*(1,) * (4 - cos.ndim), *cos.shape)
    chain.casts()
    if chain.end.dtype == before_widening(x).dtype:
        x = before_widening(x)
    else:
        chain.end = node
    head_axis = next((axis for axis in (1, 2) if table[axis] == 1 and table[3 - axis] == x.shape[3 - axis]), None)
    if head_axis is None or cos.ndim < 2 or x.shape != node.shape or table[3] != x.shape[3] or not is_float(x, node):
        return None
    return Rotation(cos, sin, interleaved, head_axis, x, chain.end)


def _before_rotate_half(value: Any) -> tuple[Value | None, bool]:
    """Returns x if `value` is rotate_half(x), else None; and whether the pairs are interleaved."""
    if not isinstance(value, Value):
        return None, False
    interleaved = value.kind in ("flatten", "reshape")
    joined = value.args[0] if interleaved else value
    if joined.kind not in (("stack",) if interleaved else ("cat", "concat")):
        return None, False
    parts, axis = joined.bind_arguments(tensors=None, dim=0)
    if len(parts) != 2 or axis not in (-1, joined.ndim - 1) or parts[0].kind != "neg":
        return None, False
    (x, second), (same, first) = _part_of(parts[0].args[0]), _part_of(parts[1])
    expected = ("odd", "even") if interleaved else ("second", "first")
    return x if x is same and (second, first) == expected and x.shape == value.shape else None, interleaved


def _part_of(value: Value) -> tuple[Any, str]:
    """Returns the tensor of whose last axis `value` is a half, and which half."""
    if value.kind == "__getitem__":
        x, index = value.args
        if isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice):
            width = x.shape[-1]
            halves = {"first": range(width // 2), "second": range(width // 2, width)}
            halves |= {"even": range(0, width, 2), "odd": range(1, width, 2)}
            taken = range(width)[index[1]] if len(value.reads) == 1 and width > 2 else None
            return x, next((name for name, half in halves.items() if half == taken), "")
    elif value.kind == "item":
        split, index = value.args
        whole = split.args[0]
        if split.kind == "chunk" and value.shape == (*whole.shape[:-1], whole.shape[-1] / 2):
            return whole, ("first", "second")[index]
        is_paired = whole.kind in ("reshape", "unflatten") and whole.shape[:-2] == whole.args[0].shape[:-1]
        unbinds_last_axis = split.kind == "unbind" and split.bind_arguments(input=None, dim=0)[1] == -1
        if unbinds_last_axis and is_paired and whole.shape[-1] == 2:
            return whole.args[0], ("even", "odd")[index]
    return None, ""


def _can_join(first: Rotation, other: Rotation) -> bool:
    same_tables = first.cos is other.cos and first.sin is other.sin
    same_layout = first.interleaved == other.interleaved and first.head_axis == other.head_axis
    return same_tables and same_layout and first.out.scope == other.out.scope and first.x.shape[0] == other.x.shape[0]


def _without_heads(table: Value, head_axis: int) -> Value:
    """Returns the table from before it was unsqueezed to broadcast over the heads, which saves a view."""
    is_broadcast = (
        table.kind == "unsqueeze" and table.ndim == 4 and table.bind_arguments(input=None, dim=None)[1] == head_axis
    )
    return table.args[0] if is_broadcast else table


def _run(
    xs: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, head_axis: int, dtypes: list[torch.dtype | None]
) -> Any:
    if cos.ndim == 4 or (cos.ndim == 3 and cos.shape[1] == 1 and head_axis == 2):
        cos, sin = cos.squeeze(head_axis - 4), sin.squeeze(head_axis - 4)
    q, *k = xs if head_axis == 1 else [x.transpose(1, 2) for x in xs]
    outputs = rope(q, k[0] if k else q[:, :0].detach(), cos, sin, interleaved=interleaved)
    results = [x if head_axis == 1 else x.transpose(1, 2) for x in outputs[: len(xs)]]
    results = [x if dtype in (None, x.dtype) else x.to(dtype) for x, dtype in zip(results, dtypes, strict=True)]
    return results if k else results[0]
