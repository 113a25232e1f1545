"""The experts in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate import reference as gates
from megawatt.ops.moe.options import ExpertGate
from megawatt.ops.precision import matmul_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name or "identity": function for name, function in gates.ACTIVATIONS.items()},
    "relu2": lambda x: F.relu(x).square(),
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
) -> Tensor:
    form = ExpertGate(activation or "identity", gate or "none", limit, alpha, up_offset)
    return experts(x, indices, weights, w_gate_up, b_gate_up, w_down, b_down, form)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    gate: ExpertGate,
) -> Tensor:
    top_k, tokens = indices.shape[-1], x.reshape(x.shape[:-1].numel(), x.shape[-1])
    unbound = ([None] * len(w1) if each is None else each.unbind() for each in (w1, b1, w2, b2))
    pairs, results = [], []
    for expert, (w_in, b_in, w_out, b_out) in enumerate(zip(*unbound, strict=True)):
        pairs.append(own := (indices.flatten() == expert).nonzero()[:, 0])
        hidden = gated(F.linear(tokens[own // top_k], w_in, b_in), gate)
        results.append(F.linear(hidden, w_out, b_out) * weights.flatten()[own, None])
    weighted = torch.cat(results)
    by_pair = weighted.new_zeros(indices.numel(), w2.shape[1]).index_copy(0, torch.cat(pairs), weighted)
    return by_pair.view(*indices.shape, w2.shape[1]).sum(-2).to(matmul_dtype(x))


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
