"""GroupNorm's launchers, which make the inputs contiguous or channels-last and allocate the results to match."""

from typing import Any

import torch
from torch import Tensor

from megawatt.ops.group_norm.kernel.backward import launch_backward
from megawatt.ops.group_norm.kernel.forward import launch_forward
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped


def group_norm_forward(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Takes x, the terms and the options. Returns y and the statistics."""
    *terms, options = rest
    channels_last = _is_channels_last(x)
    y = _empty(x, channels_last, options.dtype)
    if launches_skipped.value:  # choosing a tiling would tie a compiled graph to these sizes
        return y, x.new_empty((x.shape[0], options.groups, 2), dtype=torch.float32)
    return y, launch_forward(y, _dense(x, channels_last), channels_last, terms, options)


def group_norm_backward(dy: Tensor, statistics: Tensor, x: Tensor, *rest: Any) -> Tensors:
    """Takes dy, the statistics, x, the terms, `needs` and the options. Returns the gradients of x and the terms."""
    *terms, (needs_dx, *needs_terms), options = rest
    channels_last = _is_channels_last(x)
    dx = _empty(x, channels_last, x.dtype) if needs_dx else None
    if launches_skipped.value:
        return dx, *(t.new_empty(t.shape) if need else None for t, need in zip(terms, needs_terms, strict=True))
    dy, x = _dense(dy, channels_last), _dense(x, channels_last)
    return dx, *launch_backward(dx, dy, x, channels_last, statistics, terms, needs_terms, options)


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()


def _empty(x: Tensor, channels_last: bool, dtype: torch.dtype) -> Tensor:
    if not channels_last or x.is_contiguous():
        return x.new_empty(x.shape, dtype=dtype)
    strides = [x.shape[1] * x.shape[axis + 1 :].numel() for axis in range(1, x.ndim)]
    return x.new_empty_strided(x.shape, (strides[0], 1, *strides[1:]), dtype=dtype)
