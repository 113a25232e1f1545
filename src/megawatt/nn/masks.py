"""The masks of torch.nn.MultiheadAttention, where True blocks and a float is added, in the terms of our op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import cast_for_matmul

_SOURCE = "_megawatt_blocked"


def as_additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Converts a boolean mask to 0 and -inf, as PyTorch's encoder would, and tags the result with its source.

    The encoder hands on a float mask as it is. Without the tag, only waiting for the GPU could tell it from a bias.
    """
    if type(mask) is not Tensor or mask.dtype != torch.bool:
        return mask
    additive = _additive(mask, dtype)
    setattr(additive, _SOURCE, mask)
    return additive


def as_given(mask: Tensor | None) -> Any:
    """Undoes `as_additive`."""
    return getattr(mask, _SOURCE, mask)


def mask_and_bias(
    attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, extra_keys: int
) -> tuple[Tensor | None, Tensor | None]:
    """Returns our op's (mask, bias), which broadcast to [B, H, Sq, Sk + extra_keys].

    The padding stays [B, 1, 1, Sk] unless both inputs are floats.
    """
    terms = []
    if attn_mask is not None:
        terms.append(as_given(attn_mask) if attn_mask.ndim == 2 else as_given(attn_mask).unflatten(0, q.shape[:2]))
    if padding is not None:
        terms.append(as_given(padding).reshape(q.shape[0], 1, 1, -1))
    mask = bias = None
    for term in terms:
        term = F.pad(term, (0, extra_keys)) if extra_keys else term
        if term.dtype == torch.bool and mask is None:
            mask = ~term
        else:
            term = _additive(term, q.dtype) if term.dtype == torch.bool else cast_for_matmul(term)
            bias = term if bias is None else bias + term
    return mask, bias


def _additive(blocked: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(blocked, dtype=dtype).masked_fill_(blocked, -torch.inf)
