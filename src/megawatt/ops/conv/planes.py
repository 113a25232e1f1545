"""What surrounds a 2-D convolution that has no norm: its bias, a residual, and doubling the image."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megawatt.runtime.autograd import KernelOp, Tensors


class SumOptions(NamedTuple):
    factor: float = 1.0
    doubled: bool = False


def add_to_planes(x: Tensor, bias: Tensor | None, other: Tensor | None, factor: float) -> Tensor:
    """(x + bias + other) * factor, channels-last. x and other are [N, C, H, W], and bias [C]."""
    y: Tensor = _kernel(x, bias, other, SumOptions(factor))[0]
    return y


def double_planes(x: Tensor) -> Tensor:
    """Nearest-neighbour upsampling by two, channels-last. It has no backward."""
    y: Tensor = _kernel(x.detach(), None, None, SumOptions(doubled=True))[0]
    return y


def _route(grads: Tensors, needs: Sequence[bool], _: SumOptions, upstream: Tensors) -> Tensors:
    dsum = upstream[0] if grads[0] is None else grads[0]
    return dsum if needs[0] else None, grads[1], dsum if needs[2] else None


_kernel = KernelOp(
    "megawatt.ops.conv.kernel.planes:finish_planes",
    SumOptions,
    inputs=3,
    outputs=1,
    keep=lambda inputs, *_: (inputs[1],),
    route=_route,
)
