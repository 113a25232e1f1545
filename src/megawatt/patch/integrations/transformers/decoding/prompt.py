"""Checks of the tokens that a caller gives."""

from typing import Any

import torch
from torch import Tensor

from megawatt.ops.validate import INDEX_DTYPES, check_tensor
from megawatt.runtime.refusal import Refusal


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(f"the model takes at most {limit} tokens (max_position_embeddings), and got {length}")


def starts_of(prompt: Any, mask: Any, vocabulary: int, limit: int) -> list[int]:
    """Where each row's padding ends. It waits for the device once."""
    check_tensor("input_ids", prompt, dtypes=INDEX_DTYPES)
    if prompt.ndim != 2 or prompt.numel() == 0:
        raise ValueError(f"input_ids must have shape [batch, tokens], and not be empty, got {list(prompt.shape)}")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != prompt.shape):
        raise ValueError(f"attention_mask must have shape {list(prompt.shape)}, got {list(getattr(mask, 'shape', ()))}")
    tokens, real = torch.stack((prompt, torch.ones_like(prompt) if mask is None else mask.to(prompt))).cpu()
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        raise IndexError(f"tokens must be in [0, {vocabulary - 1}], got {tokens.min()} to {tokens.max()}")
    real = real != 0
    if not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
        raise Refusal("its attention_mask has padding elsewhere than on the left")
    starts: list[int] = (~real).sum(1).tolist()
    check_length(prompt.shape[1] - min(starts), limit)
    return starts
