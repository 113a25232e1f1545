"""The norms in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import upcast


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, center: bool, eps: float, offset: float = 0.0
) -> Tensor:
    """Applies LayerNorm if `center`, else RMSNorm, in at least fp32."""
    x = upcast(x)
    if center:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        x = x * (offset + upcast(weight))
    return x if bias is None else x + bias


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return normalize(x, weight, None, center=False, eps=eps, offset=offset).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps=eps, offset=offset), total


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5, invertible: bool = False
) -> Tensor:
    return normalize(x, weight, bias, center=True, eps=eps).to(x.dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout: float = 0.0,
    invertible: bool = False,
) -> tuple[Tensor, Tensor]:
    total = F.dropout(x, dropout) + residual
    return layer_norm(total, weight, bias, eps=eps), total
