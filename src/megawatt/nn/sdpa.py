"""Helpers for code that replaces PyTorch's scaled_dot_product_attention."""

import torch
from torch import Tensor

from megawatt.ops.attention.backends import MAX_HEAD_DIM
from megawatt.ops.precision import matmul_dtype
from megawatt.runtime.device import is_hopper, why_no_kernel
from megawatt.runtime.forcing import forced_backend


def why_sdpa_is_better(x: Tensor, head_dim: int, *, has_spans: bool = False) -> str | None:
    """Returns the reason to leave attention to SDPA, if any.

    `x` has the device and dtype of the heads. `has_spans` says that SDPA would need a square mask and we do not.
    """
    if forced_backend("attention_varlen" if has_spans else "attention") is not None:
        return None
    if head_dim > MAX_HEAD_DIM:
        return f"its heads are wider than {MAX_HEAD_DIM}"
    if not has_spans and x.is_cuda and matmul_dtype(x) == torch.float32 and not (is_hopper(x) and head_dim <= 64):
        return "PyTorch's own kernel is faster in fp32"
    return why_no_kernel(x)


def causal_from_top_left(q: Tensor, k: Tensor) -> tuple[Tensor | None, bool]:
    """Returns (spans, causal) for SDPA's `is_causal`, which aligns the first query with the first key."""
    if q.shape[-2] == k.shape[-2]:
        return None, True
    ends = torch.arange(1, q.shape[-2] + 1, device=q.device, dtype=torch.int32).clamp(max=k.shape[-2])
    # Zeros, then the ends. Inductor fails on a stack of them in torch 2.11.
    return torch.arange(2, device=q.device, dtype=torch.int32).view(1, 2, 1) * ends, False
