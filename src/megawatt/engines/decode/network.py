"""A Llama-like decoder in plain terms, and its mathematics in plain PyTorch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS

NO_WINDOW = 1 << 30


class Matrix(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None


class DecoderLayer(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None  # over each head
    k_norm: Tensor | None
    window: int  # of keys, with the query's own

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self[:7]

    @property
    def norms(self) -> tuple[Tensor | None, ...]:
        return self[7:11]


class Network(NamedTuple):
    embedding: Tensor
    layers: tuple[DecoderLayer, ...]
    norm: Tensor
    head: Matrix
    head_size: int
    eps: float
    scale: float
    activation: str
    rotary: Callable[[Tensor], tuple[Tensor, Tensor]]  # positions [T] to cos and sin [T, head_size]

    def matrices(self) -> Iterator[Matrix]:
        for layer in self.layers:
            yield from layer.matrices
        yield self.head


def logits_of(network: Network, tokens: Tensor, positions: Tensor) -> Tensor:
    """[T, V], for one sequence."""
    cos, sin = network.rotary(positions)
    distances = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, network.eps)

    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    stream = network.embedding[tokens]
    for layer in network.layers:
        x = normed(stream, layer.attention_norm)
        q, k, v = (F.linear(x, *each).unflatten(1, (-1, network.head_size)).transpose(0, 1) for each in layer[:3])
        q, k = rotated(normed(q, layer.q_norm)), rotated(normed(k, layer.k_norm))
        seen = (distances >= 0) & (distances < layer.window)
        attended = F.scaled_dot_product_attention(q, k, v, seen, scale=network.scale, enable_gqa=True)
        stream = stream + F.linear(attended.transpose(0, 1).flatten(1), *layer.out)
        x = normed(stream, layer.mlp_norm)
        inner = ACTIVATIONS[network.activation](F.linear(x, *layer.gate)) * F.linear(x, *layer.up)
        stream = stream + F.linear(inner, *layer.down)
    return F.linear(normed(stream, network.norm), *network.head)
