"""Divides the sequences into chunks of tokens. No chunk spans two sequences, so the main loops need no offsets."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.device import INTERPRETER, device_info


class ConvTile(NamedTuple):
    tokens: int  # of a chunk, and a multiple of `unroll`
    thread_bytes: int  # that a thread reads of each token
    warps: int
    unroll: int  # tokens in one iteration of the main loop
    stages: int  # iterations in flight


class ConvTiles(NamedTuple):
    forward: ConvTile
    backward: ConvTile


# Measured on an H100, at 6,144 and 8,192 channels.
TILES = ConvTiles(forward=ConvTile(32, 8, 4, 8, 1), backward=ConvTile(128, 8, 4, 4, 3))
# Narrower programs fill the SMs more evenly on a small input. Measured on an H200, at 8,192 x 1,792.
SMALL_TILES = ConvTiles(forward=ConvTile(16, 8, 2, 8, 1), backward=ConvTile(128, 8, 2, 8, 3))
_SMALL_ELEMENTS_PER_SM = 1 << 18


class Chunk(NamedTuple):
    """The tokens [first, end) of one sequence, counted from its beginning, and a block of channels."""

    index: tl.tensor
    sequence: tl.tensor
    row: tl.tensor  # of the sequence's first token among all B * T
    length: tl.tensor  # of the sequence, or 0 for padding
    first: tl.tensor
    end: tl.tensor
    cols: tl.tensor
    col_mask: tl.tensor
    read_mask: tl.tensor  # all false for padding, which so reads only zeros and gives zeros


@triton.jit
def _segment(cu_seqlens_ptr, index, n_sequences, n_tokens):
    """Returns the bounds of a segment: 0 is the padding before the sequences, and n_sequences + 1 that after them."""
    begin = tl.load(cu_seqlens_ptr + index - 1, (index > 0) & (index <= n_sequences + 1), 0)
    return begin, tl.load(cu_seqlens_ptr + index, index <= n_sequences, n_tokens)


@triton.jit
def find_chunk(cu_seqlens_ptr, n_sequences, n_tokens, n_cols, TOKENS: tl.constexpr, COLS: tl.constexpr):
    """Returns this program's `Chunk`. Every sequence has a chunk whose `first` is 0, and chunks may be empty."""
    col_blocks = tl.cdiv(n_cols, COLS)
    index = tl.program_id(0) // col_blocks
    cols = tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)
    col_mask = cols < n_cols
    if cu_seqlens_ptr is None:
        chunks = tl.maximum(tl.cdiv(n_tokens, TOKENS), 1)
        sequence, first = index // chunks, index % chunks * TOKENS
        row, size, length, read_mask = sequence.to(tl.int64) * n_tokens, n_tokens, n_tokens, col_mask
    else:
        begin, end = _segment(cu_seqlens_ptr, index, n_sequences, n_tokens)
        tl.device_assert(begin <= end, "cu_seqlens must be non-decreasing, and must stay within the tokens")
        # Segment s has the chunks from begin // TOKENS + s on, so a binary search needs no prefix sum.
        low, high = tl.zeros_like(index), n_sequences + 1
        while low < high:
            middle = (low + high + 1) // 2
            has_begun = tl.load(cu_seqlens_ptr + middle - 1) // TOKENS + middle <= index
            low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle - 1)
        begin, end = _segment(cu_seqlens_ptr, low, n_sequences, n_tokens)
        row = tl.minimum(tl.maximum(begin, 0), n_tokens).to(tl.int64)  # bad offsets must not reach other memory
        size = (tl.minimum(tl.maximum(end, row), n_tokens) - row).to(tl.int32)
        sequence, first = low - 1, tl.maximum(index - low - row // TOKENS, 0).to(tl.int32) * TOKENS
        is_sequence = (low > 0) & (low <= n_sequences)
        length, read_mask = tl.where(is_sequence, size, 0), col_mask & is_sequence
    end = tl.maximum(tl.minimum(first + TOKENS, size), first)
    return Chunk(index, sequence.to(tl.int64), row, length, first, end, cols, col_mask, read_mask)


class ChunkSchedule(NamedTuple):
    sequences: int
    chunks: int
    grid: tuple[int]
    arguments: tuple[Any, ...]  # of `find_chunk`
    constants: dict[str, Any]


def schedule(x: Tensor, taps: int, cu_seqlens: Tensor | None, *, backward: bool) -> ChunkSchedule:
    batch, n_tokens, n_cols = x.shape
    taps, device = int(taps), device_info(x)
    size = batch * n_tokens * n_cols
    is_small = isinstance(size, int) and size < _SMALL_ELEMENTS_PER_SM * device.sm_count and device != INTERPRETER
    tile = (SMALL_TILES if is_small else TILES)[backward]
    per_thread = max(tile.thread_bytes // x.itemsize // next_power_of_two(ceil_div(taps, 4)), 1)  # taps take registers
    cols = 32 * tile.warps * per_thread
    if cu_seqlens is None:
        sequences, chunks = batch, batch * torch.sym_max(ceil_div(n_tokens, tile.tokens), 1)
    else:
        sequences, cu_seqlens = cu_seqlens.shape[0] - 1, cu_seqlens.contiguous()
        chunks = n_tokens // tile.tokens + sequences + 2
    constants = {
        "TAPS": taps, "TOKENS": tile.tokens, "COLS": cols, "UNROLL": tile.unroll, "num_warps": tile.warps,
        "STAGES": tile.stages if device.capability else 1,
        "enable_fp_fusion": False,  # or the masked and the unmasked iterations might round differently
    }  # fmt: skip
    if cu_seqlens is not None:
        constants |= {"debug": True, "sanitize_overflow": False}
    grid = (chunks * ceil_div(n_cols, cols),)
    return ChunkSchedule(sequences, chunks, grid, (cu_seqlens, sequences, n_tokens, n_cols), constants)
