"""The helpers of `flash_attn.bert_padding`, which move between a padded batch and packed tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.validate import INDEX_DTYPES, check_tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of `input` that `indices` names."""
    check_tensor("input", input, min_dims=1)
    check_tensor("indices", indices, same_device_as=input, dtypes=INDEX_DTYPES)
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Returns `first_axis_dim` rows of zeros, with `values` in those that `indices` names."""
    check_tensor("values", values, min_dims=1)
    check_tensor("indices", indices, same_device_as=values, shape=values.shape[:1], dtypes=INDEX_DTYPES)
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [B, S, ...] that either mask [B, S] keeps.

    Returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and each row's count of
    `attention_mask` alone.
    """
    check_tensor("hidden_states", hidden_states, min_dims=2)
    used = kept = _as_mask("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        kept = used | _as_mask("unused_mask", unused_mask, hidden_states)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs rows of several sequences each. The mask [B, S] lists each row's lengths, and then zeros."""
    check_tensor("hidden_states", hidden_states, min_dims=2)
    lengths = attention_mask_in_length
    is_length = _as_mask("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[is_length])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _as_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != hidden_states.shape[:2]:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"{name} must have shape {list(hidden_states.shape[:2])}, got {found}")
    return mask != 0


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = kept.flatten().nonzero().flatten(), F.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
