"""From q kᵀ to the scores that enter the softmax."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from megawatt.tiles.activations import LOG2_E, tanh
from megawatt.tiles.softmax import LOWEST


class ScoreTerms(NamedTuple):
    """Any but `scale` may be None. The tensors are (ptr, stride_batch, stride_head, stride_row, stride_col).

    The bias also has its number of columns. Triton specialises on that, and so can load it in wide words.
    """

    scale: Any
    softcap: Any
    bias: Any
    slopes: Any
    anchors: Any
    seed_ptr: Any
    dropout: Any


@triton.jit
def score_ptrs(tensor, batch, head, rows, cols):
    ptr, stride_batch, stride_head, stride_row, stride_col = tensor[:5]
    ptr += tl.cast(batch, tl.int64) * stride_batch + tl.cast(head, tl.int64) * stride_head
    return ptr + tl.cast(rows, tl.int64) * stride_row + tl.cast(cols, tl.int64) * stride_col


@triton.jit
def to_base_2(scale, softcap):
    return tl.cast(scale if softcap is None else softcap, tl.float32) * LOG2_E


@triton.jit
def score_factor(terms):
    """Takes scores to base 2. It is left apart so that it can fold into the exponential's multiply-add."""
    if terms.bias is None and terms.slopes is None:
        return to_base_2(terms.scale, terms.softcap)
    else:
        return 1.0


@triton.jit
def alibi_distances(terms, place, row_mask):
    batch, head, rows, cols = place
    anchors = tl.load(score_ptrs(terms.anchors, batch, head, rows, 0), row_mask, 0)
    return tl.abs(anchors.to(tl.float32) - cols.to(tl.float32))


@triton.jit
def make_scores(products, terms, place, row_mask, PRECISE: tl.constexpr):
    """The scores before `score_factor`, and the cap's slope.

    `place` is (batch, head, rows, cols). It and `row_mask` are laid as `products` is, which may be transposed.
    """
    batch, head, rows, cols = place
    scores, slope = products, 1.0
    if terms.softcap is not None:
        scores = tanh(products * (tl.cast(terms.scale, tl.float32) / tl.cast(terms.softcap, tl.float32)), PRECISE)
        slope = 1.0 - scores * scores
    if terms.bias is not None or terms.slopes is not None:
        scores *= to_base_2(terms.scale, terms.softcap)
    if terms.slopes is not None:
        steepness = tl.load(score_ptrs(terms.slopes, batch, head, rows, 0), row_mask, 0.0).to(tl.float32) * LOG2_E
        scores -= steepness * alibi_distances(terms, place, row_mask)
    if terms.bias is not None:
        inside = row_mask & (cols < terms.bias[5])
        added = tl.load(score_ptrs(terms.bias, batch, head, rows, cols), inside, 0.0).to(tl.float32)
        # The lowest finite bias stays finite, as it does in base e.
        total = tl.maximum(scores + added * LOG2_E, LOWEST, propagate_nan=tl.PropagateNan.ALL)
        scores = tl.where(added == -float("inf"), added, total)
    return scores, slope
