"""The softmax statistics: each query's base-2 log-sum-exp, which the forward stores and the backward loads."""

import triton
import triton.language as tl

from megawatt.tiles.activations import LOG2_E
from megawatt.tiles.softmax import LOWEST

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def per_query(ptr, plane, seqlen_q):
    """Returns a pointer to the `plane`-th vector of per-query values. Each is padded to 16, for vectorised loads."""
    return ptr + tl.cast(plane, tl.int64) * (tl.cdiv(seqlen_q, 16) * 16)


@triton.jit
def finalize_softmax(row_max, row_sum, pointers, coords, seqlen_q, BIASED: tl.constexpr):
    """Adds the attention sinks to an online softmax, stores its statistics, and returns the normalising factor.

    `row_max` is in base 2.
    """
    statistics_ptr, lse_ptr, sinks_ptr = pointers
    batch_head, head, rows = coords
    rescale = 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        new_max = tl.maximum(tl.maximum(row_max, sink), LOWEST)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.exp2(sink - new_max)
    empty_row, log_sum = row_sum == 0.0, tl.log2(row_sum)
    if lse_ptr is not None:
        lse = tl.where(empty_row, -float("inf"), (row_max + log_sum) * LN_2)
        tl.store(lse_ptr + tl.cast(batch_head, tl.int64) * seqlen_q + rows, lse, rows < seqlen_q)
    # +inf makes the backward's probabilities zero for a query that sees no key.
    row_max, log_sum = tl.where(empty_row, float("inf"), row_max), tl.where(empty_row, 0.0, log_sum)
    if BIASED:  # a bias may be so large that adding log_sum would round it away
        tl.store(per_query(statistics_ptr, 2 * batch_head, seqlen_q) + rows, row_max, rows < seqlen_q)
        tl.store(per_query(statistics_ptr, 2 * batch_head + 1, seqlen_q) + rows, log_sum, rows < seqlen_q)
    else:
        tl.store(per_query(statistics_ptr, batch_head, seqlen_q) + rows, row_max + log_sum, rows < seqlen_q)
    return tl.where(empty_row, 0.0, rescale / row_sum)


@triton.jit
def load_per_query(ptr, plane, start, seqlen_q, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    """Loads BLOCK per-query values as a 2-D tile that runs along AXIS. The padding may hold anything."""
    offsets = tl.arange(0, BLOCK)
    values = tl.load(
        per_query(ptr, plane, seqlen_q) + start + offsets, offsets < tl.cdiv(seqlen_q, 16) * 16 - start, 0.0
    )
    return tl.expand_dims(values, 1 - AXIS)


@triton.jit
def load_statistics(ptr, batch_head, start, seqlen_q, BLOCK: tl.constexpr, AXIS: tl.constexpr, BIASED: tl.constexpr):
    """Returns two terms whose sum is the base-2 log-sum-exp."""
    if BIASED:
        row_max = load_per_query(ptr, 2 * batch_head, start, seqlen_q, BLOCK, AXIS)
        return row_max, load_per_query(ptr, 2 * batch_head + 1, start, seqlen_q, BLOCK, AXIS)
    else:
        return load_per_query(ptr, batch_head, start, seqlen_q, BLOCK, AXIS), 0.0
