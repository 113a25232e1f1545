"""One value for each query: the softmax's normaliser, as the forward leaves it and the backward reads it."""

import triton
import triton.language as tl

from megawatt.tiles.activations import LOG2_E
from megawatt.tiles.softmax import LOWEST

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def per_query(ptr, plane, queries):
    """Planes are padded to 16, so that their loads are wide."""
    return ptr + tl.cast(plane, tl.int64) * (tl.cdiv(queries, 16) * 16)


@triton.jit
def close_softmax(top, total, pointers, place, queries, BIASED: tl.constexpr):
    """Adds the sinks to a softmax, stores its statistics, and returns the factor that normalises the output.

    `top` is in base 2, and `place` is (matrix, head, rows).
    """
    statistics_ptr, lse_ptr, sinks_ptr = pointers
    matrix, head, rows = place
    decay = 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        new_top = tl.maximum(tl.maximum(top, sink), LOWEST)
        decay = tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.exp2(sink - new_top)
    blind, log_total = total == 0.0, tl.log2(total)
    if lse_ptr is not None:
        lse = tl.where(blind, -float("inf"), (top + log_total) * LN_2)
        tl.store(lse_ptr + tl.cast(matrix, tl.int64) * queries + rows, lse, rows < queries)
    # +inf makes a blind query's weights zero in the backward.
    top, log_total = tl.where(blind, float("inf"), top), tl.where(blind, 0.0, log_total)
    if BIASED:  # a bias may be large enough to swallow log_total
        tl.store(per_query(statistics_ptr, 2 * matrix, queries) + rows, top, rows < queries)
        tl.store(per_query(statistics_ptr, 2 * matrix + 1, queries) + rows, log_total, rows < queries)
    else:
        tl.store(per_query(statistics_ptr, matrix, queries) + rows, top + log_total, rows < queries)
    return tl.where(blind, 0.0, decay / total)


@triton.jit
def load_per_query(ptr, plane, start, queries, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    """Laid along AXIS. The padding may hold anything."""
    lanes = tl.arange(0, BLOCK)
    values = tl.load(per_query(ptr, plane, queries) + start + lanes, lanes < tl.cdiv(queries, 16) * 16 - start, 0.0)
    return tl.expand_dims(values, 1 - AXIS)


@triton.jit
def load_statistics(ptr, matrix, start, queries, BLOCK: tl.constexpr, AXIS: tl.constexpr, BIASED: tl.constexpr):
    """Two terms whose sum is the base-2 log-sum-exp."""
    if BIASED:
        top = load_per_query(ptr, 2 * matrix, start, queries, BLOCK, AXIS)
        return top, load_per_query(ptr, 2 * matrix + 1, start, queries, BLOCK, AXIS)
    else:
        return load_per_query(ptr, matrix, start, queries, BLOCK, AXIS), 0.0
