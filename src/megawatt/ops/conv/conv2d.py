"""What surrounds a 2-D convolution that has no norm: its weight's layout, its bias, a residual, and doubling."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import matmul_dtype
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.device import why_no_kernel


class SumOptions(NamedTuple):
    factor: float = 1.0
    doubled: bool = False


def add_bias_residual(x: Tensor, bias: Tensor | None, other: Tensor | None, factor: float) -> Tensor:
    """(x + bias + other) * factor, channels-last. x and other are [N, C, H, W], and bias [C]."""
    y: Tensor = _kernel(x, bias, other, SumOptions(factor))[0]
    return y


def upsample_2x(x: Tensor) -> Tensor:
    """Nearest-neighbour upsampling by two, channels-last. It has no backward."""
    y: Tensor = _kernel(x.detach(), None, None, SumOptions(doubled=True))[0]
    return y


def channels_last(weight: Tensor) -> Tensor:
    """Returns a weight [out, in, H, W] in that layout and in autocast's dtype. It has no backward."""
    dtype = matmul_dtype(weight)
    if why_no_kernel(weight) is not None or not weight.is_contiguous() or weight.shape[1] < 16:
        return weight.to(dtype).contiguous(memory_format=torch.channels_last)
    from megawatt.ops.conv.kernel.conv2d import transpose_weight

    return transpose_weight(weight, dtype)


def conv_by_im2col(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Convolves with a contiguous, square weight as one GEMM. The result is channels-last. It has no backward."""
    from megawatt.ops.conv.kernel.conv2d import im2col

    return F.linear(im2col(x, weight.shape[2], stride, padding), weight.flatten(1)).permute(0, 3, 1, 2)


def _route(grads: Tensors, needs: Sequence[bool], _: SumOptions, upstream: Tensors) -> Tensors:
    dsum = upstream[0] if grads[0] is None else grads[0]
    return dsum if needs[0] else None, grads[1], dsum if needs[2] else None


_kernel = KernelOp(
    "megawatt.ops.conv.kernel.conv2d:conv2d_epilogue",
    SumOptions,
    inputs=3,
    outputs=1,
    keep=lambda inputs, *_: (inputs[1],),
    route=_route,
)
