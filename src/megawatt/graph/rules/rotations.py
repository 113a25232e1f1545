"""Recognises four spellings of RoPE's rotation, which maps a pair (a, b) to (a cos - b sin, b cos + a sin)."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megawatt.graph.rewriter import before_widening, only_user, operands, single_use
from megawatt.graph.rules.columns import CATS, columns_of, indexed, parts_of, slice_of
from megawatt.graph.slice_writes import with_slice
from megawatt.ops.rope.options import RopeOptions
from megawatt.runtime.ir import Value

ENDS = ("add", *CATS, "stack", "view_as_real")  # the kinds of node at which a rotation is matched
_FLATTENS = ("flatten", "reshape")
_COMPLEX = (torch.complex64, torch.complex128)


class Rotation(NamedTuple):
    x: Value
    cos: Value
    sin: Value  # the same as `cos` if that is complex
    options: RopeOptions
    out: Value


def rotation_at(node: Value) -> Rotation | None:
    match = {"add": _with_rotate_half, "view_as_real": _as_complex_product}.get(node.kind, _pair_by_pair)
    return next(match(node), None)


def rotation_ending_at(out: Value) -> Rotation | None:
    node = out.args[0] if out.kind in _FLATTENS else out
    found = rotation_at(node) if node.kind in ENDS else next(_in_place(out), None)
    return found if found is not None and found.out is out else None


def _with_rotate_half(node: Value) -> Iterator[Rotation]:
    """Matches x * cos + rotate_half(x) * sin, where rotate_half maps each pair (a, b) to (-b, a)."""
    for cos_term, sin_term in operands(node, "add"):
        for x, cos in _factors(cos_term):
            for rotated, sin in _factors(sin_term):
                parts, interleaved = _joined_pairs(before_widening(rotated))
                if len(parts) != 2 or parts[0].kind != "neg" or not _are_tables(cos, sin, node):
                    continue
                source, is_source_interleaved = _source_of(parts[1], parts[0].args[0])
                is_of_x = source is not None and before_widening(source) is before_widening(x)
                if is_of_x and is_source_interleaved == interleaved and cos.shape[-1:] == x.shape[-1:]:
                    yield _without_repeats(Rotation(x, cos, sin, RopeOptions(interleaved, interleaved), node))


def _pair_by_pair(node: Value) -> Iterator[Rotation]:
    """Matches a cos - b sin and b cos + a sin, computed apart and then joined."""
    out = only_user(node, *_FLATTENS) if node.kind == "stack" else node
    parts, interleaved_out = _joined_pairs(out)
    if out is None or len(parts) != 2:
        return
    first, second = map(_signed_terms, parts)
    for (a, cos, sign), (b, sin, sin_sign) in itertools.permutations(first, 2):
        x, interleaved = _source_of(a, b)
        if x is None or sign < 0 or (b, cos, 1) not in second or (a, sin, -sin_sign) not in second:
            continue
        # Some models turn the other way, and have negated the table for it.
        table: Any = (
            sin if sin_sign < 0 else next((each for each in getattr(sin, "readers", ()) if each.kind == "neg"), 0)
        )
        if _are_tables(cos, table, node) and cos.shape[-1:] == a.shape[-1:]:
            yield Rotation(x, cos, table, RopeOptions(interleaved, interleaved_out, "pairs"), out)


def _signed_terms(value: Any) -> list[tuple[Any, Any, int]]:
    """Returns the two products of a sum or a difference, each in both orders, with its sign taken out of them."""
    total, terms = single_use(value, "add", "sub"), []
    for pair in operands(total, total.kind)[:1] if total else ():
        for term, sign in zip(pair, (1, 1 if total.kind == "add" else -1), strict=True):
            for factors in _factors(term):
                negated = [getattr(each, "kind", None) == "neg" for each in factors]
                x, table = (each.args[0] if is_neg else each for each, is_neg in zip(factors, negated, strict=True))
                terms.append((x, table, sign * (-1) ** sum(negated)))
    return terms


def _as_complex_product(node: Value) -> Iterator[Rotation]:
    """Matches neighbours that are read as complex numbers, and multiplied by a table of cos + i sin."""
    out = only_user(node, *_FLATTENS)
    for numbers, table in _factors(node.args[0]):
        if (
            out is None
            or not _is_wrapped(numbers, torch.view_as_complex)
            or getattr(table, "dtype", None) not in _COMPLEX
        ):
            continue
        x = pairs.args[0] if (pairs := numbers.args[0]).kind in ("reshape", "unflatten") else None
        fits = table.shape[-1:] == numbers.shape[-1:] and table.device == node.device
        if x is not None and fits and x.shape[:-1] == pairs.shape[:-2]:
            yield Rotation(x, table, table, RopeOptions(True, True, "complex"), out)


def _in_place(out: Value) -> Iterator[Rotation]:
    """Matches halves [..., 2, R] times cos, to each of which `addcmul_` adds the other times -sin or sin."""
    product, terms = out.args[0] if out.kind in _FLATTENS else out, []
    while product.target is with_slice and _is_wrapped(product.args[2], torch.Tensor.addcmul_):
        product, index, written = product.args
        _, factor, other = written.bind_arguments(input=None, tensor1=None, tensor2=None)
        terms.append((indexed(index, product, -2), factor, slice_of(other, -2)))
    for halves, cos in operands(product, "mul") if len(terms) == 2 else ():
        (second, sin, of_first), (first, minus_sin, of_second) = terms
        crosses = [first, second, *of_first, *of_second] == [range(1), range(1, 2), halves, first, halves, second]
        if not (crosses and minus_sin.kind == "neg" and minus_sin.args[0] is sin and _are_tables(cos, sin, out)):
            continue
        split = before_widening(halves)
        is_split = split.kind in ("reshape", "unflatten") and split.shape == (*out.shape[:-1], 2, out.shape[-1] / 2)
        if is_split and cos.kind == sin.kind == "unsqueeze" and cos.shape[-2:] == (1, split.shape[-1]):
            tables = cos.args[0], sin.args[0]
            if all(x.shape == (*cos.shape[:-2], cos.shape[-1]) for x in tables):
                yield Rotation(split.args[0], *tables, RopeOptions(False, False, "pairs"), out)


def _factors(value: Any) -> list[tuple[Any, Any]]:
    return list(operands(single_use(value, "mul"), "mul"))


def _are_tables(cos: Any, sin: Any, like: Value) -> bool:
    tables = [x for x in (cos, sin) if isinstance(x, Value) and x.is_tensor and x.device == like.device]
    return sum(x.dtype.is_floating_point and x.dtype.itemsize > 1 for x in tables) == 2 and cos.shape == sin.shape


def _is_wrapped(value: Any, function: Any) -> bool:
    """Returns whether the value is a call that the tracer wraps, to restore its input's layout or to write a copy."""
    target = getattr(value, "target", None)
    return isinstance(target, functools.partial) and target.args[:1] == (function,)


def _joined_pairs(value: Any) -> tuple[Any, bool]:
    """Returns the parts that `value` joins along its last axis, and whether it interleaves them."""
    if isinstance(value, Value) and value.kind in _FLATTENS and (stack := value.args[0]).shape[:-2] == value.shape[:-1]:
        return parts_of(stack, "stack"), True
    return parts_of(value, *CATS), False


def _source_of(first: Any, second: Any) -> tuple[Value | None, bool]:
    """Returns the tensor whose pairs have these first and second elements, if any, and whether they are neighbours."""
    (x, first_columns), (same, second_columns) = columns_of(first), columns_of(second)
    if x is None or x is not same or (width := x.shape[-1]) % 2 or width <= 2:
        return None, False
    if (first_columns, second_columns) == (range(0, width, 2), range(1, width, 2)):
        return x, True
    return x if (first_columns, second_columns) == (range(width // 2), range(width // 2, width)) else None, False


def _without_repeats(found: Rotation) -> Rotation:
    """Takes the tables from before each angle was repeated for both neighbours of its pair, as GLM does."""
    tables = found.cos, found.sin
    if not found.options.interleaved or any(x.kind != "repeat_interleave" or x.requires_grad for x in tables):
        return found
    calls = [x.bind_arguments(input=None, repeats=None, dim=None) for x in tables]
    if any(repeats != 2 or axis not in (-1, x.ndim - 1) for x, repeats, axis in calls):
        return found
    return found._replace(cos=calls[0][0], sin=calls[1][0], options=found.options._replace(tables="pairs"))
