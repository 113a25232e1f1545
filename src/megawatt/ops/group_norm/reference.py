"""GroupNorm in plain PyTorch."""

import torch
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.precision import result_dtype, widened


def normalize_groups(x: Tensor, groups: int, terms: tuple[Tensor | None, ...], eps: float, kind: str | None) -> Tensor:
    """In at least fp32. `terms` are the fields of `Terms`."""
    ones = (1,) * (x.ndim - 2)
    conv_bias, embedding, weight, bias, scale, shift = (None if t is None else t.view(*t.shape, *ones) for t in terms)
    y = _affine(_affine(widened(x), None, conv_bias), None, embedding)
    y = y.reshape(len(x), groups, x.shape[1:].numel() // groups)
    y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).view(x.shape)
    return ACTIVATIONS[kind](_affine(_affine(y, weight, bias), scale, shift))


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    scale, shift = (None if t is None else t.flatten(1) for t in (scale, shift))
    y = normalize_groups(x, groups, (None, None, weight, bias, scale, shift), eps, activation)
    return y.to(result_dtype("group_norm", x.dtype, x))


def _affine(x: Tensor, factor: Tensor | None, term: Tensor | None) -> Tensor:
    x = x if factor is None else x * factor
    return x if term is None else x + term
