"""Which keys each query sees, and which queries see each key: building the intervals, and reading them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.problem import SpanOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_BLOCK = 256


@triton.jit
def visible(sight, batch, index):
    """The interval of the other side that position `index` meets. `index` is a scalar or a vector.

    `sight` is (spans_ptr, stride_spans, count, other_count, behind, ahead), for queries or, transposed, for keys.
    """
    spans_ptr, stride_spans, count, other_count, behind, ahead = sight
    index = tl.minimum(index, count - 1)
    if spans_ptr is None:
        first, end = index + behind, index + ahead
    else:
        spans_ptr += batch.to(tl.int64) * stride_spans
        first, end = tl.load(spans_ptr + index), tl.load(spans_ptr + count + index)
    return tl.minimum(tl.maximum(first, 0), other_count), tl.minimum(tl.maximum(end, 0), other_count)


@triton.jit
def visible_to_block(sight, batch, start, BLOCK: tl.constexpr):
    """What any of BLOCK positions meets, then what all of them meet, where no mask is needed."""
    any_first, all_end = visible(sight, batch, start)
    all_first, any_end = visible(sight, batch, start + BLOCK - 1)
    return any_first, any_end, all_first, all_end


@triton.jit
def hide_edges(tile, lanes, start, first, end, all_first, all_end, fill):
    """Fills the columns, start + lanes, that lie outside each row's [first, end)."""
    # In a product's layout these two bits come from the thread and the rest are constants, which then need no
    # registers.
    fixed, start_of_thread = (lanes & ~6)[None, :], (start + (lanes & 6))[None, :]
    if start < all_first:
        tile = tl.where(fixed >= first[:, None] - start_of_thread, tile, fill)
    if start + tile.shape[1] > all_end:
        tile = tl.where(fixed < end[:, None] - start_of_thread, tile, fill)
    return tile


@triton.jit
def _count_at_most(sorted_ptr, count, values, steps):
    """How many of `count` sorted entries are at most each value: a binary search of `steps` bits."""
    found = tl.zeros_like(values)
    for step in range(steps):
        probe = found + (1 << (steps - 1 - step))
        entry = tl.load(sorted_ptr + probe - 1, probe <= count, 0)
        found = tl.where((probe <= count) & (entry <= values), probe, found)
    return found


@triton.jit(do_not_specialize=["offsets", "steps", "queries", "keys", "left", "right"])
def spans_from_seqlens_kernel(
    spans_ptr, query_offsets_ptr, key_offsets_ptr, offsets, steps, queries, keys, left, right, BLOCK: tl.constexpr
):
    """A program finds the sequences of BLOCK queries, and checks BLOCK offsets."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    following = tl.minimum(index + 1, offsets - 1)
    for side in tl.static_range(2):
        ptr = key_offsets_ptr if side else query_offsets_ptr
        here, after = tl.load(ptr + tl.minimum(index, offsets - 1)), tl.load(ptr + following)
        in_order = (here >= 0) & (here <= after) & (after <= (keys if side else queries))
        tl.device_assert(in_order, "cu_seqlens must never fall, and must stay within the tokens")

    # A query outside every sequence gets the same offset twice, and so no keys.
    passed = _count_at_most(query_offsets_ptr, offsets, index, steps)
    opening, closing = tl.maximum(passed - 1, 0), tl.minimum(passed, offsets - 1)
    low, high = tl.load(key_offsets_ptr + opening).to(tl.int32), tl.load(key_offsets_ptr + closing).to(tl.int32)
    aligned = index + high - tl.load(query_offsets_ptr + closing).to(tl.int32)
    tl.store(spans_ptr + index, tl.minimum(tl.maximum(aligned - left, low), high), index < queries)
    tl.store(spans_ptr + queries + index, tl.minimum(tl.maximum(aligned + right + 1, low), high), index < queries)


def sequence_spans_forward(query_offsets: Tensor, key_offsets: Tensor, options: SpanOptions) -> tuple[Tensor]:
    spans = query_offsets.new_empty((1, 2, options.queries), dtype=torch.int32)
    offsets = query_offsets.numel()
    launch(
        spans_from_seqlens_kernel, (ceil_div(torch.sym_max(options.queries, offsets), _BLOCK),),
        spans, query_offsets.contiguous(), key_offsets.contiguous(), offsets, _bits(offsets), *options,
        BLOCK=_BLOCK, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return (spans,)


@triton.jit(do_not_specialize=["steps", "queries", "keys"])
def spans_transpose_kernel(key_spans_ptr, query_spans_ptr, steps, queries, keys, BLOCK: tl.constexpr):
    """A key is seen from the first query whose interval ends after it, until one begins after it."""
    blocks = tl.cdiv(keys, BLOCK)
    plane = (tl.program_id(0) // blocks).to(tl.int64)  # 2 * batch + (0 for first, 1 for end)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    # Keys outside all intervals must not draw in the spare queries at either end, which may hold NaN.
    outermost = tl.load(query_spans_ptr + plane * queries + plane % 2 * (queries - 1), queries > 0, 0)
    key = tl.where(plane % 2 == 0, tl.maximum(index, outermost), tl.minimum(index, outermost - 1))
    passed = _count_at_most(query_spans_ptr + (plane ^ 1) * queries, queries, key, steps)
    tl.store(key_spans_ptr + plane * keys + index, passed, index < keys)


def transposed(spans: Tensor | None, keys: int) -> Tensor | None:
    """The interval of queries that sees each key."""
    if spans is None:
        return None
    batch, _, queries = spans.shape
    key_spans = spans.new_empty((batch, 2, keys))
    grid = (batch * 2 * ceil_div(keys, _BLOCK),)
    launch(spans_transpose_kernel, grid, key_spans, spans, _bits(queries), queries, keys, BLOCK=_BLOCK)
    return key_spans


def _bits(count: int) -> int:
    # A symbolic size launches nothing, and must not be fixed to its present value.
    return count.bit_length() if isinstance(count, int) else 0
