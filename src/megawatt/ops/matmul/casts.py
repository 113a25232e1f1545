"""Casts many weights into one buffer. Their gradients are cast back in groups, so that DDP can send them early."""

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
            for part, weight in zip(_parts_of(buffer, offsets, *weights), weights, strict=True):
                part.copy_(weight)
        else:
            importlib.import_module("megawatt.ops.matmul.kernel.casts").cast_into(buffer, *weights)
    return buffer


def cast_from(buffer: Tensor, offsets: Sequence[int], *weights: Tensor) -> Sequence[Tensor]:
    """Returns some weights' parts of the buffer, whose gradients go to those weights."""
    casts: Sequence[Tensor] = (_apply if needs_gradient(*weights) else _parts_of)(buffer, offsets, *weights)
    return casts


def _parts_of(buffer: Tensor, offsets: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(buffer[at : at + x.numel()].view(x.shape) for at, x in zip(offsets, tensors, strict=False))


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, offsets: Sequence[int], *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return _parts_of(buffer, offsets, *weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        given = [x for x in grads if x is not None]
        if len(given) < 2 or torch.is_grad_enabled() or any(map(private.is_batched, given)):
            return None, None, *(None if x is None else x.float() for x in grads)
        casts = iter(_parts_of(cast_at_once(given, torch.float32), offsets_of([x.numel() for x in given]), *given))
        return None, None, *(None if x is None else next(casts) for x in grads)


_apply = private.bare_apply(_Cast)
