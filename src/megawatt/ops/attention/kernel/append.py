"""All that comes before attention against a cache, in one launch: checks, rotation, appending and spans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.cache import OUT_OF_RANGE, KVCacheView, NewTokens, queries_advance
from megawatt.ops.attention.kernel.arguments import by_head
from megawatt.ops.attention.kernel.tiles import gather, padded, rows_of, scatter
from megawatt.ops.attention.problem import AttentionOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_MESSAGE = tl.constexpr(OUT_OF_RANGE)
_HEADS, _PAGES = tl.constexpr(8), tl.constexpr(256)


@triton.jit
def _move(source_ptrs, target_ptrs, head_mask, rotary, position, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Copies some heads of one token, and turns their leading pairs if `rotary` is (cos_ptr, sin_ptr, pairs)."""
    x = gather(source_ptrs, head_mask, WIDTH)
    if rotary is not None:
        cos_ptr, sin_ptr, pairs = rotary
        cols = tl.arange(0, padded(WIDTH))[None, :]
        if INTERLEAVED:
            angle, leads, partner = cols // 2, cols % 2 == 0, cols ^ 1
        else:
            angle, leads, partner = cols % pairs, cols < pairs, (cols + pairs) % (2 * pairs)
        turned = head_mask[:, None] & (cols < 2 * pairs)
        angle = position.to(tl.int64) * pairs + tl.broadcast_to(angle, turned.shape)
        cos, sin = tl.load(cos_ptr + angle, turned, 1.0), tl.load(sin_ptr + angle, turned, 0.0)
        other = tl.load(source_ptrs[:, None] + partner, turned, 0.0).to(tl.float32)
        x = x.to(tl.float32) * cos.to(tl.float32) + tl.where(leads, -other, other) * sin.to(tl.float32)
    scatter(target_ptrs, head_mask, x, WIDTH)


@triton.jit
def _pages_exist(table_ptr, first, end, pool):
    missing = tl.zeros([_PAGES], tl.int32)
    for opening in range(first, end, _PAGES):
        index = opening + tl.arange(0, _PAGES)
        page = tl.load(table_ptr + index, index < end, 0)
        missing |= ((page < 0) | (page >= pool)).to(tl.int32)
    return tl.max(missing, 0) == 0


@triton.jit(
    do_not_specialize=[
        "lengths", "stride_table", "pool", "page_size", "capacity", "positions", "heads", "kv_heads", "queries", "new",
        "left", "right",
    ]
)  # fmt: skip
def kv_cache_append_kernel(
    spans_ptr, anchors_ptr, rotated, q, k_cache, v_cache, k, v, rotary, lengths, starts_ptr, table_ptr,
    stride_table, pool, page_size, capacity, positions, heads, kv_heads, queries, new, left, right,
    D: tl.constexpr, DV: tl.constexpr, INTERLEAVED: tl.constexpr, ADVANCE: tl.constexpr,
):  # fmt: skip
    """A program has _HEADS heads of one token, of the queries and of the new keys. A bad sequence changes nothing."""
    tokens = tl.maximum(queries, new)
    batch, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    length = tl.load(lengths + batch) if lengths.dtype.is_ptr() else lengths
    start = 0 if starts_ptr is None else tl.load(starts_ptr + batch)
    valid = (start >= 0) & (start <= length) & (length <= capacity - new)
    if rotary is not None:
        valid &= length <= positions - tl.maximum(new, queries if ADVANCE else 1)
    start, length = tl.where(valid, start, 0).to(tl.int32), tl.where(valid, length, 0).to(tl.int32)
    end = tl.where(valid, length + new, 0)
    if table_ptr is not None:
        table_ptr += batch.to(tl.int64) * stride_table
        valid &= _pages_exist(table_ptr, start // page_size, tl.cdiv(end, page_size), pool)
    tl.device_assert(valid, _MESSAGE)

    if (tl.program_id(1) == 0) & (token < queries):
        anchor, spans_ptr = token + end - queries, spans_ptr + batch.to(tl.int64) * 2 * queries + token
        tl.store(anchors_ptr + batch.to(tl.int64) * queries + token, anchor)
        tl.store(spans_ptr, tl.minimum(tl.maximum(anchor - left, start), end))
        tl.store(spans_ptr + queries, tl.minimum(tl.maximum(anchor + right + 1, start), end))
    if rotary is not None:
        source, target = rows_of(q, batch, head, token, 1), rows_of(rotated, batch, head, token, 1)
        position = length + token if ADVANCE else length
        _move(source, target, (head < heads) & (token < queries) & valid, rotary, position, D, INTERLEAVED)
    if k is not None:
        live, position = (token < new) & valid, length + token
        page = batch if table_ptr is None else tl.load(table_ptr + position // page_size, live, 0)
        head_mask, row = (head < kv_heads) & live, position % page_size
        source, target = rows_of(k, batch, head, token, 1), rows_of(k_cache, page, head, row, 1)
        _move(source, target, head_mask, rotary, position, D, INTERLEAVED)
        source, target = rows_of(v, batch, head, token, 1), rows_of(v_cache, page, head, row, 1)
        _move(source, target, head_mask, None, position, DV, INTERLEAVED)


def prepare(
    q: Tensor, cache: KVCacheView, fresh: NewTokens | None, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, their spans, and the keys that they align with."""
    batch, queries, heads, width = q.shape
    spans, anchors = (
        q.new_empty((batch, 2, queries), dtype=torch.int32),
        q.new_empty((batch, queries), dtype=torch.int32),
    )
    k, v, cos, sin, interleaved = fresh or (None, None, None, None, False)
    rotary = None if cos is None or sin is None else (cos.contiguous(), sin.contiguous(), cos.shape[1])
    rotated, new = q if rotary is None else q.new_empty(q.shape), 0 if k is None else k.shape[1]
    lengths, starts, table = (x.contiguous() if isinstance(x, Tensor) else x for x in cache[2:])
    moved = heads if rotary is not None else 1 if k is None else k.shape[2]
    launch(
        kv_cache_append_kernel, (batch * max(queries, new), ceil_div(moved, _HEADS.value)),
        spans, anchors, *map(_by_token, (rotated, q, cache.k, cache.v, k, v)), rotary, lengths, starts, table,
        0 if cache.table is None else cache.table.shape[1], *cache.k.shape[:2], cache.capacity,
        0 if cos is None else len(cos), heads, cache.k.shape[2], queries, new, options.left, options.right,
        D=width, DV=cache.v.shape[3], INTERLEAVED=interleaved, ADVANCE=queries_advance(options),
        debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if fresh is not None:
        torch.autograd.graph.increment_version((cache.k, cache.v))
    return rotated, spans, anchors


def _by_token(x: Tensor | None) -> tuple[object, ...] | None:
    return (
        None if x is None else by_head((x if x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous()).transpose(1, 2))
    )
