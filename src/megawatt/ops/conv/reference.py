"""A convolution and its GroupNorm, in plain PyTorch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.group_norm.reference import group_norm

CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}  # by the dimensions of x


def conv_group_norm(
    x: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    convolved = CONVOLUTIONS[x.ndim](x, conv_weight, conv_bias, stride, padding)
    return group_norm(convolved, groups, weight, bias, eps=eps, activation=activation)
