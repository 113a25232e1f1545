"""The experts in plain PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate import reference as gates
from megawatt.ops.matmul.reference import linear
from megawatt.ops.moe.options import ExpertGate, ExpertLayer
from megawatt.ops.precision import matmul_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    name or "identity": function for name, function in gates.ACTIVATIONS.items()
}


def moe(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    *,
    activation: str | None = "silu",
    b_gate_up: Tensor | None = None,
    b_down: Tensor | None = None,
    gate: str | None = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    precision: str | None = None,
) -> Tensor:
    form = ExpertGate(activation or "identity", gate or "none", limit, alpha, up_offset)
    layers = ExpertLayer(w_gate_up, b_gate_up), ExpertLayer(w_down, b_down)
    return experts(x, indices, weights, *layers, form, precision)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    first: ExpertLayer,
    last: ExpertLayer,
    gate: ExpertGate,
    precision: str | None = None,
) -> Tensor:
    top_k, tokens, w2 = indices.shape[-1], x.reshape(x.shape[:-1].numel(), x.shape[-1]), last.weight
    pairs, results = [], []
    for expert, (own_first, own_last) in enumerate(zip(_by_expert(first), _by_expert(last), strict=True)):
        pairs.append(own := (indices.flatten() == expert).nonzero()[:, 0])
        hidden = gated(_linear(precision, tokens[own // top_k], *own_first), gate)
        results.append(_linear(precision, hidden, *own_last) * weights.flatten()[own, None])
    weighted = torch.cat(results)
    by_pair = weighted.new_zeros(indices.numel(), w2.shape[1]).index_copy(0, torch.cat(pairs), weighted)
    return by_pair.view(*indices.shape, w2.shape[1]).sum(-2).to(matmul_dtype(x))


def _by_expert(layer: ExpertLayer) -> Iterator[tuple[Any, ...]]:
    return zip(*([None] * len(layer.weight) if x is None else x.unbind() for x in layer), strict=True)


def _linear(
    precision: str | None, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor | None, lora_b: Tensor
) -> Tensor:
    if precision is None:
        y = F.linear(x, weight, bias)
    else:
        exact = F.linear(x.detach(), weight)  # which only gives the weight its gradient
        y = linear(x, weight.detach(), bias, precision=precision) + (exact - exact.detach())
    return y if lora_a is None else y + F.linear(F.linear(x, lora_a), lora_b)


def gated(z: Tensor, gate: ExpertGate) -> Tensor:
    """Returns the hidden values of the first GEMM's result."""
    if gate.layout == "none":
        g, up = z, None
    else:
        g, up = (z[..., ::2], z[..., 1::2]) if gate.layout == "interleaved" else z.tensor_split(2, -1)
    if gate.limit is not None:
        g, up = g.clamp(max=gate.limit), None if up is None else up.clamp(-gate.limit, gate.limit)
    value = ACTIVATIONS[gate.activation](g) if gate.alpha == 1 else g * torch.sigmoid(gate.alpha * g)
    return value if up is None else value * (up + gate.up_offset)
