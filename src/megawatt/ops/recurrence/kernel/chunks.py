"""Where each chunk of tokens lies, and how a kernel reads its tiles.

Chunks begin where their sequence does. Whatever is kept for a chunk lies in a slot of a [slots, H, ...] tensor.
TokenChunk i of a packed sequence n that begins at token t has slot t // CHUNK + n + i, so a few slots stay unused, and
their number does not depend on the lengths.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

CHUNK = tl.constexpr(64)


class TokenChunk(NamedTuple):
    batch: tl.tensor
    start: tl.tensor
    end: tl.tensor  # of its sequence


class Piece(NamedTuple):
    """The consecutive chunks of one sequence that one program of a scan goes through."""

    batch: tl.tensor
    start: tl.tensor
    end: tl.tensor  # of its sequence
    slot: tl.tensor  # of its first chunk
    chunks: tl.tensor


def slot_count(batch: int, length: int, cu_seqlens: Tensor | None) -> int:
    return batch * ceil_div(length, CHUNK.value) if cu_seqlens is None else length // CHUNK.value + len(cu_seqlens) - 1


@triton.jit
def piece_of(cu_seqlens_ptr, length, sequence, split, splits):
    """Returns one of the `splits` equal pieces of a sequence."""
    if cu_seqlens_ptr is None:
        batch, begin, end, slot = sequence, 0, length, sequence * tl.cdiv(length, CHUNK)
    else:
        begin = tl.load(cu_seqlens_ptr + sequence).to(tl.int32)
        batch, end, slot = 0 * sequence, tl.load(cu_seqlens_ptr + sequence + 1).to(tl.int32), begin // CHUNK + sequence
    chunks = tl.cdiv(end - begin, CHUNK)
    each = tl.cdiv(chunks, splits)
    first = tl.minimum(split * each, chunks)
    return Piece(batch, begin + first * CHUNK, end, slot + first, tl.minimum(each, chunks - first))


@triton.jit
def chunk_in(piece, step, REVERSE: tl.constexpr):
    """Returns the chunk that a scan takes in a step, and its slot."""
    at = piece.chunks - 1 - step if REVERSE else step
    return TokenChunk(piece.batch, piece.start + at * CHUNK, piece.end), piece.slot + at


@triton.jit
def find_sequence(cu_seqlens_ptr, length, sequences, slot):
    if cu_seqlens_ptr is None:
        sequence = slot // tl.cdiv(length, CHUNK)
    else:
        sequence, after = 0, sequences
        while after - sequence > 1:  # a binary search for the last sequence that begins by this slot
            middle = (sequence + after) // 2
            is_reached = tl.load(cu_seqlens_ptr + middle) // CHUNK + middle <= slot
            sequence, after = tl.where(is_reached, middle, sequence), tl.where(is_reached, after, middle)
    return sequence


@triton.jit
def find_chunk(cu_seqlens_ptr, length, sequences, slot):
    """Returns a slot's chunk. That of an unused slot does not start before its end."""
    whole = piece_of(cu_seqlens_ptr, length, find_sequence(cu_seqlens_ptr, length, sequences, slot), 0, 1)
    start = tl.where(slot < whole.slot, whole.end, whole.start + (slot - whole.slot) * CHUNK)
    return TokenChunk(whole.batch, start, whole.end)


@triton.jit
def load_chunk(table_ptr, slot):
    return TokenChunk(
        tl.load(table_ptr + 3 * slot), tl.load(table_ptr + 3 * slot + 1), tl.load(table_ptr + 3 * slot + 2)
    )


def by_token(x: Tensor | None) -> tuple[Tensor | int, ...]:
    """Returns the argument for a tensor [B, T, H, ...]: itself and its first three strides, or () for None."""
    return () if x is None else (x, x.stride(0) if len(x) > 1 else 0, *x.stride()[1:3])


@triton.jit
def token_ptrs(x, chunk, heads):
    """Returns [CHUNK, 1 or heads] pointers to a chunk of a tensor from `by_token`."""
    ptr, stride_batch, stride_token, stride_head = x
    tokens = chunk.start + tl.arange(0, CHUNK)[:, None]
    ptr += tl.cast(chunk.batch, tl.int64) * stride_batch + tl.cast(heads, tl.int64) * stride_head
    return ptr + tokens.to(tl.int64) * stride_token


@triton.jit
def _is_inside(chunk, cols, WIDTH: tl.constexpr):
    return (tl.arange(0, CHUNK)[:, None] < chunk.end - chunk.start) & (cols < WIDTH)


@triton.jit
def load_tokens(x, chunk, head, first_col, WIDTH: tl.constexpr, COLS: tl.constexpr):
    """Loads [CHUNK, COLS] of one head, with zeros outside the sequence and the head."""
    cols = first_col + tl.arange(0, COLS)[None, :]
    return tl.load(token_ptrs(x, chunk, head) + cols, _is_inside(chunk, cols, WIDTH), 0.0)


@triton.jit
def store_tokens(x, chunk, head, first_col, WIDTH: tl.constexpr, tile):
    ptrs, cols = token_ptrs(x, chunk, head), first_col + tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptrs + cols, tile.to(ptrs.dtype.element_ty), _is_inside(chunk, cols, WIDTH))


@triton.jit
def vector_ptrs(ptr, index, ROWS: tl.constexpr, row):
    """Returns the pointers to one row of entry `index` of a tensor [..., ROWS, CHUNK]."""
    return ptr + (tl.cast(index, tl.int64) * ROWS + row) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def matrix_ptrs(ptr, index):
    """Returns the pointers to entry `index` of a tensor [..., CHUNK, CHUNK]."""
    each = tl.arange(0, CHUNK)
    return ptr + tl.cast(index, tl.int64) * (CHUNK * CHUNK) + (each[:, None] * CHUNK + each[None, :])


@triton.jit(do_not_specialize=["sequences", "length"])
def zero_spare_tokens_kernel(cu_seqlens_ptr, out_ptrs, widths, sequences, length, COLS: tl.constexpr):
    """A program owns CHUNK tokens of each contiguous output, and zeroes those that lie outside all sequences."""
    tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)[:, None]
    is_outside = (tokens < tl.load(cu_seqlens_ptr)) | (tokens >= tl.load(cu_seqlens_ptr + sequences))
    is_spare = is_outside & (tokens < length)
    if tl.sum(is_spare.to(tl.int32)) > 0:
        for at in tl.static_range(len(out_ptrs)):
            for first in range(0, widths[at], COLS):
                cols = first + tl.arange(0, COLS)[None, :]
                tl.store(out_ptrs[at] + tokens.to(tl.int64) * widths[at] + cols, 0.0, is_spare & (cols < widths[at]))


def zero_spare_tokens(cu_seqlens: Tensor | None, outputs: Sequence[Tensor]) -> None:
    if cu_seqlens is not None:
        length, widths = outputs[0].shape[1], tuple(x.shape[2:].numel() for x in outputs)
        launch(
            zero_spare_tokens_kernel, (ceil_div(length, CHUNK.value),),
            cu_seqlens, tuple(outputs), widths, len(cu_seqlens) - 1, length, COLS=32,
        )  # fmt: skip
