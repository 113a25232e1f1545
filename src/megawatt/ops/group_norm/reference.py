"""GroupNorm in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.precision import result_dtype, upcast


def normalize_groups(
    x: Tensor, groups: int, terms: Sequence[Tensor | None], eps: float, activation: str | None
) -> Tensor:
    """Applies GroupNorm and the activation in at least fp32. `terms` are the fields of `GroupNormTerms`."""
    ones = (1,) * (x.ndim - 2)
    conv_bias, embedding, weight, bias, scale, shift = (None if t is None else t.view(*t.shape, *ones) for t in terms)
    y = _affine(_affine(upcast(x), None, conv_bias), None, embedding)
    y = y.reshape(len(x), groups, x.shape[1:].numel() // groups)
    y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).view(x.shape)
    return ACTIVATIONS[activation](_affine(_affine(y, weight, bias), scale, shift))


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


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift
