"""The rules for a recurrent layer's mixer: its projections, its convolution and its gated RMSNorm."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Rewriter,
    before_widening,
    is_float,
    is_float_of_shape,
    is_returned,
    only_user,
    operands,
)
from megawatt.graph.rules.attention import fuse_projections, layers_beside
from megawatt.graph.rules.columns import columns_of
from megawatt.graph.rules.norms import decomposed_norm
from megawatt.nn.linear import project
from megawatt.ops.causal_conv.op import causal_conv1d, causal_conv1d_in_parts
from megawatt.ops.gated_norm.op import gated_norm
from megawatt.ops.matmul.gemm import MAX_TERMS
from megawatt.runtime.ir import Value

_THIN = 16  # a gate's projection, with one output for each head, is at least this many times narrower than the others


class _GatedNormForm(NamedTuple):
    eps: float
    group_size: int | None
    norm_before_gate: bool
    activation: str
    dtype: torch.dtype
    recompute_output: bool
    flatten_heads: bool


def projections(rewriter: Rewriter, node: Value) -> None:
    """Runs the layers that read one tensor as one GEMM. If they are too many, the gates' thin weights are joined."""
    if not _is_in_a_mixer(node):
        return
    group = layers_beside(rewriter, node)
    widest = max((out.shape[-1] for out in group), default=0)
    thin = {out: x.weight for out, x in group.items() if x.bias is None and out.shape[-1] * _THIN <= widest}
    if rewriter.precision:  # the decay would compound the gates' error
        for out in thin:
            rewriter.fuse([out], project, *group.pop(out))
    elif len(group) > MAX_TERMS and len({weight.dtype for weight in thin.values()}) == 1 < len(thin):
        widths, first = [out.shape[-1] for out in thin], min(thin)
        with rewriter.graph.inserting_before(first):
            weight = rewriter.graph.call(torch.cat, ([*thin.values()],), like=thin[first], kind="cat")
            joined = rewriter.graph.call(F.linear, (group[node].x, weight), like=first, kind="linear", scope=node.scope)
        weight.note(shape=torch.Size((sum(widths), weight.shape[1])))
        joined.note(shape=torch.Size((*first.shape[:-1], sum(widths))))
        rewriter.fuse([*thin], torch.split, joined, widths, -1)
        group = layers_beside(rewriter, joined)
    fuse_projections(rewriter, group)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, starts: Tensor | None) -> Any:
    return causal_conv1d(x, weight, bias, activation=activation, starts=starts).to(x.dtype)


def split_convolution(rewriter: Rewriter, node: Value) -> None:
    """Fuses a convolution with the split of its output into three, whose backward would be a concatenation."""
    parts = split.readers if node.target is convolve and (split := only_user(node, "split")) else []
    if len(parts) == 3 and all(columns_of(part)[0] is node and not is_returned(part) for part in parts):
        parts.sort(key=lambda part: part.args[1])
        widths = [part.shape[-1] for part in parts]
        if sum(widths) == node.shape[-1] and all(widths):
            rewriter.fuse(parts, _run_in_parts, *node.args, widths).note(kind=node.kind)


def transposes(rewriter: Rewriter, node: Value) -> None:
    """Cancels the transposes around a convolution, also through chunks and products, so that tokens stay in rows."""
    if _is_in_a_mixer(node) and _is_transpose(node) and _comes_from_transposes(node.args[0]) and not is_returned(node):
        with rewriter.graph.inserting_before(node):
            rewriter.replace(node, _transposed(rewriter, node.args[0]))


def gated_rms_norm(rewriter: Rewriter, root: Value) -> None:
    """Fuses an RMSNorm, of whole rows or of groups of columns, with the gate before it or after it."""
    if not rewriter.options.has_dynamic_sizes or (found := decomposed_norm(root)) is None or found[1]:
        return
    groups, _, eps, chain = found
    is_grouped = groups.kind == "reshape" and groups.args[0].shape[:-1] == groups.shape[:-2]
    x = rows = before_widening(groups.args[0]) if is_grouped else groups
    gates = (gate for other, gate in operands(rows, "mul") if _is_gate(gate, rows) and is_float_of_shape(other, rows))
    gate = next(gates, None)
    if not (norm_before_gate := gate is None):
        x = before_widening(rows.args[rows.args[0] is gate])
    weight, narrowest = None, chain.end.dtype.itemsize
    while True:
        end = chain.end
        if (node := only_user(end, *CASTS)) is not None and node.args[0] is end and is_float(node, end):
            chain.end, narrowest = node, min(narrowest, node.dtype.itemsize)
        elif (node := only_user(end, "reshape")) is not None and node.shape == rows.shape:
            chain.end = node
        elif weight is None and (found_weight := chain.operand("mul", lambda w: _is_weight(w, chain.end, rows))):
            weight = before_widening(found_weight.args[0] if found_weight.ndim > 1 else found_weight)
        elif gate is not None or (gate := chain.operand("mul", lambda other: _is_gate(other, rows))) is None:
            break
    # A cast to fewer bits than either end has is deliberate.
    if (
        weight is None
        or gate is None
        or end.shape != rows.shape
        or narrowest < min(x.dtype.itemsize, end.dtype.itemsize)
    ):
        return
    z, merged = before_widening(gate.args[0]), only_user(end, "reshape")
    merged = merged and (only_user(merged, "reshape") or merged)
    heads = x.args[0] if x.kind == "reshape" and x.args[0].shape[-1] == x.shape[-1] else x
    # The GEMM recomputes only the very tensor that the norm returns.
    if flattens := merged is not None and merged.shape == (*heads.shape[:-2], heads.shape[-2:].numel()):
        x, end = heads, merged
        while z.kind == "reshape":
            z = z.args[0]
    dtypes = {each.dtype if each.kind == "linear" and each.args[0] is end else end.dtype for each in end.readers}
    dtype = dtypes.pop() if len(dtypes) == 1 else end.dtype  # under autocast, that of the GEMMs
    may_recompute = not (rewriter.options.is_hooked and is_returned(end))
    form = _GatedNormForm(eps, groups.shape[-1], norm_before_gate, gate.kind, dtype, may_recompute, flattens)
    rewriter.fuse([end], _run_gated_norm, x, z, weight, form).note(kind="gated_rms_norm")


def _is_in_a_mixer(node: Value) -> bool:
    return any(patch.pattern == "recurrent" for patch in node.scope)


def _is_transpose(value: Any) -> bool:
    is_plain = isinstance(value, Value) and value.kind == "transpose" and value.ndim == len(value.args) == 3
    return is_plain and {axis % 3 for axis in value.args[1:]} == {1, 2}


def _comes_from_transposes(value: Any) -> bool:
    if operands(value, "mul"):
        return all(map(_comes_from_transposes, value.args))
    if isinstance(value, Value) and value.kind == "item" and (chunks := value.args[0]).kind == "chunk":
        whole, _, axis = chunks.bind_arguments(input=None, chunks=None, dim=0)
        return axis in (1, -2) and _is_transpose(whole)
    return _is_transpose(value)


def _transposed(rewriter: Rewriter, value: Value) -> Any:
    """Returns a node for the transpose of a value that `_comes_from_transposes`."""
    if _is_transpose(value):
        return value.args[0]
    if value.kind == "mul":
        new = rewriter.graph.call(
            torch.mul, [_transposed(rewriter, each) for each in value.args], like=value, kind="mul"
        )
    else:
        whole, count, _ = value.args[0].bind_arguments(input=None, chunks=None, dim=0)
        args = whole.args[0], count, -1
        # With one node for all the chunks, their gradients are one concatenation.
        known = next((each for each in args[0].readers if each.kind == "chunk" and each.args == args), None)
        new = rewriter.graph.item(known or rewriter.graph.call(torch.chunk, args, kind="chunk"), value.args[1], value)
    return new.note(shape=torch.Size(value.shape[at] for at in (0, 2, 1)), scope=value.scope)


def _is_gate(value: Any, rows: Value) -> bool:
    is_activation = is_float_of_shape(value, rows) and value.kind in ("silu", "sigmoid")
    return is_activation and is_float_of_shape(value.args[0], rows)


def _is_weight(value: Any, normed: Value, rows: Value) -> bool:
    if not is_float(value, rows) or value.shape != normed.shape[rows.ndim - 1 :]:
        return False
    return bool(value.ndim == 1 or (value.kind == "reshape" and value.args[0].ndim == 1))


def _run_in_parts(x: Tensor, *args: Any) -> list[Tensor]:
    return [part.to(x.dtype) for part in causal_conv1d_in_parts(x, *args)]


def _run_gated_norm(x: Tensor, gate: Tensor, weight: Tensor, form: _GatedNormForm) -> Tensor:
    return gated_norm(x, gate.reshape(x.shape), weight, **form._asdict())
