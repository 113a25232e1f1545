"""The rules for LayerNorm and RMSNorm, native or decomposed, and the dropout and the residual before them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    before_widening,
    dropout_of,
    is_float,
    is_float_of_shape,
    is_returned,
    operands,
    single_use,
)
from megawatt.graph.rules.activations import is_square
from megawatt.nn.linear import is_worth_calling
from megawatt.ops.group_norm.op import group_norm
from megawatt.ops.norm.op import norm
from megawatt.runtime.ir import Value, upstream
from megawatt.runtime.private import any_autocast

ROOTS = ("layer_norm", "rms_norm", "rsqrt", "sqrt", "pow")  # the kinds of node at which a norm is matched
_MAX_STEPS = 10  # from a norm's root to its output, with casts
_Affine = tuple[Tensor | None, Tensor | None]
_NORM = dict.fromkeys(("input", "normalized_shape", "weight"))


class NormForm(NamedTuple):
    center: bool
    eps: float
    offset: float
    dtype: torch.dtype
    is_native: bool  # it was one op of PyTorch's, which is cheaper to call than ours
    may_recompute: bool  # the GEMMs that read its output need not save that
    precision: str | None = None  # of the GEMMs that read it, for which it then quantises its output too


class NormMatch(NamedTuple):
    x: Value
    affine: tuple[Value | None, Value | None]  # the weight and the bias
    form: NormForm
    out: Value


def standalone(rewriter: Rewriter, node: Value) -> None:
    if (found := norm_at(rewriter, node)) is not None:
        x, affine, form, out = found
        rewriter.fuse([out], _run_standalone, x, affine, form._replace(precision=None))


def standalone_group_norm(rewriter: Rewriter, node: Value) -> None:
    x, groups, weight, bias, eps = node.bind_arguments(input=None, num_groups=None, weight=None, bias=None, eps=1e-5)
    if is_float(x, node) and x.ndim > 2 and x.shape[2:].numel() > 1:
        rewriter.fuse([node], group_norm, x, groups, weight, bias, eps=eps)


def before_residual(rewriter: Rewriter, node: Value) -> None:
    """Has a norm's backward add, in passing, the gradient that its input gets from a residual sum."""
    if not (rewriter.options.may_be_small and (found := norm_at(rewriter, node)) and found.x.requires_grad):
        return
    sums = (each for each in found.x.readers if each.kind in ("add", "") and each.op != "output")
    if later := [each for each in sums if each > found.out and found.out in upstream(each.reads)]:
        with rewriter.graph.inserting_after(found.out):
            fork = rewriter.graph.call(Tensor.view_as, (found.x, found.x), like=found.x)
        for reader in later:
            reader.replace_input_with(found.x, fork)
        rewriter.fuse([found.out, fork], _run_norm, found.x, None, found.affine, found.form, fork=True)


def with_sum(rewriter: Rewriter, node: Value) -> None:
    """Fuses a norm with the dropout and the residual before it."""
    if (found := norm_at(rewriter, node)) is None:
        return
    total, affine, form, out = found
    # The norm's gradient would bypass a sum that the caller has, and may hook.
    is_hookable = total.requires_grad and is_returned(total)
    if operands(total, "add") and all(is_float_of_shape(term, total) for term in total.args) and not is_hookable:
        # The kernel drops x, and gives it a gradient in its own dtype.
        x, residual = sorted(total.args, key=lambda x: (single_use(x, "mul", "dropout") is None, x.dtype.itemsize))
        dropped, rate = dropout_of(x, rewriter.options)
        if dropped is not residual:
            rewriter.fuse([out, total], _run_norm, dropped, residual, affine, form, rate)


def addcmul(rewriter: Rewriter, node: Value) -> None:
    """Fuses a gate and its residual, or a scale and its shift, that no norm has taken."""
    chain = Chain(node)

    def fits(other: Any) -> bool:
        return is_float(other, node) and other.dtype == node.dtype

    # Autocast would widen it.
    is_plain = operands(node, "mul") and all(map(fits, node.args)) and not any_autocast()
    if is_plain and not rewriter.options.may_be_small and (term := chain.operand("add", fits)) is not None:
        rewriter.fuse([chain.end], torch.addcmul, term, *node.args)


def norm_at(rewriter: Rewriter, node: Value) -> NormMatch | None:
    """Matches a norm. `node` is a native call of one, or the square root in a decomposed one."""
    weight = bias = None
    if is_native := node.kind in ("layer_norm", "rms_norm"):
        center, chain = node.kind == "layer_norm", Chain(node)
        if center:
            x, shape, weight, bias, eps = node.bind_arguments(**_NORM, bias=None, eps=1e-5)
        else:
            x, shape, weight, eps = node.bind_arguments(**_NORM, eps=None)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        if not isinstance(shape, int) and len(shape) != 1:
            return None
    elif (decomposed := decomposed_norm(node)) is not None:
        x, center, eps, chain = decomposed
    else:
        return None
    x, offset, start = before_widening(x), 0.0, chain.end

    def is_per_feature(other: Any) -> bool:
        return is_float(other, x) and other.shape == x.shape[-1:]

    chain.casts()
    if weight is None and bias is None and (weight := chain.operand("mul", is_per_feature)):
        weight, offset = split_offset(weight)
        chain.casts()
    if bias is None and (bias := chain.operand("add", is_per_feature)):
        chain.casts()
    value, out = chain.end, chain.end
    while value is not start:  # a cast to fewer bits than either end has is deliberate
        if value.dtype.itemsize < min(x.dtype.itemsize, out.dtype.itemsize):
            return None
        value = next(each for each in value.reads if each.shape == x.shape)
    is_native &= out is node and x is node.args[0] and rewriter.options.may_be_small
    precision = rewriter.precision if rewriter.options.has_dynamic_sizes else None
    # A hook may write into the output through `.data`, which leaves no trace.
    may_recompute = not (rewriter.options.is_hooked and is_returned(out))
    # Under autocast it would read twice the bytes that saving the output costs.
    may_recompute &= not (rewriter.options.is_users and out.dtype.itemsize < x.dtype.itemsize)
    form = NormForm(center, eps, offset, out.dtype, is_native, may_recompute, precision)
    affine = before_widening(weight), before_widening(bias)
    return NormMatch(x, affine, form, out) if is_float(x, node) and x.ndim > 1 else None


def norm_ending_at(rewriter: Rewriter, out: Value) -> NormMatch | None:
    """Matches the norm whose output this is, even if another norm of the same tensor shares all but its weight."""
    root = max(_roots_near(out), default=None)
    found = None if root is None else norm_at(rewriter, root)
    if found is None or found.out is out:
        return found
    scaled = out.args[0] if out.kind in CASTS else out
    for shared, weight in operands(scaled, "mul") if found.affine == (None, None) else ():
        is_per_feature = is_float(weight, out) and weight.shape == out.shape[-1:]
        if shared is found.out and is_per_feature and shared.dtype.itemsize >= found.x.dtype.itemsize:
            weight, offset = split_offset(weight)
            form = found.form._replace(offset=offset, dtype=out.dtype)
            return NormMatch(found.x, (before_widening(weight), None), form, out)
    return None


def _roots_near(out: Value) -> set[Value]:
    """Returns the roots that lie within a norm's length of elementwise ops before a value."""
    nodes = {out}
    for _ in range(_MAX_STEPS):
        nodes |= {read for node in nodes if node.kind in (*CASTS, "add", "mul", "div") for read in node.reads}
    return {node for node in nodes if node.kind in ROOTS}


def decomposed_norm(root: Value) -> tuple[Value, bool, float, Chain] | None:
    """Matches c * rsqrt(mean(c²) + eps), where c is x or x less its mean. Returns x, center, eps and the result."""
    if root.kind == "pow" and root.args[1:] != (-0.5,):
        return None
    for statistic, eps in operands(root.args[0], "add"):
        if not isinstance(eps, float) or not isinstance(statistic, Value):
            continue
        chain = Chain(root)
        chain.casts()
        scaled = chain.end.readers[0] if len(chain.end.users) == 1 else None
        pairs = operands(scaled, "div")[:1] if root.kind == "sqrt" else operands(scaled, "mul")
        centered = next((before_widening(value) for value, factor in pairs if factor is chain.end), None)
        if scaled is None or centered is None or not is_float(centered, root):
            return None
        x = _before_centering(centered)
        is_variance = x is not None and _reduced(statistic, "var") is x
        if is_variance or _before_squaring(_reduced(statistic, "mean")) is centered:
            return x or centered, x is not None, eps, Chain(scaled)
    return None


def _reduced(value: Any, kind: str) -> Any:
    """Returns what `value` is the mean or the biased variance of, over the last axis, which it keeps."""
    if not isinstance(value, Value) or value.kind != kind:
        return None
    extra = {"unbiased": True} if kind == "var" else {}
    x, axis, *unbiased, keeps, correction = value.bind_arguments(
        input=None, dim=None, **extra, keepdim=False, correction=None
    )
    is_last = (axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis) in (-1, x.ndim - 1)
    return before_widening(x) if is_last and keeps and (unbiased != [True] or correction == 0) else None


def _before_centering(value: Value) -> Any:
    if value.kind != "sub" or value.kwargs:
        return None
    x = before_widening(value.args[0])
    return x if _reduced(value.args[1], "mean") is x else None


def _before_squaring(value: Any) -> Any:
    return before_widening(value.args[0]) if isinstance(value, Value) and is_square(value) else None


def split_offset(scale: Any) -> tuple[Any, float]:
    """Returns (w, 1.0) if `scale` is 1 + w, and else (scale, 0.0)."""
    sums = operands(scale.args[0] if scale and scale.kind in CASTS else scale, "add")
    found = (w for w, one in sums if isinstance(one, int | float) and one == 1 and is_float(w, scale))
    return next(((w, 1.0) for w in found), (scale, 0.0))


def _run_norm(
    x: Tensor, residual: Tensor | None, affine: _Affine, form: NormForm, rate: float = 0.0, fork: bool = False
) -> tuple[Tensor, Tensor]:
    (weight, bias), (center, eps, offset, dtype, is_native, may_recompute, precision) = affine, form
    op = "add_" * (residual is not None) + ("layer_norm" if center else "rms_norm")
    if is_native and x.is_cuda and not is_worth_calling(op, x, precision):
        x = x if residual is None else (F.dropout(x, rate) if rate else x) + residual
        width = x.shape[-1:]
        return F.layer_norm(x, width, weight, bias, eps) if center else F.rms_norm(x, width, weight, eps), x
    return norm(
        x, residual, weight, bias, center=center, eps=eps, offset=offset, dtype=dtype, dropout=rate, fork=fork,
        recompute_output=may_recompute, precision=precision,
    )  # fmt: skip


def _run_standalone(x: Tensor, affine: _Affine, form: NormForm) -> Tensor:
    return _run_norm(x, None, affine, form)[0]
