"""Validates the prompt that a caller gives."""

import torch
from torch import Tensor

from megawatt.ops.validate import INDEX_DTYPES, check_tensor
from megawatt.runtime.refusal import Refusal


def check_length(length: int, max_length: int) -> None:
    if length > max_length:
        raise ValueError(f"the model takes at most {max_length} tokens (max_position_embeddings), and got {length}")


def check_shapes(prompt: Tensor, mask: Tensor | None) -> None:
    check_tensor("input_ids", prompt, dtypes=INDEX_DTYPES)
    if prompt.ndim != 2 or prompt.numel() == 0:
        raise ValueError(f"input_ids must have shape [batch, tokens], and not be empty, got {list(prompt.shape)}")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != prompt.shape):
        raise ValueError(f"attention_mask must have shape {list(prompt.shape)}, got {list(getattr(mask, 'shape', ()))}")


def padding_lengths(prompt: Tensor, mask: Tensor | None, vocab_size: int, max_length: int) -> list[int]:
    """Validates the prompt, and returns the length of each row's left padding. It synchronises with the device once."""
    check_shapes(prompt, mask)
    both = torch.stack((prompt, torch.ones_like(prompt) if mask is None else mask.to(prompt)))
    tokens, is_token = both.cpu().numpy()  # NumPy's small ops cost less than PyTorch's
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise IndexError(f"tokens must be in [0, {vocab_size - 1}], got {tokens.min()} to {tokens.max()}")
    if is_token.min() < 0 or is_token.max() > 1:  # the stock loop sums it for the positions
        raise Refusal("its attention_mask has other values than 0 and 1")
    is_token = is_token.astype(bool)
    if not is_token[:, -1].all() or (is_token[:, :-1] & ~is_token[:, 1:]).any():
        raise Refusal("its attention_mask has padding elsewhere than on the left")
    starts: list[int] = (~is_token).sum(1).tolist()
    check_length(prompt.shape[1] - min(starts), max_length)
    return starts
