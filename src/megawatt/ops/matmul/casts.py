"""Casts many weights into one buffer. Each has an autograd node of its own, so DDP gets its gradient as early."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forces_reference

BLOCK = 8192  # each weight begins at a multiple of it


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Returns where each weight begins in the buffer, and then the buffer's size."""
    return [*itertools.accumulate((ceil_div(size, BLOCK) * BLOCK for size in sizes), initial=0)]


def cast_at_once(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    *offsets, total = offsets_of([x.numel() for x in weights])
    with torch.no_grad():
        buffer = weights[0].new_empty(total, dtype=dtype)
        if forces_reference() or why_no_kernel(*weights) is not None:
            for weight, offset in zip(weights, offsets, strict=True):
                _part_of(buffer, offset, weight).copy_(weight)
        else:
            importlib.import_module("megawatt.ops.matmul.kernel.casts").cast_into(buffer, *weights)
    return buffer


def cast_from(weight: Tensor, buffer: Tensor, offset: int) -> Tensor:
    """Returns the weight's part of the buffer, whose gradient goes to the weight."""
    cast: Tensor = _apply(weight, buffer, offset) if needs_gradient(weight) else _part_of(buffer, offset, weight)
    return cast


def _part_of(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    return buffer[offset : offset + like.numel()].view(like.shape)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, buffer: Tensor, offset: int) -> Tensor:
        ctx.set_materialize_grads(False)
        return _part_of(buffer, offset, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else grad.float(), None, None


_apply = private.bare_apply(_Cast)
