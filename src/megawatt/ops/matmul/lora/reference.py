"""Linear layers with LoRA adapters in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.reference import linear
from megawatt.ops.precision import matmul_dtype


class AdaptedLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    down: Tensor  # [rank, N]
    up: Tensor  # [out, rank]


class Adapters(NamedTuple):
    """The settings that the adapters of one call share."""

    scale: float
    dropout: float = 0.0
    seed: Tensor | None = None  # of the kernels' dropout
    first_mask: int = 0  # calls that share a seed take different masks


def adapted_linears(
    x: Tensor, layers: Sequence[AdaptedLayer], adapters: Adapters, residual: Tensor | None, precision: str | None
) -> list[Tensor]:
    rows, outputs = x.flatten(0, -2), []  # on a matrix, a layer is two nodes of autograd and not four
    for weight, bias, down, up in layers:
        y, dtype = linear(rows, weight, bias, precision=precision), matmul_dtype(down)
        inner = F.linear(F.dropout(rows, adapters.dropout).to(dtype), down)
        y = y.to(dtype).addmm(inner, up.t(), alpha=adapters.scale).to(y.dtype).view(*x.shape[:-1], len(weight))
        outputs.append(y if residual is None else y + residual)
    return outputs
