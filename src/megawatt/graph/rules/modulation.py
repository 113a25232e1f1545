"""The rules for a diffusion Transformer's modulation: adaptive norms (adaLN) and gated residuals.

A gate, a scale or a shift is a vector for each sample or for each token. Models compute with them in 16 bits or in
fp32, and our kernels always in fp32, so widening casts are left out.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    before_widening,
    is_float,
    is_returned,
    only_user,
    operands,
    single_use,
)
from megawatt.graph.rules.layers import precision_of
from megawatt.graph.rules.norms import NormMatch, norm_at, split_offset
from megawatt.ops.norm.modulated import MAX_WIDTH, ModulatedInputs, ModulatedOptions, modulated_norm
from megawatt.runtime.ir import Value
from megawatt.runtime.modes import checkpointing
from megawatt.runtime.private import any_autocast

KIND = "modulated_norm"  # of a fused norm without a residual
_WIDE = 1536  # where the plain kernel with a bias takes a third longer, on an H200
_VIEWS = ("__getitem__", "chunk", "item", "split", "split_with_sizes", "squeeze", "unbind", "unsqueeze")


class GatedSum(NamedTuple):
    x: Value
    residual: Value | None = None
    gate: Value | None = None


def narrow_for_gemms(rewriter: Rewriter, node: Value) -> None:
    """Under autocast, casts a norm's fp32 output once for all the layers that read it, so its kernel can do that."""
    if not (any_autocast() and (found := (norm_at if rewriter.options.is_users else _norm_of_tokens)(rewriter, node))):
        return
    out = found.out
    while (later := only_user(out, "mul", "add")) is not None:
        out = later
    dtypes = {reader and reader.dtype for reader in _gemms_reading(out)}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) and dtype.itemsize < out.dtype.itemsize:
        readers, cast = out.readers, rewriter.insert(out, Tensor.to, out, dtype, dtype=dtype)
        for reader in readers:
            reader.replace_input_with(out, cast)


def layer_scale(rewriter: Rewriter, node: Value) -> None:
    """Restates a branch's factors for each feature and for each sample, as of LayerScale and drop path, as a gate."""
    for product, _ in operands(node, "add") if _holds_tokens(node) else ():
        x, factors = product, list[Value]()
        while pair := next((each for each in operands(single_use(x, "mul"), "mul") if _is_scaled(*each, node)), None):
            x, factors = pair[0], [*factors, pair[1]]
        if len(factors) > 1 or (factors and not _fits(factors[0], node)):
            shape = torch.broadcast_shapes((1, 1, node.shape[2]), *(each.shape for each in factors))
            gate = rewriter.insert(product, _as_gate, factors, shape, shape=shape)
            rewriter.restate(product, torch.mul, x, gate)
            return


def _is_scaled(x: Any, factor: Any, total: Value) -> bool:
    is_branch = is_float(x, total) and x.shape == total.shape
    is_factor = is_float(factor, total) and factor.ndim > 0 and factor.shape[-2:-1] in ((), (1,))
    return is_branch and is_factor and factor.shape != x.shape


def _as_gate(factors: Sequence[Tensor], shape: torch.Size) -> Tensor:
    return functools.reduce(torch.mul, factors).expand(shape).contiguous()


def adaptive_norm(rewriter: Rewriter, node: Value) -> None:
    """Fuses a norm with the gated residual before it, and with the scale and the shift after it.

    A norm that is modulated in two ways is computed for each.
    """
    while node not in rewriter.erased and (found := _norm_of_tokens(rewriter, node)):
        total, (weight, bias), form, _ = found
        scale, shift, out = _modulation_after(found)
        summed = gated_sum_at(total)
        # The norm's gradient would bypass a sum that the caller has, and may hook.
        is_hookable = total.requires_grad and is_returned(total)
        if summed is None or is_hookable or rewriter.reaches([total], [weight, bias, scale, shift]):
            summed = GatedSum(total)
        fp8 = any(x.kind in ("linear", "adapter") and precision_of(rewriter, x) for x in out.readers)
        # A plain norm, as between Wan's attentions, gains an FP8 copy of its output, or a faster tile.
        gains = not out.requires_grad and (fp8 or (bias and total.shape[2] >= _WIDE))
        if not (scale or shift or summed.gate or gains):
            return
        scale, scale_offset = _with_offset(rewriter, scale)
        inputs = ModulatedInputs(*summed[:2], weight, bias, *_with_tables(rewriter, summed.gate, scale, shift))
        options = ModulatedOptions(
            "layer_norm" if form.center else "rms_norm", summed.x.dtype, total.dtype, out.dtype, form.eps, form.offset,
            scale_offset, fp8=fp8,
        )  # fmt: skip
        if summed.residual is None:
            rewriter.fuse([out], _run_norm, inputs, options).note(kind=KIND)
        else:
            rewriter.fuse([out, total], modulated_norm, inputs, options)


def gated_residual(rewriter: Rewriter, node: Value) -> None:
    """Fuses a gate and its residual that neither a GEMM nor a norm has taken."""
    total = after_narrowing(node)
    is_in_block = any(patch.pattern == "block" for patch in node.scope)
    if is_in_block and _holds_tokens(total) and (summed := gated_sum_at(total)) and summed.gate:
        inputs = ModulatedInputs(*summed[:2], None, None, *_with_tables(rewriter, summed.gate, None, None))
        rewriter.fuse([total], _run_sum, inputs, ModulatedOptions("", summed.x.dtype, total.dtype, total.dtype))


def before_residual(rewriter: Rewriter, node: Value) -> None:
    """Has an adaptive norm's backward add, in passing, the gradient that its input gets from a later residual."""
    inputs, options = node.args
    readers = inputs.x.readers if inputs.x.requires_grad else []
    if later := [x for x in readers if x > node and x.op != "output" and rewriter.reaches([node], [x])]:
        fork = rewriter.insert(node, Tensor.view_as, inputs.x, inputs.x, dtype=inputs.x.dtype)
        for reader in later:
            reader.replace_input_with(inputs.x, fork)
        rewriter.fuse([node, fork], modulated_norm, inputs, options._replace(fork=True))


def after_narrowing(value: Value) -> Value:
    """Returns the cast to fewer bits that alone reads the value, or else the value."""
    cast = only_user(value, *CASTS)
    return cast if cast and is_float(cast, value) and cast.dtype.itemsize < value.dtype.itemsize else value


def gated_sum_at(total: Value) -> GatedSum | None:
    """Matches residual + gate * x, or residual + x, and a cast after either."""
    added = single_use(total.args[0], "add") if total.kind in CASTS else total
    sums = [pair for pair in operands(added, "add") if all(_fits(x, total) and x.shape == total.shape for x in pair)]
    gated = [
        GatedSum(before_widening(x), before_widening(residual), before_widening(gate))
        for product, residual in sums
        for x, gate in operands(single_use(product, "mul"), "mul")
        if product is not residual and _fits(x, total) and _fits(gate, total) and x.shape == total.shape
    ]
    if gated:  # of two factors for each token, the gate is the one that comes from an embedding
        return max(gated, key=lambda each: each.gate is not None and each.gate.kind in (*_VIEWS, "where"))
    is_plain = sums and not any(term.kind == "dropout" for term in sums[0])  # which the plain norm's kernel takes
    return GatedSum(*map(before_widening, sums[0])) if is_plain else None


def _norm_of_tokens(rewriter: Rewriter, node: Value) -> NormMatch | None:
    found = norm_at(rewriter, node)
    return found if found and _holds_tokens(found.x) else None


def _holds_tokens(x: Value) -> bool:
    return x.ndim == 3 and 1 < x.shape[2] <= MAX_WIDTH


def _fits(term: Any, x: Value) -> bool:
    """Returns whether the term is one vector for each token of x, or for each sample, or for all."""
    if not (is_float(term, x) and term.ndim == 3):
        return False
    return term.shape[2] == x.shape[2] and all(term.shape[axis] in (1, x.shape[axis]) for axis in (0, 1))


def _modulation_after(found: NormMatch) -> tuple[Value | None, Value | None, Value]:
    """Returns the scale and the shift that follow a norm, either of which may be None, and the result."""
    x, _, _, normed = found
    scaled = [
        (reader, other)
        for reader in normed.readers
        for own, other in operands(reader, "mul")
        if own is normed and other is not normed and _fits(other, x)
    ]
    start, scale = scaled[0] if scaled and len(scaled) == len(normed.users) else (normed, None)
    chain = Chain(start)
    chain.casts()
    middle, shift = chain.end, chain.operand("add", lambda other: _fits(other, x))
    chain.casts()
    # A cast to fewer bits than either end has is deliberate.
    is_narrowed = min(normed.dtype.itemsize, middle.dtype.itemsize) < min(x.dtype.itemsize, chain.end.dtype.itemsize)
    return (None, None, normed) if is_narrowed else (before_widening(scale), before_widening(shift), chain.end)


def _gemms_reading(value: Value) -> list[Value | None]:
    """Returns the linear layers that read the value, also through casts and dropout, and None for any other reader."""
    found: list[Value | None] = []
    for reader in value.readers:
        is_input = reader.args[:1] == (value,)
        if is_input and reader.kind in (*CASTS, "dropout"):
            found += _gemms_reading(reader)
        else:
            found.append(reader if is_input and reader.kind == "linear" else None)
    return found


def _before_views(value: Value) -> tuple[Value, list[Value]]:
    """Returns the tensor that the value is cut from, and the views that lead from there to it."""
    views: list[Value] = []
    while value.kind in _VIEWS and len(value.reads) == 1 and (value.kind != "item" or value.args[0].kind in _VIEWS):
        views.insert(0, value)
        value = value.args[0]
    return value, views


def _viewed(rewriter: Rewriter, source: Value, whole: Value, views: Sequence[Value]) -> Value:
    """Returns the same views of a tensor that broadcasts to `whole`."""
    like = {"dtype": source.dtype, "requires_grad": source.requires_grad}
    if source.shape != whole.shape:
        source = rewriter.insert(whole, Tensor.expand, source, tuple(whole.shape), dtype=source.dtype)
    for view in views:
        with rewriter.graph.inserting_before(view):
            source = rewriter.graph.copy_of(view, {view.args[0]: source}).note(**like if view.is_tensor else {})
    return source


def _with_offset(rewriter: Rewriter, scale: Value | None) -> tuple[Value | None, float]:
    """Returns (w, 1.0) if the scale is 1 + w or a view of that, and else (scale, 0.0)."""
    if scale is None:
        return None, 0.0
    whole, views = _before_views(scale)
    source, offset = split_offset(whole)
    return _viewed(rewriter, before_widening(source), whole, views) if offset else scale, offset


def _with_tables(rewriter: Rewriter, *terms: Value | None) -> tuple[Value | None, ...]:
    """Returns the terms, their tables and the choice, so that a vector for each token need not be stored.

    Such a vector is cut from the sum of an embedding and a table, as in Wan 2.2, or is one of a sample's two vectors,
    as where Qwen-Image edits.
    """
    frozen = [term for term in terms if term and term.shape[1] > 1 and not term.requires_grad]
    choices = {term: term.args for term in frozen if _is_choice(term)}
    choice = next((args[0] for args in choices.values()), None)
    if choice is None:
        parts = {term: _summands(rewriter, term) for term in frozen}
    else:
        parts = {term: args[1:] for term, args in choices.items() if args[0] is choice}
    values, tables = zip(*(parts.get(term) or (term, None) for term in terms), strict=True)  # type: ignore[arg-type]
    return *values, *tables, choice


def _is_choice(term: Value) -> bool:
    if term.kind != "where" or len(term.args) != 3:
        return False
    choice, *vectors = term.args
    is_by_token = choice.ndim == 3 and choice.shape[2] == 1 and choice.dtype == torch.bool
    return is_by_token and all(_fits(vector, term) for vector in vectors)


def _summands(rewriter: Rewriter, term: Value) -> Sequence[Value]:
    """Returns two views whose sum is the term, if it is cut from a sum that broadcasts."""
    whole, views = _before_views(term)
    pair = next(iter(operands(whole, "add")), ())
    is_sum = all(is_float(each, term) for each in pair) and any(each.shape != whole.shape for each in pair)
    return [_viewed(rewriter, before_widening(each), whole, views) for each in pair] if is_sum else ()


def _run_norm(inputs: ModulatedInputs, options: ModulatedOptions) -> Tensor | None:
    return modulated_norm(inputs, options)[0]


def _run_sum(inputs: ModulatedInputs, options: ModulatedOptions) -> Tensor | None:
    # A checkpoint recomputes up to its last saved tensor. With this one vector held outside, it skips the GEMM before.
    is_held = checkpointing() and inputs.gate.shape[1] == 1 and not inputs.gate.requires_grad
    with saved_tensors_hooks(Tensor.detach, lambda x: x) if is_held else contextlib.nullcontext():
        return modulated_norm(inputs, options)[1]
