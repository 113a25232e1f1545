"""The order in which attention's tiles run, and their loads and stores."""

import triton
import triton.language as tl

_TWO_WAVES = tl.constexpr(256)


@triton.jit
def tile_coords(tile, batch_heads, blocks, l2_heads, LAST_FIRST: tl.constexpr):
    """Maps a tile's linear index to (batch * heads + head, block).

    Heads run in sections of `l2_heads`, whose streamed operands fit in L2 together. Within a section the longest causal
    tiles go first, so that the short ones fill the last wave. For that the last section needs about two waves of tiles,
    so it may be larger.
    """
    last_section = tl.maximum(batch_heads - (_TWO_WAVES + blocks - 1) // blocks, 0) // l2_heads * l2_heads
    first_head = tl.minimum(tile // (l2_heads * blocks) * l2_heads, last_section)
    size = tl.where(first_head == last_section, batch_heads - last_section, l2_heads)
    index = tile - first_head * blocks
    return first_head + index % size, blocks - 1 - index // size if LAST_FIRST else index // size


@triton.jit
def head_of(tensor, batch, head, ALIGN: tl.constexpr):
    """Returns (ptr, stride_row) for one head of (ptr, stride_batch, stride_head, stride_row).

    Triton tracks divisibility by 16 only. Rounding to ALIGN tells it of 8, which a head_dim of 40 needs.
    """
    ptr, stride_batch, stride_head, stride_row = tensor
    offset = tl.cast(batch, tl.int64) * stride_batch + tl.cast(head, tl.int64) * stride_head
    return ptr + offset // ALIGN * ALIGN, stride_row // ALIGN * ALIGN


@triton.jit
def rows_of(tensor, batch, head, rows, ALIGN: tl.constexpr):
    """Returns pointers to rows, each of which may have a batch and a head of its own."""
    ptrs, stride_row = head_of(tensor, batch, head, ALIGN)
    return ptrs + rows.to(tl.int64) * stride_row


@triton.constexpr_function
def padded(head_dim):
    return max(16, 1 << (head_dim - 1).bit_length())


@triton.jit
def _columns(row_mask, DIM: tl.constexpr):
    PADDED: tl.constexpr = padded(DIM)
    cols = tl.arange(0, PADDED)[None, :]
    return cols, row_mask[:, None] if PADDED == DIM else row_mask[:, None] & (cols < DIM)


@triton.jit
def load_rows(head, start, row_mask, DIM: tl.constexpr):
    """Loads consecutive rows of one head. Offsets within the tile are 32-bit."""
    ptr, stride_row = head
    cols, mask = _columns(row_mask, DIM)
    offsets = tl.arange(0, row_mask.shape[0])[:, None] * stride_row + cols
    return tl.load(ptr + tl.cast(start, tl.int64) * stride_row + offsets, mask, 0.0)


@triton.jit
def gather(row_ptrs, row_mask, DIM: tl.constexpr):
    cols, mask = _columns(row_mask, DIM)
    return tl.load(row_ptrs[:, None] + cols, mask, 0.0)


@triton.jit
def scatter(row_ptrs, row_mask, tile, DIM: tl.constexpr):
    cols, mask = _columns(row_mask, DIM)
    tl.store(row_ptrs[:, None] + cols, tile, mask)


@triton.jit
def dot_transposed(a, b, PRECISION: tl.constexpr):
    """Returns a @ bᵀ."""
    return tl.dot(a, b.T, input_precision=PRECISION)
