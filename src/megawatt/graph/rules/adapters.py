"""The rule for linear layers with LoRA adapters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    before_widening,
    dropout_of,
    operands,
    single_use,
)
from megawatt.graph.rules.layers import is_in_attention_or_mlp, layer_of
from megawatt.nn.linear import is_worth_calling
from megawatt.ops.matmul.formats.op import plain_linear
from megawatt.ops.matmul.lora.op import adapted_linear
from megawatt.runtime.ir import Value
from megawatt.runtime.private import any_autocast

_Adapter = tuple[Tensor, Tensor, float]  # down, up and scale
_ADAPTER_FLOPS = 1 << 35  # of the base layer; below, the host is the limit and PyTorch's calls are cheaper


def adapter(rewriter: Rewriter, node: Value) -> None:
    """Fuses linear(x) + scale * up(down(dropout(x))), as LoRA computes it."""
    for main, delta in operands(node, "add") if rewriter.options.has_dynamic_sizes else ():
        scaled = [(x, s) for x, s in operands(single_use(delta, "mul"), "mul") if isinstance(s, int | float)]
        delta, scale = scaled[0] if scaled else (delta, 1.0)
        base, up = layer_of(rewriter, single_use(main, "linear")), layer_of(rewriter, single_use(delta, "linear"))
        down = up and layer_of(rewriter, single_use(up.x, "linear"))
        if base is None or up is None or down is None or up.bias or down.bias or up.weight.dtype != down.weight.dtype:
            continue
        (source, rate), chain = dropout_of(down.x, rewriter.options), Chain(node)
        if node.dtype != main.dtype:
            chain.take(*CASTS)
        is_alike = (chain.end.dtype, chain.end.shape, delta.shape) == (main.dtype, main.shape, main.shape)
        reads_x = before_widening(source) is before_widening(base.x)
        if is_alike and reads_x and delta.dtype in (main.dtype, torch.float32):
            precision = rewriter.precision if is_in_attention_or_mlp(main) else None
            rewriter.fuse([chain.end], _run_adapter, *base, (down.weight, up.weight, float(scale)), rate, precision)
            return


def _run_adapter(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora: _Adapter, rate: float, precision: str | None
) -> Tensor:
    if is_worth_calling("linear", x, precision, _ADAPTER_FLOPS // (2 * weight.numel())):
        return adapted_linear(x, weight, bias, lora, rate, precision)
    down, up, scale = lora
    # On a matrix, a layer is two nodes of autograd and not four.
    y, is_alike = plain_linear(rows := x.flatten(0, -2), weight, bias), any_autocast() or x.dtype == down.dtype
    dropped = torch.dropout(rows, rate, True) if rate else rows
    if is_alike:
        y = torch.addmm(y, F.linear(dropped, down), up.t(), alpha=scale)
    else:
        y = torch.addmm(y.to(up.dtype), F.linear(dropped.to(down.dtype), down), up.t(), alpha=scale).to(y.dtype)
    return y.view(*x.shape[:-1], len(weight))
