"""Linear layers over tokens: MLPs, gates, LoRA adapters, and a layer with its activation or its residual."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    activation_of,
    before_widening,
    dropout_of,
    is_float,
    maker,
    operands,
    user,
)
from megawatt.nn.linear import is_worth_calling, project
from megawatt.ops.gate.op import geglu, swiglu
from megawatt.ops.matmul import reference
from megawatt.ops.matmul.op import adapted_linear, linear
from megawatt.ops.mlp import reference as mlp_reference
from megawatt.ops.mlp.op import feed_forward
from megawatt.runtime.ir import Value
from megawatt.runtime.private import any_autocast

Layer = tuple[Value, Value, Value | None]  # x, the weight and the bias
_ADAPTER_FLOPS = 1 << 35  # of the base layer; below, the host is the limit and PyTorch's calls are cheaper


def layer_of(rewriter: Rewriter, node: Any) -> Layer | None:
    """In a denoiser, a layer over one vector for each sample has nothing to gain."""
    if not isinstance(node, Value) or node.kind != "linear":
        return None
    x, weight, bias = node.bound(input=None, weight=None, bias=None)
    fits = is_float(x, node) and is_float(weight, node) and weight.ndim == 2
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    return (x, weight, bias) if fits and x.ndim >= (2 if rewriter.options.has_open_sizes else 3) else None


def transposed(rewriter: Rewriter, node: Value) -> None:
    """Restates GPT-2's layer, addmm between two reshapes, as a linear one."""
    (bias, rows, weight), out = node.bound(input=None, mat1=None, mat2=None), user(node, "reshape")
    x = rows.args[0] if rows.kind == "reshape" else None
    if x and out and bias.ndim == 1 and x.shape[-1] == rows.shape[1] and out.shape == (*x.shape[:-1], node.shape[1]):
        with rewriter.graph.inserting_before(out):
            turned = rewriter.graph.call(Tensor.t, (weight,), like=weight, kind="t")
            turned.note(shape=torch.Size(reversed(weight.shape)))
            layer = rewriter.graph.call(F.linear, (x, turned, bias), like=out, kind="linear", scope=node.scope)
        out.replace_all_uses_with(layer)
        rewriter.drop([out])


def adapter(rewriter: Rewriter, node: Value) -> None:
    """Fuses linear(x) + scale * up(down(dropout(x))), as LoRA computes it."""
    for main, change in operands(node, "add") if rewriter.options.has_open_sizes else ():
        scaled = [pair for pair in operands(maker(change, "mul"), "mul") if isinstance(pair[1], int | float)]
        change, scale = scaled[0] if scaled else (change, 1.0)
        base, up = layer_of(rewriter, maker(main, "linear")), layer_of(rewriter, maker(change, "linear"))
        down = up and layer_of(rewriter, maker(up[0], "linear"))
        if base is None or up is None or down is None or up[2] or down[2] or up[1].dtype != down[1].dtype:
            continue
        (source, rate), chain = dropout_of(down[0], rewriter.options), Chain(node)
        if node.dtype != main.dtype:
            chain.take(*CASTS)
        is_alike = (chain.end.dtype, chain.end.shape, change.shape) == (main.dtype, main.shape, main.shape)
        reads_x = before_widening(source) is before_widening(base[0])
        if is_alike and reads_x and change.dtype in (main.dtype, torch.float32):
            options = float(scale), rate, _precision_of(rewriter, main)
            rewriter.fuse([chain.end], _run_adapter, *base, down[1], up[1], *options)
            return


def mlp(rewriter: Rewriter, node: Value) -> None:
    """Starts at the layer before the activation."""
    if (first := layer_of(rewriter, node)) is None:
        return
    chain, up, halves, rate = Chain(node), None, None, 0.0
    if (kind := chain.activation()) is None:
        kind, halves = _gate_of_halves(chain)
    elif other := chain.operand("mul", lambda other: _is_sibling(rewriter, other, first)):
        up = other.bound(input=None, weight=None, bias=None)[1:]
    elif (dropout := user(chain.end, "dropout")) and (rate := dropout_of(dropout, rewriter.options)[1]):
        chain.end = dropout
    hidden = chain.end
    if kind is not None and (last := layer_of(rewriter, chain.take("linear"))) is not None and last[0] is hidden:
        arguments = first[0], first[1:], up, halves, last[1:], kind, rate, chain.operand("add", chain.is_twin)
        rewriter.fuse([chain.end], _run_mlp, *arguments, rewriter.precision, rewriter.options.has_open_sizes)


def gate(rewriter: Rewriter, node: Value) -> None:
    """Fuses SwiGLU or GEGLU alone, as between layers with adapters."""
    chain = Chain(node)
    if (node.kind == "gelu" or rewriter.options.has_open_sizes) and (up := chain.operand("mul", chain.is_twin)):
        rewriter.fuse([chain.end], _run_gate, node.args[0], up, activation_of(node))


def activated(rewriter: Rewriter, node: Value) -> None:
    if (layer := layer_of(rewriter, node)) is not None:
        chain, has_open_sizes = Chain(node), rewriter.options.has_open_sizes
        kind, residual = chain.activation(), chain.operand("add", chain.is_twin)
        if chain.end is not node and (not has_open_sizes or _is_taken(node)):
            precision = _precision_of(rewriter, node) if has_open_sizes else None
            rewriter.fuse([chain.end], _run_layer, *layer, kind, residual, precision, has_open_sizes)


def alone(rewriter: Rewriter, node: Value) -> None:
    if rewriter.options.has_open_sizes and _is_taken(node) and (layer := layer_of(rewriter, node)) is not None:
        rewriter.fuse([node], project, *layer, rewriter.precision)


def _is_taken(node: Value) -> bool:
    """Returns whether a layer belongs to attention or to an MLP, which a router does not."""
    within = any(patch.pattern in ("projections", "mlp") for patch in node.scope)
    return within or node.args[0].base.kind == "attention" or any(x.pattern == "block" for x in node.scope[1:])


def _precision_of(rewriter: Rewriter, node: Value) -> str | None:
    return rewriter.precision if _is_taken(node) else None


def _is_sibling(rewriter: Rewriter, other: Any, first: Layer) -> bool:
    layer = layer_of(rewriter, maker(other, "linear"))
    return layer is not None and layer[0] is first[0] and layer[1].shape == first[1].shape


def _gate_of_halves(chain: Chain) -> tuple[str | None, int | None]:
    """Finds one half times the activation of the other. Returns the activation, and the index of its half."""
    whole = chain.end
    halves = split.readers if (split := user(whole, "chunk")) else []
    if [half.shape for half in halves] == [(*whole.shape[:-1], whole.shape[-1] / 2)] * 2:
        for gated, up in (halves, halves[::-1]):
            chain.end = gated
            kind = chain.activation() if len(up.users) == 1 else None
            if kind and chain.operand("mul", functools.partial(operator.is_, up)):
                return kind, gated.args[1]
    return None, None


def _run_mlp(x: Tensor, first: Any, up: Any, halves: int | None, *rest: Any) -> Any:
    last, kind, rate, residual, precision, may_be_small = rest
    if halves is not None:
        pairs = list(zip(first[0].chunk(2), (None, None) if first[1] is None else first[1].chunk(2), strict=True))
        first, up = pairs[halves], pairs[1 - halves]
    is_small = may_be_small and x.is_cuda and not is_worth_calling("gated_mlp" if up else "mlp", x, precision)
    run = mlp_reference.feed_forward if is_small else feed_forward
    return run(x, first, up, last, kind, rate, residual, precision)


def _run_gate(x: Tensor, up: Tensor, kind: str) -> Tensor:
    return swiglu(x, up) if kind == "silu" else geglu(x, up, approximate="tanh" if kind == "gelu_tanh" else "none")


def _run_layer(
    x: Tensor, weight: Tensor, bias: Any, kind: Any, residual: Any, precision: Any, may_be_small: bool
) -> Tensor:
    run = reference.linear if may_be_small and not is_worth_calling("linear", x, precision) else linear
    return run(x, weight, bias, activation=kind, residual=residual, precision=precision)


def _run_adapter(x: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor, *options: Any) -> Tensor:
    scale, rate, precision = options
    if is_worth_calling("linear", x, precision, _ADAPTER_FLOPS // (2 * weight.numel())):
        return adapted_linear(x, weight, bias, (down, up, scale), rate, precision)
    # On a matrix, a layer is two nodes of autograd and not four.
    y, is_alike = F.linear(rows := x.flatten(0, -2), weight, bias), any_autocast() or x.dtype == down.dtype
    dropped = torch.dropout(rows, rate, True) if rate else rows
    if is_alike:
        y = torch.addmm(y, F.linear(dropped, down), up.t(), alpha=scale)
    else:
        y = torch.addmm(y.to(up.dtype), F.linear(dropped.to(down.dtype), down), up.t(), alpha=scale).to(y.dtype)
    return y.view(*x.shape[:-1], len(weight))
