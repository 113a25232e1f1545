"""A linear layer as a GEMV's operand, and the nonlinearity after it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.formats.reference import dequantize
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.ops.moe.reference import ACTIVATIONS


class LoraFactors(NamedTuple):
    """An unmerged adapter, which adds `scale * b @ a @ dropout(x)`. Each factor may be in 16 bits or in fp32."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    dropout: float = 0.0  # 0 outside training mode


class Matrix(NamedTuple):
    """A linear layer, or some of its outputs. The tensors are the model's own, and whole.

    A dense weight is [out, in], contiguous or the transpose of a contiguous tensor. The experts' has a first axis for
    them, as has their bias; if it is quantised, its rows are those of one expert after another.
    """

    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None
    adapter: LoraFactors | None = None
    rows: slice | None = None  # the outputs that are taken

    def apply(self, x: Tensor, expert: int = 0, experts: int = 1) -> Tensor:
        weight = dequantize(self.weight) if isinstance(self.weight, QuantizedWeight) else self.weight
        weight = weight if weight.ndim == 3 else weight.unflatten(0, (experts, -1))
        y = F.linear(x, weight[expert].to(x), None if self.bias is None else self.bias.view(experts, -1)[expert].to(x))
        if (adapter := self.adapter) is not None:
            y = y + adapter.scale * F.dropout(x, adapter.dropout) @ adapter.a.to(x).T @ adapter.b.to(x).T
        return y if self.rows is None else y[:, self.rows]


class Nonlinearity(NamedTuple):
    """An activation, gated if there is an up projection. The other fields are gpt-oss's, as in `ops.moe`."""

    activation: str = "identity"  # one of `ops.moe`'s, or "sigmoid"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def apply(self, gate: Tensor, up: Tensor | None) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), None if up is None else up.clamp(-self.limit, self.limit)
        function = torch.sigmoid if self.activation == "sigmoid" else ACTIVATIONS[self.activation]
        y = function(gate * self.alpha) / self.alpha
        return y if up is None else y * (up + self.up_offset)
