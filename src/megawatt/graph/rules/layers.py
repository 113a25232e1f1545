"""The rules for linear layers over tokens: MLPs, gates, and activation or residual epilogues."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    before_widening,
    is_float,
    only_user,
    operands,
    single_use,
)
from megawatt.graph.rules.columns import columns_of
from megawatt.nn.linear import is_worth_calling, project
from megawatt.ops.gate.op import geglu, swiglu
from megawatt.ops.matmul import reference
from megawatt.ops.matmul.op import linear
from megawatt.ops.mlp import reference as mlp_reference
from megawatt.ops.mlp.op import feed_forward
from megawatt.runtime.ir import Value
from megawatt.runtime.private import any_autocast

MATMULS = ("matmul", "__matmul__", "bmm", "mm")
MLP = "fused_mlp"  # the kind of its node


class LinearOperands(NamedTuple):
    x: Value
    weight: Value
    bias: Value | None


def layer_of(rewriter: Rewriter, node: Any) -> LinearOperands | None:
    """Returns the operands of a linear layer that is worth fusing.

    In a denoiser, a layer over one vector for each sample has nothing to gain.
    """
    if not isinstance(node, Value) or node.kind != "linear":
        return None
    x, weight, bias = node.bind_arguments(input=None, weight=None, bias=None)
    fits = is_float(x, node) and is_float(weight, node) and weight.ndim == 2
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    min_dims = 2 if rewriter.options.may_be_small else 3
    return LinearOperands(x, weight, bias) if fits and x.ndim >= min_dims else None


def addmm_as_linear(rewriter: Rewriter, node: Value) -> None:
    """Restates GPT-2's layer, addmm between two reshapes, as a linear one."""
    (bias, rows, weight), out = node.bind_arguments(input=None, mat1=None, mat2=None), only_user(node, "reshape")
    x = rows.args[0] if rows.kind == "reshape" else None
    if x and out and bias.ndim == 1 and x.shape[-1] == rows.shape[1] and out.shape == (*x.shape[:-1], node.shape[1]):
        with rewriter.graph.inserting_before(out):
            transposed = rewriter.graph.call(Tensor.t, (weight,), like=weight, kind="t")
        rewriter.restate(out, F.linear, x, transposed.note(shape=weight.shape[::-1]), bias)


def matmul_as_linear(rewriter: Rewriter, node: Value) -> None:
    """Restates x @ weight, and a bias after it, as a linear layer."""
    for x, matrix in operands(node, node.kind)[:1]:
        if is_float(matrix, node) and matrix.ndim == 2 and x.ndim > 1 and rewriter.is_weight(matrix):
            chain = Chain(node)
            bias = chain.operand("add", lambda other: _is_bias(rewriter, other, node))
            weight = matrix.args[0] if swaps_last_axes(matrix) else None
            weight = weight or rewriter.insert(
                chain.end, Tensor.t, matrix, shape=matrix.shape[::-1], dtype=matrix.dtype
            )
            weight.note(requires_grad=matrix.requires_grad)
            rewriter.restate(chain.end, F.linear, x, weight, bias)


def _is_bias(rewriter: Rewriter, other: Any, matmul: Value) -> bool:
    is_vector = is_float(other, matmul) and other.shape == matmul.shape[-1:]
    return is_vector and other.dtype == matmul.dtype and rewriter.is_weight(other)


def swaps_last_axes(value: Value) -> bool:
    if value.kind in ("transpose", "swapaxes"):
        axes = (*value.args[1:], *value.kwargs.values())
        return {axis % value.ndim for axis in axes} == {value.ndim - 2, value.ndim - 1}
    return value.kind == "mT" or (value.kind in ("t", "T") and value.ndim == 2)


def mlp(rewriter: Rewriter, node: Value) -> None:
    """Fuses a plain or gated MLP and its residual. `node` is the layer before the activation."""
    if (first := layer_of(rewriter, node)) is None:
        return
    chain, up, gate_half, rate = Chain(node), None, None, 0.0
    if _before_result_cast(cast := only_user(node, *CASTS)) is node and cast is not None:
        chain.end = cast
    if (kind := _activation_of(chain)) is None:
        kind, gate_half = _gate_of_halves(chain)
    elif other := chain.operand("mul", lambda other: _is_sibling(rewriter, other, first)):
        up = _before_result_cast(other).bind_arguments(input=None, weight=None, bias=None)[1:]
    else:
        rate = chain.dropout(rewriter.options)
    hidden = chain.end
    if kind is not None and (last := layer_of(rewriter, chain.take("linear"))) is not None and last.x is hidden:
        layers = (first.weight, first.bias), up, (last.weight, last.bias)
        residual = chain.operand("add", chain.matches_end)
        precision = precision_of(rewriter, node)
        options = {"activation": kind, "dropout": rate, "residual": residual, "precision": precision}
        arguments = first.x, layers, gate_half, rewriter.options.may_be_small
        rewriter.fuse([chain.end], _run_mlp, *arguments, **options).note(kind=MLP)


def gate(rewriter: Rewriter, node: Value) -> None:
    """Fuses SwiGLU or GEGLU alone, as between layers with adapters."""
    chain = Chain(node)
    if (node.kind == "gelu" or rewriter.options.may_be_small) and (up := chain.operand("mul", chain.matches_end)):
        options = {} if node.kind == "silu" else {"approximate": node.kwargs.get("approximate", "none")}
        rewriter.fuse([chain.end], geglu if options else swiglu, node.args[0], up, **options)


def with_epilogue(rewriter: Rewriter, node: Value) -> None:
    """Fuses a layer with its activation, its residual or both, as the GEMM's epilogue."""
    if (layer := layer_of(rewriter, node)) is not None:
        chain = Chain(node)
        epilogue = {"activation": chain.activation(), "residual": chain.operand("add", chain.matches_end)}
        if chain.end is not node and not rewriter.options.may_be_small:
            rewriter.fuse([chain.end], linear, *layer, precision=precision_of(rewriter, node), **epilogue)
        elif chain.end is not node and (rewriter.options.is_users or is_in_attention_or_mlp(node)):
            rewriter.fuse([chain.end], _run_layer, *layer, _precision_alone(rewriter, node), **epilogue)


def standalone(rewriter: Rewriter, node: Value) -> None:
    is_wanted = is_in_attention_or_mlp(node) if rewriter.options.has_dynamic_sizes else precision_of(rewriter, node)
    if (is_wanted or rewriter.options.is_users) and (layer := layer_of(rewriter, node)):
        rewriter.fuse([node], project, *layer, _precision_alone(rewriter, node))


def _precision_alone(rewriter: Rewriter, node: Value) -> str | None:
    """Returns the precision of a layer that is fused by itself. A head or a router keeps its own."""
    if rewriter.options.may_be_small and not is_in_attention_or_mlp(node):
        return None
    return precision_of(rewriter, node)


def is_in_attention_or_mlp(node: Value) -> bool:
    """Returns whether a layer belongs to attention, a recurrent mixer or an MLP, which a router does not."""
    within = any(patch.pattern in ("projections", "mlp", "recurrent") for patch in node.scope)
    attends = node.args[0].base.kind in ("attention", "sdpa")
    return within or attends or any(x.pattern == "block" for x in node.scope[1:])


def precision_of(rewriter: Rewriter, node: Value) -> str | None:
    """Returns a layer's precision. A denoiser's embedders and its last projection, outside its blocks, keep theirs."""
    is_in_block = any(patch.pattern in ("attention", "mlp", "block") for patch in node.scope)
    return rewriter.precision if is_in_block or rewriter.options.has_dynamic_sizes else None


def _activation_of(chain: Chain) -> str | None:
    """Matches an activation, which may run in fp32 between two casts, as an epilogue does."""
    start = chain.end
    widened, kind, narrowed = chain.take(*CASTS), chain.activation(), chain.take(*CASTS)
    if widened and kind and narrowed and before_widening(widened) is start and narrowed.dtype == start.dtype:
        return kind
    chain.end = start
    return chain.activation()


def _before_result_cast(value: Any) -> Any:
    """Skips the cast by which a quantised layer widens its result under autocast. An epilogue computes in fp32."""
    layer = before_widening(single_use(value, *CASTS)) if any_autocast() else None
    is_quantized = layer is not None and layer.kind == "linear" and any(x.kind == "dequantize" for x in layer.reads)
    return layer if is_quantized and layer is value.args[0] else value


def _is_sibling(rewriter: Rewriter, other: Any, first: LinearOperands) -> bool:
    layer = layer_of(rewriter, single_use(_before_result_cast(other), "linear"))
    return layer is not None and layer.x is first.x and layer.weight.shape == first.weight.shape


def _gate_of_halves(chain: Chain) -> tuple[str | None, int | None]:
    """Finds one half times the activation of the other. Returns the activation, and the index of its half."""
    whole = chain.end
    halves, width = (only_user(whole, "chunk") or whole).readers, whole.shape[-1]
    found = {columns: half for half in halves for source, columns in [columns_of(half)] if source is whole}
    pair = [found.get(columns) for columns in (range(width // 2), range(width // 2, width))]
    for index, (gated, up) in enumerate((pair, pair[::-1]) if len(halves) == 2 and not width % 2 else ()):
        if gated and up and len(up.users) == 1:
            chain.end = gated
            if (kind := _activation_of(chain)) and chain.operand("mul", functools.partial(operator.is_, up)):
                return kind, index
    return None, None


def _run_mlp(x: Tensor, layers: Sequence[Any], gate_half: int | None, may_be_small: bool, **options: Any) -> Tensor:
    first, up, last = layers  # each a weight and its bias
    if gate_half is not None:  # the gate and the up projection are the halves of one layer
        weight, bias = first
        pairs = list(zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True))
        first, up = pairs[gate_half], pairs[1 - gate_half]
    op = "gated_mlp" if up else "mlp"
    is_small = may_be_small and x.is_cuda and not is_worth_calling(op, x, options["precision"])
    return (mlp_reference.feed_forward if is_small else feed_forward)(x, first, up, last, **options)


def _run_layer(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str | None, **epilogue: Any) -> Tensor:
    run = linear if is_worth_calling("linear", x, precision) else reference.linear
    return run(x, weight, bias, precision=precision, **epilogue)
