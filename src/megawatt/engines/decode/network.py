"""A Llama-like decoder as plain tensors, and its reference implementation in PyTorch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS

NO_WINDOW = 1 << 30


class LinearWeights(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None


class DecoderLayer(NamedTuple):
    q: LinearWeights
    k: LinearWeights
    v: LinearWeights
    out: LinearWeights
    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights
    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None  # over each head
    k_norm: Tensor | None
    window: int  # the sliding window, which counts the query's own key

    @property
    def matrices(self) -> tuple[LinearWeights, ...]:
        return self.q, self.k, self.v, self.out, self.gate, self.up, self.down

    @property
    def norms(self) -> tuple[Tensor | None, ...]:
        return self.attention_norm, self.mlp_norm, self.q_norm, self.k_norm


class Network(NamedTuple):
    embedding: Tensor
    layers: tuple[DecoderLayer, ...]
    norm: Tensor
    lm_head: LinearWeights
    head_dim: int
    eps: float
    scale: float
    activation: str
    rotary: Callable[[Tensor], tuple[Tensor, Tensor]]  # positions [T] to cos and sin [T, head_dim]

    def matrices(self) -> Iterator[LinearWeights]:
        for layer in self.layers:
            yield from layer.matrices
        yield self.lm_head


def reference_logits(network: Network, tokens: Tensor, positions: Tensor) -> Tensor:
    """Returns the logits [T, V] of one sequence."""
    cos, sin = network.rotary(positions)
    distances = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))

    def rms_norm(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, network.eps)

    def rope(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    residual = network.embedding[tokens]
    for layer in network.layers:
        x = rms_norm(residual, layer.attention_norm)
        projections = (F.linear(x, *each) for each in (layer.q, layer.k, layer.v))
        q, k, v = (each.unflatten(1, (-1, network.head_dim)).transpose(0, 1) for each in projections)
        q, k = rope(rms_norm(q, layer.q_norm)), rope(rms_norm(k, layer.k_norm))
        mask = (distances >= 0) & (distances < layer.window)
        attended = F.scaled_dot_product_attention(q, k, v, mask, scale=network.scale, enable_gqa=True)
        residual = residual + F.linear(attended.transpose(0, 1).flatten(1), *layer.out)
        x = rms_norm(residual, layer.mlp_norm)
        intermediate = ACTIVATIONS[network.activation](F.linear(x, *layer.gate)) * F.linear(x, *layer.up)
        residual = residual + F.linear(intermediate, *layer.down)
    return F.linear(rms_norm(residual, network.norm), *network.lm_head)
