"""Attention on meta tensors. PyTorch would write out its scores there, which it does not on a card."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    if q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) and q.shape[3] == v.shape[3]:
        return private.flash_attention_on_cpu(q, k, v, 0.0, len(rest) > 2 and rest[2])[0]
    return private.decompose(ATTENTION, q, k, v, *rest, **named)


@contextlib.contextmanager
def fused_attention() -> Iterator[None]:
    with private.scoped_library("aten", "IMPL") as library:
        library.impl(ATTENTION, attend, "AutogradMeta")
        yield
