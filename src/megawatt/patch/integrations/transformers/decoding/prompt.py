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


def on_host(prompt: Tensor | None, mask: Tensor | None, vocab_size: int) -> tuple[Tensor, list[bytes]]:
    """Checks the tokens, and returns the mask as bool on the host, and a key for each row's prompt. It waits once."""
    if prompt is not None:
        check_shapes(prompt, None)
        mask = torch.ones_like(prompt) if mask is None else mask
    if mask is None or mask.ndim != 2 or not mask.numel() or (prompt is not None and len(prompt) != len(mask)):
        raise Refusal("it has no attention_mask of shape [batch, tokens]")
    both = (mask if prompt is None else torch.cat((mask.to(prompt), prompt), 1)).cpu().long().numpy()
    is_token, tokens = both[:, : mask.shape[1]], both[:, mask.shape[1] :]  # NumPy's small ops cost less than PyTorch's
    if tokens.size and (tokens.min() < 0 or tokens.max() >= vocab_size):
        raise IndexError(f"tokens must be in [0, {vocab_size - 1}], got {tokens.min()} to {tokens.max()}")
    if is_token.min() < 0 or is_token.max() > 1:  # the stock loop sums it for the positions
        raise Refusal("its attention_mask has other values than 0 and 1")
    return torch.from_numpy(is_token.astype(bool)), [row.tobytes() for row in both]


def has_holes(is_token: Tensor) -> bool:
    """Returns whether any padding follows a token."""
    flags = is_token.numpy()
    return bool(not flags[:, -1].all() or (flags[:, :-1] & ~flags[:, 1:]).any())


def starts_of(is_token: Tensor) -> list[int] | None:
    """Returns the length of each row's padding, if all of it is on the left."""
    return None if has_holes(is_token) else (~is_token.numpy()).sum(1).tolist()


def padding_lengths(prompt: Tensor, mask: Tensor | None, vocab_size: int, max_length: int) -> list[int]:
    """Validates a prompt that must be padded on the left, and returns the length of each row's padding."""
    check_shapes(prompt, mask)
    if (starts := starts_of(on_host(prompt, mask, vocab_size)[0])) is None:
        raise Refusal("its attention_mask has padding elsewhere than on the left")
    check_length(prompt.shape[1] - min(starts), max_length)
    return starts
