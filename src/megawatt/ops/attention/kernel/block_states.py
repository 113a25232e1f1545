"""Turns a `BlockMask`'s lists into a table with the state of each block, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.block_mask.packing import TableOptions
from megawatt.ops.attention.kernel.block_masks import EMPTY, FULL
from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.runtime.launch import launch

_BLOCK = tl.constexpr(256)


@triton.jit
def _mark(row_ptr, counts_ptr, indices_ptr, width, col_blocks, state):
    tl.debug_barrier()  # another thread may have written the same block
    row = tl.program_id(0).to(tl.int64)
    count = tl.minimum(tl.load(counts_ptr + row), width).to(tl.int32)
    for first in range(0, count, _BLOCK):
        entries = first + tl.arange(0, _BLOCK)
        cols = tl.load(indices_ptr + row * width + entries, entries < count, -1)
        tl.store(row_ptr + cols, state, (cols >= 0) & (cols < col_blocks))


@triton.jit(do_not_specialize=["width", "full_width", "col_blocks", "listed_state", "words"])
def mask_block_states_kernel(
    states_ptr, bits_ptr, counts_ptr, indices_ptr, full_counts_ptr, full_indices_ptr,
    width, full_width, col_blocks, listed_state, words,
):  # fmt: skip
    """One program fills a row of the table. The first also writes the bits of an empty block and of a full one."""
    row_ptr, offsets = states_ptr + tl.program_id(0).to(tl.int64) * col_blocks, tl.arange(0, _BLOCK)
    for first in range(0, col_blocks, _BLOCK):
        tl.store(row_ptr + first + offsets, EMPTY, first + offsets < col_blocks)
    _mark(row_ptr, counts_ptr, indices_ptr, width, col_blocks, listed_state)
    if full_counts_ptr is not None:
        _mark(row_ptr, full_counts_ptr, full_indices_ptr, full_width, col_blocks, FULL)
    if tl.program_id(0) == 0:
        tl.store(bits_ptr + offsets, 0, offsets < words)
        tl.store(bits_ptr + words + offsets, -1, offsets < words)


def block_states_forward(
    counts: Tensor, indices: Tensor, full_counts: Tensor | None, full_indices: Tensor | None, options: TableOptions
) -> tuple[Tensor, Tensor]:
    """Returns int32 [B or 1, H or 1, query blocks, key blocks], and the first two slots of `PackedBlocks.bits`."""
    states = counts.new_empty((*[1] * (3 - counts.ndim), *counts.shape, options.col_blocks), dtype=torch.int32)
    bits = counts.new_empty((2, options.packed_rows, options.packed_cols // 64), dtype=torch.int64)
    launch(
        mask_block_states_kernel, (counts.numel(),),
        states, bits, *map(contiguous, (counts, indices, full_counts, full_indices)),
        indices.shape[-1], 0 if full_indices is None else full_indices.shape[-1],
        options.col_blocks, options.listed_state, bits.numel() // 2, num_warps=2,
    )  # fmt: skip
    return states, bits
