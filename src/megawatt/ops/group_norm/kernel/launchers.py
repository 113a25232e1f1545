"""Brings tensors into one of the two dense layouts, and allocates in it."""

from typing import Any

import torch
from torch import Tensor

from megawatt.ops.group_norm.kernel.backward import differentiate
from megawatt.ops.group_norm.kernel.forward import normalize
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped


def group_norm_forward(x: Tensor, *rest: Any) -> Tensors:
    terms, options, last = rest[:-1], rest[-1], _is_channels_last(x)
    y = _empty(x, last, options.dtype)
    if launches_skipped():  # cutting would tie a compiled graph to these sizes
        return y, x.new_empty((x.shape[0], options.groups, 2), dtype=torch.float32)
    return y, normalize(y, _dense(x, last), last, terms, options)


def group_norm_backward(dy: Tensor, statistics: Tensor, x: Tensor, *rest: Any) -> Tensors:
    terms, (needs, options), last = rest[:-2], rest[-2:], _is_channels_last(x)
    dx = _empty(x, last, x.dtype) if needs[0] else None
    if launches_skipped():
        return dx, *(t.new_empty(t.shape) if need else None for t, need in zip(terms, needs[1:], strict=True))
    return dx, *differentiate(dx, _dense(dy, last), _dense(x, last), last, statistics, terms, needs[1:], options)


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1


def _dense(x: Tensor, last: bool) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x.contiguous()


def _empty(x: Tensor, last: bool, dtype: torch.dtype) -> Tensor:
    if not last or x.is_contiguous():
        return x.new_empty(x.shape, dtype=dtype)
    strides = [x.shape[1] * x.shape[axis + 1 :].numel() for axis in range(1, x.ndim)]
    return x.new_empty_strided(x.shape, (strides[0], 1, *strides[1:]), dtype=dtype)
