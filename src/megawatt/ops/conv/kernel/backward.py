"""The backward of a convolution with its norm. The convolution's own is cuDNN's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.group_norm.kernel.launchers import group_norm_backward
from megawatt.ops.group_norm.op import GroupOptions
from megawatt.runtime.autograd import Tensors


def differentiate(
    dy: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, sums: Tensor, *rest: Any,
    stride: Sequence[int], padding: Sequence[int], transposed: bool = False,
) -> Tensors:  # fmt: skip
    """`sums` is the convolution's result without its bias. The options begin with the norm's."""
    terms, (needs, options) = rest[:-2], rest[-2:]
    wanted = any(needs[:2]), *needs[2 : 2 + len(terms)]
    dsums, *dterms = group_norm_backward(dy, statistics, sums, *terms, wanted, GroupOptions(*options[:4]))
    if dsums is None:
        return None, None, *dterms
    geometry: tuple[Any, ...] = stride, padding, [1] * len(stride), transposed, [0] * len(stride), 1
    grads = torch.ops.aten.convolution_backward(dsums.to(x.dtype), x, weight, None, *geometry, [*needs[:2], False])
    # A compiled graph must know the strides beforehand.
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    pairs = zip(grads, needs[:2], strict=False)
    return *(grad.contiguous(memory_format=layout) if need else None for grad, need in pairs), *dterms
