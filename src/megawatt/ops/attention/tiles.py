"""What the attention kernels share: the order of their tiles, loads, and the making of scores."""

import triton
import triton.language as tl

from megawatt.tiles.activations import LOG2_E, tanh
from megawatt.tiles.softmax import LOWEST

LN_2 = tl.constexpr(0.6931471805599453)
_TWO_WAVES = tl.constexpr(256)


@triton.jit
def locate(tile, matrices, blocks, section, LAST_FIRST: tl.constexpr):
    """The matrix (batch * heads + head) and the block of a tile.

    Matrices go in sections that share L2. Within one, the longest causal tiles go first, so that the short ones
    fill the last wave. For that the last section needs about two waves of tiles, so it may be larger.
    """
    last = tl.maximum(matrices - (_TWO_WAVES + blocks - 1) // blocks, 0) // section * section
    opening = tl.minimum(tile // (section * blocks) * section, last)
    size = tl.where(opening == last, matrices - last, section)
    turn = tile - opening * blocks
    return opening + turn % size, blocks - 1 - turn // size if LAST_FIRST else turn // size


@triton.jit
def head_of(tensor, batch, head, ALIGN: tl.constexpr):
    """One head of (ptr, stride_batch, stride_head, stride_row), as (ptr, stride_row).

    Triton tracks divisibility by 16 only. Rounding to ALIGN tells it of 8, which a head size of 40 needs.
    """
    ptr, stride_batch, stride_head, stride_row = tensor
    offset = tl.cast(batch, tl.int64) * stride_batch + tl.cast(head, tl.int64) * stride_head
    return ptr + offset // ALIGN * ALIGN, stride_row // ALIGN * ALIGN


@triton.jit
def _tile_of(matrix, start, row_mask, WIDTH: tl.constexpr):
    PADDED: tl.constexpr = padded(WIDTH)
    ptr, stride_row = matrix
    cols = tl.arange(0, PADDED)[None, :]
    offsets = tl.arange(0, row_mask.shape[0])[:, None] * stride_row + cols
    mask = row_mask[:, None] if PADDED == WIDTH else row_mask[:, None] & (cols < WIDTH)
    return ptr + tl.cast(start, tl.int64) * stride_row + offsets, mask


@triton.constexpr_function
def padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def load_rows(matrix, start, row_mask, WIDTH: tl.constexpr):
    ptrs, mask = _tile_of(matrix, start, row_mask, WIDTH)
    return tl.load(ptrs, mask, 0.0)


@triton.jit
def store_rows(matrix, start, row_mask, tile, WIDTH: tl.constexpr):
    ptrs, mask = _tile_of(matrix, start, row_mask, WIDTH)
    tl.store(ptrs, tile, mask)


@triton.jit
def row_products(a, b, PRECISION: tl.constexpr):
    """a bᵀ. In fp32 a wide head is summed in four parts, since one long chain of additions loses digits."""
    if PRECISION == "ieee" and a.shape[1] >= 256:
        PART: tl.constexpr = a.shape[1] // 4
        a_parts = tl.reshape(a, [a.shape[0], 4, PART]).permute(1, 0, 2)
        b_parts = tl.reshape(b, [b.shape[0], 4, PART]).permute(1, 2, 0)
        return tl.sum(tl.dot(a_parts, b_parts, input_precision=PRECISION), 0)
    return tl.dot(a, b.T, input_precision=PRECISION)


@triton.jit
def _per_query(ptr, matrix, start, queries, BLOCK: tl.constexpr):
    """Pointers and mask into one value for each query. Rows are padded to 16, so that their loads are wide."""
    length = tl.cdiv(queries, 16) * 16
    lanes = tl.arange(0, BLOCK)
    return ptr + (tl.cast(matrix, tl.int64) * length + start) + lanes, lanes < length - start


@triton.jit
def load_per_query(ptr, matrix, start, queries, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    ptrs, mask = _per_query(ptr, matrix, start, queries, BLOCK)
    return tl.expand_dims(tl.load(ptrs, mask, 0.0), 1 - AXIS)


@triton.jit
def store_per_query(ptr, matrix, start, queries, values):
    ptrs, mask = _per_query(ptr, matrix, start, queries, values.shape[0])
    tl.store(ptrs, values, mask)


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
def score_ptrs(tensor, place):
    """Into (ptr, stride_batch, stride_head, stride_row, stride_col), which lies over the scores."""
    ptr, stride_batch, stride_head, stride_row, stride_col = tensor
    batch, head, rows, cols = place
    ptr += tl.cast(batch, tl.int64) * stride_batch + tl.cast(head, tl.int64) * stride_head
    return ptr + rows.to(tl.int64) * stride_row + cols.to(tl.int64) * stride_col


@triton.jit
def score_factor(scale, softcap, bias):
    """Takes scores to base 2. It is left apart so that it can fold into the exponential's multiply-add."""
    if bias is not None:
        return 1.0
    else:
        return tl.cast(scale if softcap is None else softcap, tl.float32) * LOG2_E


@triton.jit
def make_scores(products, scale, softcap, bias, mask, place, inside, PRECISE: tl.constexpr):
    """From q kᵀ, or its transpose if `place` is laid so: the scores before `score_factor`, and the cap's slope."""
    scores, slope = products, 1.0
    if softcap is not None:
        scores = tanh(products * (tl.cast(scale, tl.float32) / tl.cast(softcap, tl.float32)), PRECISE)
        slope = 1.0 - scores * scores
    if bias is not None:
        added = tl.load(score_ptrs(bias, place), inside, 0.0).to(tl.float32)
        # The lowest finite bias stays finite, as it does in base e.
        total = scores * score_factor(scale, softcap, None) + added * LOG2_E
        scores = tl.where(added == -float("inf"), added, tl.maximum(total, LOWEST, propagate_nan=tl.PropagateNan.ALL))
    if mask is not None:
        allowed = tl.load(score_ptrs(mask, place), inside, 0)
        scores = tl.where(allowed != 0, scores, -float("inf"))
    return scores, slope
