"""The differentiable functions of the flash-attn package. Their tensors are [B, S, H, D], or [tokens, H, D]."""

from typing import Any

import torch
from torch import Tensor

from megawatt.compat.arguments import (
    WindowSize,
    check_axes,
    check_slopes,
    check_table,
    sequence_of_each,
    shared_options,
)
from megawatt.ops.attention.backends import solve
from megawatt.ops.attention.op import dense_problem, packed_problem
from megawatt.ops.validate import INDEX_DTYPES, check_number, check_tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Computes attention over q [B, Sq, H, D] and k and v [B, Sk, Hkv, D].

    `causal` aligns the last query with the last key. `alibi_slopes` is [H] or [B, H], and may be learned. With
    `return_attn_probs`, the result is (out, lse, None), where the log-sum-exp is [B, H, Sq].
    """
    check_axes("q", q, ("batch", "queries", "heads", "D"))
    check_axes("k", k, (q.shape[0], "keys", "heads", q.shape[3]))
    check_axes("v", v, (*k.shape[:3], "D"))
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    problem = dense_problem(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    if alibi_slopes is not None:
        slopes = check_slopes(alibi_slopes, q, len(q))[:, :, None, None]
        q_positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device, dtype=torch.int32)
        problem = problem._replace(slopes=slopes, q_positions=q_positions[None, None, :, None])
    out, lse = solve(problem)
    out = out.transpose(1, 2).contiguous()
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Computes attention within each of the sequences that are packed into q, k and v, which are [tokens, heads, D].

    With `block_table`, k and v are paged, [pages, page size, Hkv, D], and their used rows are copied out.
    """
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    if block_table is not None:
        k, v = _packed_from_pages(k, v, block_table, cu_seqlens_k, max_seqlen_k)
    problem = packed_problem(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    if alibi_slopes is not None and problem.sequences is not None:
        q_offsets, k_offsets = problem.sequences
        slopes = check_slopes(alibi_slopes, q, len(q_offsets) - 1)
        rows, sequence = sequence_of_each(len(q), q_offsets)
        q_positions = rows + (k_offsets - q_offsets)[1:][sequence]
        slopes = slopes if len(slopes) == 1 else slopes[sequence]
        problem = problem._replace(slopes=slopes.T[None, :, :, None], q_positions=q_positions[None, None, :, None])
    out, lse = solve(problem)
    out = out[0].transpose(0, 1).contiguous()
    return (out, lse[0], None) if return_attn_probs else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """Runs `flash_attn_func` on [B, S, 3, H, D]."""
    check_axes("qkv", qkv, ("batch", "tokens", 3, "heads", "D"))
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """Runs `flash_attn_func` on keys and values of [B, S, 2, Hkv, D]."""
    check_axes("kv", kv, ("batch", "keys", 2, "heads", "D"))
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """Runs `flash_attn_varlen_func` on [tokens, 3, H, D]."""
    check_axes("qkv", qkv, ("tokens", 3, "heads", "D"))
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """Runs `flash_attn_varlen_func` on keys and values of [tokens, 2, Hkv, D]."""
    check_axes("kv", kv, ("tokens", 2, "heads", "D"))
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def _training_options(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    dropout = check_number("dropout_p", dropout_p, low=0, high=1)
    return {"dropout": dropout, "deterministic": deterministic, "return_lse": return_attn_probs}


def _packed_from_pages(k: Tensor, v: Tensor, table: Tensor, offsets: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    check_axes("k", k, ("pages", "page size", "heads", "D"))
    check_axes("v", v, (*k.shape[:3], "D"))
    check_tensor("cu_seqlens_k", offsets, same_device_as=k, dtypes=INDEX_DTYPES, min_dims=1)
    check_table(table, k, len(offsets) - 1)
    page_size = k.shape[1]
    index, sequence = sequence_of_each(len(table) * min(int(max_seqlen), table.shape[1] * page_size), offsets)
    used = (index >= offsets[0]) & (index < offsets[-1])
    position = (index - offsets[sequence]) * used
    # The entries after a sequence's last page may hold anything. Unlike indexing, index_select refuses a negative one.
    rows = (table[sequence, position // page_size] * used).long() * page_size + position % page_size
    return k.flatten(0, 1).index_select(0, rows), v.flatten(0, 1).index_select(0, rows)
