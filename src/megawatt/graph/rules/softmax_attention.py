"""The rules that restate attention as SDPA where it is written out, and a constant causal mask as `is_causal`."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import CASTS, Chain, Rewriter, before_widening, is_float, only_user, operands
from megawatt.graph.rules.attention import heads_of
from megawatt.graph.rules.copies import transposed
from megawatt.graph.rules.layers import MATMULS, swaps_last_axes
from megawatt.runtime.ir import Value
from megawatt.runtime.private import any_autocast

CONTRACTIONS = (*MATMULS, "einsum")
_MAX_FILL = -1e4  # a score at or below which has no weight beside any that a model computes


class _Matmul(NamedTuple):
    """A matmul or an einsum in the form `(a.permute(a_axes) @ b.permute(b_axes)).permute(out_axes)`."""

    a: Value
    a_axes: list[int]
    b: Value
    b_axes: list[int]
    out_axes: list[int]


class _Scores(NamedTuple):
    """The scale, the biases and the masks that lie between q kᵀ and the softmax."""

    matmul: Value
    scale: float = 1.0
    biases: tuple[tuple[Value, float], ...] = ()  # each with its factor
    masks: tuple[tuple[Value, bool], ...] = ()  # each with whether it is true for the keys that are seen
    has_finite_fill: bool = False


def written_out(rewriter: Rewriter, node: Value) -> None:
    """Restates softmax(q kᵀ scale + bias, masked) v. `node` is the softmax, whose result nothing else may read."""
    x, axis, *_ = node.bind_arguments(input=None, dim=None, dtype=None, _stacklevel=None)
    chain = Chain(node)
    chain.casts()
    if rate := chain.dropout(rewriter.options):
        chain.casts()
    out, scores = only_user(chain.end, *CONTRACTIONS), _scores_before(x)
    if out is None or scores is None or axis not in (-1, node.ndim - 1) or node.ndim not in (3, 4) or not 0 <= rate < 1:
        return
    first, second, in_order = _matmul_at(scores.matmul), _matmul_at(out), list(range(node.ndim))
    if not (first and second and second.a is chain.end and first.out_axes == second.a_axes == in_order):
        return
    (q, q_scale), (k, k_scale), v = _before_scale(first.a), _before_scale(first.b), second.b
    # Our kernel multiplies 16-bit heads exactly, and sums in fp32.
    q, k = (each if each.dtype == v.dtype else before_widening(each) for each in (q, k))
    if not (any_autocast() or q.dtype == k.dtype == v.dtype) or _is_narrowed(scores.matmul, chain.end, out):
        return
    k_axes = [*first.b_axes[:-2], *first.b_axes[:-3:-1]]
    heads = [_permuted(rewriter, out, *each) for each in ((q, first.a_axes), (k, k_axes), (v, second.b_axes))]
    if any(each.shape[:-2] != node.shape[:-2] for each in heads):
        return
    options = {"dropout_p": rate, "scale": scores.scale * q_scale * k_scale}
    heads[0], options["attn_mask"], options["is_causal"] = _with_mask(rewriter, out, heads[0], node.shape, scores)
    if node.ndim == 3:
        heads = [rewriter.insert(out, Tensor.unsqueeze, x, 0, shape=(1, *x.shape), dtype=x.dtype) for x in heads]
    result = rewriter.insert(
        out, F.scaled_dot_product_attention, *heads, shape=(*heads[0].shape[:3], heads[2].shape[3])
    )
    result.kwargs = options
    result.note(requires_grad=out.requires_grad, is_random=bool(rate), line=node.line)
    if node.ndim == 3:
        result = rewriter.insert(out, Tensor.squeeze, result, 0, shape=result.shape[1:])
    rewriter.replace(out, _permuted(rewriter, out, result, second.out_axes))


def causal_mask(rewriter: Rewriter, node: Value) -> None:
    """Restates SDPA's mask as `is_causal`, if it is a constant that says just that."""
    named = dict(zip(("attn_mask", "dropout_p", "is_causal"), node.args[3:], strict=False)) | dict(node.kwargs)
    (q, k, v), mask = heads_of(node), named.get("attn_mask")
    if mask is not None and len(node.args) <= 6 and _is_causal(mask, True, (q.shape[-2], k.shape[-2])):
        options = {name: x for name, x in named.items() if name not in ("query", "key", "value", "attn_mask")}
        rewriter.restate(node, node.target, q, k, v, **options | {"is_causal": True}).note(is_random=node.is_random)


def _scores_before(value: Value) -> _Scores | None:
    found = _Scores(value)
    while len((value := found.matmul).users) == 1 and value.kind not in CONTRACTIONS:
        source, factor = _before_scale(value, once=True)
        if source is not value or (value.kind in CASTS and is_float(source := value.args[0], value)):
            found = found._replace(scale=found.scale * factor)
        elif (filled := _filled_at(value)) is not None and filled[3] * found.scale <= _MAX_FILL:
            source, mask, is_seen, fill = filled
            is_finite = found.has_finite_fill or fill > -math.inf
            found = found._replace(masks=(*found.masks, (mask, is_seen)), has_finite_fill=is_finite)
        elif pairs := [pair for pair in operands(value, "add") if _leads_to_scores(pair[0], value)]:
            source, bias = pairs[0]
            if not is_float(bias, value) or bias is source:
                return None
            found = found._replace(biases=(*found.biases, (bias, found.scale)))
        else:
            return None
        if not is_float(source, value) or source.shape != value.shape:
            return None
        found = found._replace(matmul=source)
    return found if len(value.users) == 1 else None


def _leads_to_scores(term: Any, total: Value) -> bool:
    return is_float(term, total) and term.shape == total.shape and _scores_before(term) is not None


def _number(value: Any) -> float | None:
    """Returns a number, which may be given as a constant tensor."""
    if isinstance(value, Value):
        return float(value.constant) if value.constant is not None and value.ndim == 0 else None
    return float(value) if type(value) in (int, float) else None


def _before_scale(value: Value, once: bool = False) -> tuple[Value, float]:
    """Returns (x, factor) if the value is x times a positive number. One that others read too stays as it is."""
    pairs = operands(value, "mul") or operands(value, "div")[:1] or operands(value, "true_divide")[:1]
    for x, other in pairs if once or len(value.users) == 1 else ():
        if is_float(x, value) and x.shape == value.shape and 0 < (number := _number(other) or 0) < math.inf:
            return x, number if value.kind == "mul" else 1 / number
    return value, 1.0


def _filled_at(value: Value) -> tuple[Value, Value, bool, float] | None:
    """Matches a fill. Returns the scores, the mask, whether that is true where they stay, and what replaces them."""
    if value.kind == "masked_fill" or getattr(value.target, "args", None) == (Tensor.masked_fill_,):
        (scores, mask, fill), is_seen = value.bind_arguments(input=None, mask=None, value=None), False
    elif value.kind == "where" and value.target is torch.where:
        mask, scores, fill = value.bind_arguments(condition=None, input=None, other=None)
        is_seen = _number(fill) is not None
        scores, fill = (scores, fill) if is_seen else (fill, scores)
    else:
        return None
    number = _number(fill)
    return None if number is None or mask.device != value.device else (scores, mask, is_seen, number)


def _is_narrowed(matmul: Value, weights: Value, out: Value) -> bool:
    """Returns whether the scores are rounded to fewer bits than the result has, which is deliberate."""
    while weights is not matmul:
        if weights.dtype.itemsize < out.dtype.itemsize:
            return True
        sources = (x for x in weights.reads if is_float(x, weights) and x.shape == weights.shape)
        weights = next(x for x in sources if weights.kind != "add" or _leads_to_scores(x, weights))
    return False


def _matmul_at(node: Value) -> _Matmul | None:
    in_order = list(range(node.ndim))
    if node.kind != "einsum":
        pairs = [pair for pair in operands(node, node.kind)[:1] if all(x.ndim == node.ndim for x in pair)]
        return _Matmul(pairs[0][0], in_order, pairs[0][1], in_order, in_order) if pairs else None
    equation, *tensors = node.args
    given, _, out = str(equation).replace(" ", "").partition("->")
    (a, _, b), tensors = given.partition(","), tensors[0] if len(tensors) == 1 else tensors
    batch = [x for x in out if x in a and x in b]
    rows, summed, cols = ([x for x in own if x not in other] for own, other in ((a, b), (a, out), (b, a)))
    is_plain = all(x.isalpha() and len(set(x)) == len(x) == node.ndim for x in (a, b, out))
    if not (is_plain and len(tensors) == 2 and len(rows) == len(summed) == len(cols) == 1 and summed != rows):
        return None
    a_axes, b_axes = [*map(a.index, batch + rows + summed)], [*map(b.index, batch + summed + cols)]
    return _Matmul(tensors[0], a_axes, tensors[1], b_axes, [*map((batch + rows + cols).index, out)])


def _permuted(rewriter: Rewriter, before: Value, x: Value, axes: list[int]) -> Value:
    """Returns x with its axes in that order, in the spelling that later rules follow."""
    if x.kind == "permute" and len(x.reads) == 1:
        own = x.kwargs.get("dims") or (x.args[1] if isinstance(x.args[1], tuple | list) else x.args[1:])
        return _permuted(rewriter, before, x.args[0], [own[axis] % x.ndim for axis in axes])
    if swaps_last_axes(x):
        own = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        return _permuted(rewriter, before, x.args[0], [own[axis] for axis in axes])
    if len(moved := [at for at, axis in enumerate(axes) if at != axis]) <= 2:
        return transposed(rewriter, before, x, *moved) if moved else x
    return rewriter.insert(before, Tensor.permute, x, axes, shape=[x.shape[axis] for axis in axes], dtype=x.dtype)


def _with_mask(rewriter: Rewriter, before: Value, q: Value, shape: Any, scores: _Scores) -> tuple[Value, Any, bool]:
    """Returns q, and SDPA's `attn_mask` and `is_causal`."""
    masks, biases = scores.masks, scores.biases
    terms = [*masks, *((x, True) for x, factor in biases if factor == 1)]
    if not (masks or biases) or (len(masks) + len(biases) == len(terms) == 1 and _is_causal(*terms[0], shape[-2:])):
        return q, None, bool(terms)
    with rewriter.graph.inserting_before(before):
        call = functools.partial(rewriter.graph.call, scope=before.scope)
        pair = call(_query_and_mask, (q, masks, biases, before.dtype, scores.has_finite_fill))
        mask = rewriter.graph.item(pair, 1, before).note(requires_grad=any(x.requires_grad for x, _ in biases))
        mask.note(shape=torch.broadcast_shapes((1, 1), *(x.shape for x, _ in (*masks, *biases))))
        return rewriter.graph.item(pair, 0, q), mask, False


def _is_causal(mask: Value, is_seen: bool, lengths: Any) -> bool:
    """Returns whether a mask or a bias is a constant that hides just the keys after each query."""
    if (x := mask.constant) is None or x.shape[-2:] != tuple(lengths) or lengths[0] != lengths[1]:
        return False
    seen = torch.ones(lengths, dtype=torch.bool, device=x.device).tril()
    return bool((x == (seen == is_seen) if x.dtype == torch.bool else torch.where(seen, x == 0, x <= _MAX_FILL)).all())


def _query_and_mask(
    q: Tensor, masks: Any, biases: Any, dtype: torch.dtype, has_finite_fill: bool
) -> tuple[Tensor, Tensor]:
    """Merges the masks and the biases.

    SDPA gives zeros for a query that sees no key. A softmax weighs all keys alike after a finite fill, and else is NaN.
    """
    seen = functools.reduce(torch.logical_and, (x if is_seen else ~x for x, is_seen in masks)) if masks else None
    bias = functools.reduce(torch.add, (x if factor == 1 else x * factor for x, factor in biases)) if biases else None
    bias = bias if bias is None or bias.dtype == dtype else bias.float()
    if has_finite_fill and seen is not None:
        is_blind = ~seen.any(-1, keepdim=True)
        q, seen, bias = q.masked_fill(is_blind, 0), seen | is_blind, None if bias is None else bias.where(~is_blind, 0)
    merged: Any = seen if bias is None else bias if seen is None else bias.where(seen, -math.inf)
    merged = merged if merged.ndim > 1 else merged.reshape(1, -1)
    if has_finite_fill and bias is None:
        return q, merged
    is_blind = (~merged if bias is None else merged.isneginf()).all(-1, keepdim=True)
    return q.masked_fill(is_blind, math.nan), merged.masked_fill(is_blind, True if bias is None else 0)
