"""The work before attention against a KV cache, in one launch: bounds checks, RoPE, the append and the spans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.cache_inputs import OUT_OF_RANGE, KVCacheView, NewTokens, queries_advance
from megawatt.ops.attention.kernel.arguments import TensorArg, by_head
from megawatt.ops.attention.kernel.tiles import gather, padded, rows_of, scatter
from megawatt.ops.attention.problem import AttentionOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_MESSAGE = tl.constexpr(OUT_OF_RANGE)
_HEADS, _PAGES = tl.constexpr(8), tl.constexpr(256)


@triton.jit
def _copy_heads(source_ptrs, target_ptrs, head_mask, rotary, position, DIM: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Copies some heads of one token, with RoPE on the leading pairs if `rotary` is (cos_ptr, sin_ptr, pairs)."""
    x = gather(source_ptrs, head_mask, DIM)
    if rotary is not None:
        cos_ptr, sin_ptr, pairs = rotary
        cols = tl.arange(0, padded(DIM))[None, :]
        if INTERLEAVED:
            angle, is_first, partner = cols // 2, cols % 2 == 0, cols ^ 1
        else:
            angle, is_first, partner = cols % pairs, cols < pairs, (cols + pairs) % (2 * pairs)
        rope_mask = head_mask[:, None] & (cols < 2 * pairs)
        angle = position.to(tl.int64) * pairs + tl.broadcast_to(angle, rope_mask.shape)
        cos, sin = tl.load(cos_ptr + angle, rope_mask, 1.0), tl.load(sin_ptr + angle, rope_mask, 0.0)
        other = tl.load(source_ptrs[:, None] + partner, rope_mask, 0.0).to(tl.float32)
        x = x.to(tl.float32) * cos.to(tl.float32) + tl.where(is_first, -other, other) * sin.to(tl.float32)
    scatter(target_ptrs, head_mask, x, DIM)


@triton.jit
def _pages_in_range(table_ptr, first, end, num_pages):
    missing = tl.zeros([_PAGES], tl.int32)
    for start in range(first, end, _PAGES):
        index = start + tl.arange(0, _PAGES)
        page = tl.load(table_ptr + index, index < end, 0)
        missing |= ((page < 0) | (page >= num_pages)).to(tl.int32)
    return tl.max(missing, 0) == 0


@triton.jit(
    do_not_specialize=[
        "lengths", "stride_table", "num_pages", "page_size", "capacity", "rope_len", "heads", "kv_heads",
        "seqlen_q", "seqlen_new", "left", "right",
    ]
)  # fmt: skip
def kv_cache_append_kernel(
    spans_ptr, q_positions_ptr, rotated, q, k_cache, v_cache, k, v, rotary, lengths, starts_ptr, table_ptr,
    stride_table, num_pages, page_size, capacity, rope_len, heads, kv_heads, seqlen_q, seqlen_new, left, right,
    D: tl.constexpr, DV: tl.constexpr, INTERLEAVED: tl.constexpr, ADVANCE: tl.constexpr,
):  # fmt: skip
    """One program owns _HEADS heads of one token: it applies RoPE to q and the new k, and appends k and v.

    The program of the first heads also stores the query's span and position. A sequence that is out of range trips an
    assertion, and leaves the cache unchanged.
    """
    tokens = tl.maximum(seqlen_q, seqlen_new)
    batch, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    length = tl.load(lengths + batch) if lengths.dtype.is_ptr() else lengths
    start = 0 if starts_ptr is None else tl.load(starts_ptr + batch)
    valid = (start >= 0) & (start <= length) & (length <= capacity - seqlen_new)
    if rotary is not None:
        valid &= length <= rope_len - tl.maximum(seqlen_new, seqlen_q if ADVANCE else 1)
    start, length = tl.where(valid, start, 0).to(tl.int32), tl.where(valid, length, 0).to(tl.int32)
    end = tl.where(valid, length + seqlen_new, 0)
    if table_ptr is not None:
        table_ptr += batch.to(tl.int64) * stride_table
        valid &= _pages_in_range(table_ptr, start // page_size, tl.cdiv(end, page_size), num_pages)
    tl.device_assert(valid, _MESSAGE)

    if (tl.program_id(1) == 0) & (token < seqlen_q):
        q_position, spans_ptr = token + end - seqlen_q, spans_ptr + batch.to(tl.int64) * 2 * seqlen_q + token
        tl.store(q_positions_ptr + batch.to(tl.int64) * seqlen_q + token, q_position)
        tl.store(spans_ptr, tl.minimum(tl.maximum(q_position - left, start), end))
        tl.store(spans_ptr + seqlen_q, tl.minimum(tl.maximum(q_position + right + 1, start), end))
    if rotary is not None:
        source, target = rows_of(q, batch, head, token, 1), rows_of(rotated, batch, head, token, 1)
        position = length + token if ADVANCE else length
        _copy_heads(source, target, (head < heads) & (token < seqlen_q) & valid, rotary, position, D, INTERLEAVED)
    if k is not None:
        appends, position = (token < seqlen_new) & valid, length + token
        page = batch if table_ptr is None else tl.load(table_ptr + position // page_size, appends, 0)
        head_mask, row = (head < kv_heads) & appends, position % page_size
        source, target = rows_of(k, batch, head, token, 1), rows_of(k_cache, page, head, row, 1)
        _copy_heads(source, target, head_mask, rotary, position, D, INTERLEAVED)
        source, target = rows_of(v, batch, head, token, 1), rows_of(v_cache, page, head, row, 1)
        _copy_heads(source, target, head_mask, None, position, DV, INTERLEAVED)


def prepare(
    q: Tensor, cache: KVCacheView, new: NewTokens | None, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Appends to the cache, and returns the rotated queries, their spans and their positions among the keys."""
    batch, seqlen_q, heads, head_dim = q.shape
    spans, q_positions = (
        q.new_empty((batch, 2, seqlen_q), dtype=torch.int32),
        q.new_empty((batch, seqlen_q), dtype=torch.int32),
    )
    k, v, cos, sin, interleaved = new or (None, None, None, None, False)
    rotary = None if cos is None or sin is None else (cos.contiguous(), sin.contiguous(), cos.shape[1])
    rotated, seqlen_new = q if rotary is None else q.new_empty(q.shape), 0 if k is None else k.shape[1]
    lengths, starts, table = (
        x.contiguous() if isinstance(x, Tensor) else x for x in (cache.lengths, cache.starts, cache.table)
    )
    copied_heads = heads if rotary is not None else 1 if k is None else k.shape[2]
    launch(
        kv_cache_append_kernel, (batch * max(seqlen_q, seqlen_new), ceil_div(copied_heads, _HEADS.value)),
        spans, q_positions, *map(_by_token, (rotated, q, cache.k, cache.v, k, v)), rotary, lengths, starts, table,
        0 if cache.table is None else cache.table.shape[1], *cache.k.shape[:2], cache.capacity,
        0 if cos is None else len(cos), heads, cache.k.shape[2], seqlen_q, seqlen_new, options.left, options.right,
        D=head_dim, DV=cache.v.shape[3], INTERLEAVED=interleaved, ADVANCE=queries_advance(options),
        debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if new is not None:
        torch.autograd.graph.increment_version((cache.k, cache.v))
    return rotated, spans, q_positions


def _by_token(x: Tensor | None) -> TensorArg | None:
    return (
        None if x is None else by_head((x if x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous()).transpose(1, 2))
    )
