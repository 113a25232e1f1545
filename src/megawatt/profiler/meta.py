"""Fused attention for meta tensors. PyTorch would materialize the scores there, which it does not on a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def attend(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    if q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) and q.shape[3] == v.shape[3]:
        is_causal = len(args) > 2 and args[2]  # after attn_mask and dropout_p
        return private.flash_attention_on_cpu(q, k, v, 0.0, is_causal)[0]
    return private.decompose(ATTENTION, q, k, v, *args, **kwargs)


@contextlib.contextmanager
def fused_attention() -> Iterator[None]:
    with private.scoped_library("aten", "IMPL") as library:
        library.impl(ATTENTION, attend, "AutogradMeta")
        yield
