"""Spans, the interval of keys that each query sees (or the reverse): building them, and masking by them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.problem import SpanOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_BLOCK = 256


class MaskInfo(NamedTuple):
    """The interval of columns that each row sees. Rows are queries and columns keys, or the reverse for dk and dv."""

    spans_ptr: tl.tensor | None
    stride_spans: tl.tensor
    num_rows: tl.tensor
    num_cols: tl.tensor
    # Without spans, row i sees [i + first_offset, i + end_offset).
    first_offset: tl.tensor
    end_offset: tl.tensor


class BlockBounds(NamedTuple):
    """The columns that any row of a block sees, and those that all of its rows see, which need no masking."""

    any_first: tl.tensor
    any_end: tl.tensor
    all_first: tl.tensor
    all_end: tl.tensor


@triton.jit
def row_bounds(mask_info, batch, row):
    """Returns the columns [first, end) that a row sees. `row` is a scalar or a vector."""
    spans_ptr, stride_spans, num_rows, num_cols, first_offset, end_offset = mask_info
    row = tl.minimum(row, num_rows - 1)
    if spans_ptr is None:
        first, end = row + first_offset, row + end_offset
    else:
        spans_ptr += batch.to(tl.int64) * stride_spans
        first, end = tl.load(spans_ptr + row), tl.load(spans_ptr + num_rows + row)
    return tl.minimum(tl.maximum(first, 0), num_cols), tl.minimum(tl.maximum(end, 0), num_cols)


@triton.jit
def block_bounds(mask_info, batch, start, BLOCK: tl.constexpr):
    """Returns the `BlockBounds` of BLOCK rows from `start`."""
    any_first, all_end = row_bounds(mask_info, batch, start)
    all_first, any_end = row_bounds(mask_info, batch, start + BLOCK - 1)
    return BlockBounds(any_first, any_end, all_first, all_end)


@triton.jit
def apply_span_mask(tile, offsets, start, first, end, all_first, all_end, fill):
    """Writes `fill` to the columns, start + offsets, that lie outside each row's [first, end)."""
    # In an MMA accumulator's layout these two bits come from the thread and the rest are constants, which then need no
    # registers.
    constant_part, thread_start = (offsets & ~6)[None, :], (start + (offsets & 6))[None, :]
    if start < all_first:
        tile = tl.where(constant_part >= first[:, None] - thread_start, tile, fill)
    if start + tile.shape[1] > all_end:
        tile = tl.where(constant_part < end[:, None] - thread_start, tile, fill)
    return tile


@triton.jit
def _count_at_most(sorted_ptr, count, values, steps):
    """Returns how many of `count` sorted entries are at most each value, by a binary search of `steps` bits."""
    found = tl.zeros_like(values)
    for step in range(steps):
        probe = found + (1 << (steps - 1 - step))
        entry = tl.load(sorted_ptr + probe - 1, probe <= count, 0)
        found = tl.where((probe <= count) & (entry <= values), probe, found)
    return found


@triton.jit(do_not_specialize=["offsets", "steps", "seqlen_q", "seqlen_k", "left", "right"])
def spans_from_seqlens_kernel(
    spans_ptr, cu_seqlens_q_ptr, cu_seqlens_k_ptr, offsets, steps, seqlen_q, seqlen_k, left, right, BLOCK: tl.constexpr
):
    """One program finds the sequences and the spans of BLOCK queries, and validates BLOCK entries of cu_seqlens."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    following = tl.minimum(index + 1, offsets - 1)
    for is_keys in tl.static_range(2):
        ptr = cu_seqlens_k_ptr if is_keys else cu_seqlens_q_ptr
        offset, next_offset = tl.load(ptr + tl.minimum(index, offsets - 1)), tl.load(ptr + following)
        in_order = (offset >= 0) & (offset <= next_offset) & (next_offset <= (seqlen_k if is_keys else seqlen_q))
        tl.device_assert(in_order, "cu_seqlens must be non-decreasing, and must stay within the tokens")

    # A query outside every sequence gets the same offset twice, and so no keys.
    num_started = _count_at_most(cu_seqlens_q_ptr, offsets, index, steps)
    seq_begin, seq_end = tl.maximum(num_started - 1, 0), tl.minimum(num_started, offsets - 1)
    low, high = tl.load(cu_seqlens_k_ptr + seq_begin).to(tl.int32), tl.load(cu_seqlens_k_ptr + seq_end).to(tl.int32)
    position = index + high - tl.load(cu_seqlens_q_ptr + seq_end).to(tl.int32)
    tl.store(spans_ptr + index, tl.minimum(tl.maximum(position - left, low), high), index < seqlen_q)
    tl.store(spans_ptr + seqlen_q + index, tl.minimum(tl.maximum(position + right + 1, low), high), index < seqlen_q)


def sequence_spans_forward(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: SpanOptions) -> tuple[Tensor]:
    spans = cu_seqlens_q.new_empty((1, 2, options.seqlen_q), dtype=torch.int32)
    offsets = cu_seqlens_q.numel()
    launch(
        spans_from_seqlens_kernel, (ceil_div(torch.sym_max(options.seqlen_q, offsets), _BLOCK),),
        spans, cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(), offsets, _search_steps(offsets), *options,
        BLOCK=_BLOCK, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return (spans,)


@triton.jit(do_not_specialize=["steps", "seqlen_q", "seqlen_k"])
def spans_transpose_kernel(key_spans_ptr, query_spans_ptr, steps, seqlen_q, seqlen_k, BLOCK: tl.constexpr):
    """One program finds one bound for each of BLOCK keys, by binary search in the queries' spans.

    A key is seen from the first query whose span ends after it, up to the first whose span begins after it.
    """
    blocks = tl.cdiv(seqlen_k, BLOCK)
    plane = (tl.program_id(0) // blocks).to(tl.int64)  # 2 * batch + (0 for first, 1 for end)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    # Keys outside all intervals must not reach the padding queries at either end, which may hold NaN.
    outermost = tl.load(query_spans_ptr + plane * seqlen_q + plane % 2 * (seqlen_q - 1), seqlen_q > 0, 0)
    key = tl.where(plane % 2 == 0, tl.maximum(index, outermost), tl.minimum(index, outermost - 1))
    bound = _count_at_most(query_spans_ptr + (plane ^ 1) * seqlen_q, seqlen_q, key, steps)
    tl.store(key_spans_ptr + plane * seqlen_k + index, bound, index < seqlen_k)


def transpose_spans(spans: Tensor | None, seqlen_k: int) -> Tensor | None:
    """Returns the interval of queries that sees each key, [B, 2, Sk]."""
    if spans is None:
        return None
    batch, _, seqlen_q = spans.shape
    key_spans = spans.new_empty((batch, 2, seqlen_k))
    grid = (batch * 2 * ceil_div(seqlen_k, _BLOCK),)
    launch(spans_transpose_kernel, grid, key_spans, spans, _search_steps(seqlen_q), seqlen_q, seqlen_k, BLOCK=_BLOCK)
    return key_spans


def _search_steps(count: int) -> int:
    # A symbolic size launches nothing, and must not be fixed to its present value.
    return count.bit_length() if isinstance(count, int) else 0
