"""The order of attention's tiles, and their loads and stores."""

import triton
import triton.language as tl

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
def rows_of(tensor, batch, head, rows, ALIGN: tl.constexpr):
    """Pointers to rows that may each have a batch and a head of their own."""
    ptrs, stride_row = head_of(tensor, batch, head, ALIGN)
    return ptrs + rows.to(tl.int64) * stride_row


@triton.constexpr_function
def padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _columns(row_mask, WIDTH: tl.constexpr):
    PADDED: tl.constexpr = padded(WIDTH)
    cols = tl.arange(0, PADDED)[None, :]
    return cols, row_mask[:, None] if PADDED == WIDTH else row_mask[:, None] & (cols < WIDTH)


@triton.jit
def load_rows(matrix, start, row_mask, WIDTH: tl.constexpr):
    """Consecutive rows of one head, whose offsets within the tile take 32 bits."""
    ptr, stride_row = matrix
    cols, mask = _columns(row_mask, WIDTH)
    offsets = tl.arange(0, row_mask.shape[0])[:, None] * stride_row + cols
    return tl.load(ptr + tl.cast(start, tl.int64) * stride_row + offsets, mask, 0.0)


@triton.jit
def gather(row_ptrs, row_mask, WIDTH: tl.constexpr):
    cols, mask = _columns(row_mask, WIDTH)
    return tl.load(row_ptrs[:, None] + cols, mask, 0.0)


@triton.jit
def scatter(row_ptrs, row_mask, tile, WIDTH: tl.constexpr):
    cols, mask = _columns(row_mask, WIDTH)
    tl.store(row_ptrs[:, None] + cols, tile, mask)


@triton.jit
def row_products(a, b, PRECISION: tl.constexpr):
    return tl.dot(a, b.T, input_precision=PRECISION)
