"""A boolean mask as bits, and the walk that skips its empty blocks.

A program owns some positions of one side and walks the other in blocks of STEP. The mask becomes one word for each
owned position and block, and each program gets the list of its blocks in which any bit is set.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.kernel.arguments import broadcast
from megawatt.ops.attention.kernel.scores import score_ptrs
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_PACKED_AT_ONCE = 4096  # elements of the mask


@triton.jit
def plan_walk(lists, batch, head, block, first, end, STEP: tl.constexpr):
    """Where a walk over [first, end) opens, and its number of steps."""
    if lists is None:
        opening = first // 16 * 16
        return opening, tl.where(first < end, tl.cdiv(end - opening, STEP), 0)
    else:
        ptr = score_ptrs(lists, batch, head, block, 0)
        skipped = tl.load(ptr + 2 * (first // STEP))
        return ptr + 2 * skipped + 1, tl.where(first < end, tl.load(ptr + 2 * tl.cdiv(end, STEP)) - skipped, 0)


@triton.jit
def start_of(step, opening, STEP: tl.constexpr):
    if opening.dtype.is_ptr():
        return tl.load(opening + 2 * step) * STEP
    else:
        return tl.multiple_of((opening + step * STEP) // 16 * 16, 16)


@triton.jit
def hide_masked(tile, bits, batch, head, owned, owned_mask, start, fill):
    """Fills what the mask hides from the rows `owned`, in the block at `start`."""
    if bits is not None:
        STEP: tl.constexpr = tile.shape[1]
        words = tl.load(score_ptrs(bits, batch, head, start // STEP, owned), owned_mask, 0)
        # As in hide_edges, one shift for each thread leaves a constant for each element.
        lanes = tl.arange(0, STEP).to(tl.int64)[None, :]
        tile = tl.where((words[:, None] >> (lanes & 6)) & (1 << (lanes & ~6)) != 0, tile, fill)
    return tile


@triton.jit(do_not_specialize=["heads", "owned", "blocks"])
def mask_pack_bits_kernel(
    bits_ptr, mask, heads, owned, blocks, walked, ROWS: tl.constexpr, BLOCKS: tl.constexpr, STEP: tl.constexpr
):
    """A program makes the words of ROWS positions in BLOCKS blocks."""
    down, across = tl.cdiv(owned, ROWS), tl.cdiv(blocks, BLOCKS)
    plane, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    rows = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tile % across * BLOCKS * STEP + tl.arange(0, BLOCKS * STEP)[None, :]
    allowed = tl.load(score_ptrs(mask, plane // heads, plane % heads, rows, cols), (rows < owned) & (cols < walked), 0)
    # A byte is summed within one thread, and in 32 bits.
    octets = tl.sum(tl.reshape(allowed != 0, [ROWS, BLOCKS, STEP // 8, 8]).to(tl.int32) << tl.arange(0, 8), 3)
    words = tl.sum(octets.to(tl.int64) << (8 * tl.arange(0, STEP // 8)), 2)
    block = tile % across * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    ptrs = bits_ptr + (plane.to(tl.int64) * blocks + block) * (tl.cdiv(owned, 16) * 16) + rows
    tl.store(ptrs, words, (rows < owned) & (block < blocks))


@triton.jit(do_not_specialize=["heads", "merged", "owned", "share", "blocks"])
def mask_list_blocks_kernel(
    lists_ptr, bits, heads, merged, owned, share, blocks, ROWS: tl.constexpr, BLOCKS: tl.constexpr
):
    """A program lists the blocks that `share` positions of `merged` heads meet.

    Entry 2i counts the listed blocks before block i, and entry 2i + 1 is the i-th listed block.
    """
    plane, owner = tl.program_id(0) // tl.cdiv(owned, share), tl.program_id(0) % tl.cdiv(owned, share)
    lists_ptr += tl.program_id(0).to(tl.int64) * (tl.cdiv(2 * blocks + 1, 16) * 16)
    end = tl.minimum((owner + 1) * share, owned)
    listed = 0
    for opening in range(0, blocks + 1, BLOCKS):
        block = opening + tl.arange(0, BLOCKS)
        seen = tl.zeros([BLOCKS, ROWS], tl.int32)
        for head in range(plane % heads * merged, (plane % heads + 1) * merged):
            for start in range(owner * share, end, ROWS):
                rows = start + tl.arange(0, ROWS)[None, :]
                ptrs = score_ptrs(bits, plane // heads, head, block[:, None], rows)
                seen |= (tl.load(ptrs, (block[:, None] < blocks) & (rows < end), 0) != 0).to(tl.int32)
        needed = tl.max(seen, 1)
        before = listed + tl.cumsum(needed, 0) - needed
        tl.store(lists_ptr + 2 * block, before, block <= blocks)
        tl.store(lists_ptr + 2 * before + 1, block, needed != 0)
        listed += tl.sum(needed, 0)


def survey(mask: Tensor | None, walked: int, *, share: int, step: int, merged: int = 1) -> tuple[Any, Any]:
    """`bits` and `lists` for programs that each own `share` positions of `merged` heads.

    `mask` broadcasts to [B, H, owned, walked]. Both results broadcast where it does.
    """
    if mask is None:
        return None, None
    for axis in range(4):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, min(mask.shape[axis], 1))
    batch, heads, owned, width = mask.shape
    blocks, packed_blocks = ceil_div(walked, step), ceil_div(width, step)
    bits = mask.new_empty((batch, heads, packed_blocks, ceil_div(owned, 16) * 16), dtype=torch.int64)[..., :owned]
    rows = 1 if owned == 1 else 64 if mask.stride(3) > 1 else 16
    at_once = _PACKED_AT_ONCE // (rows * step)
    launch(
        mask_pack_bits_kernel, (batch * heads * ceil_div(owned, rows) * ceil_div(packed_blocks, at_once),),
        bits, broadcast(mask), heads, owned, packed_blocks, walked, ROWS=rows, BLOCKS=at_once, STEP=step,
    )  # fmt: skip
    merged = max(min(merged, heads), 1)
    shape = batch, heads // merged, ceil_div(owned, share), ceil_div(2 * blocks + 1, 16) * 16
    lists = mask.new_empty(shape, dtype=torch.int32)
    launch(
        mask_list_blocks_kernel, (lists.shape[:3].numel(),), lists, broadcast(bits), heads // merged, merged, owned, share, blocks,
        ROWS=min(rows, 32), BLOCKS=_PACKED_AT_ONCE // max(min(rows, 32), 4),
    )  # fmt: skip
    return broadcast(bits), broadcast(lists)
