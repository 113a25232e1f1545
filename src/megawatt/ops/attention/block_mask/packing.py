"""Packs a `BlockMask` for the kernels: a slot for each block, and the bits of each partial block.

`mask_mod` is evaluated on the partial blocks alone, by PyTorch. Their number is read from the GPU once for each mask.
Eager calls reuse the result while nothing that it depends on has changed. Compiled code and CUDA graphs evaluate it on
every run, so they follow the tensors that it captures.
"""

import types
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megawatt.ops.attention.block_mask.guard import calls_of, require_unchanged, stamp
from megawatt.ops.attention.block_mask.states import (
    EMPTY,
    FULL,
    PARTIAL,
    MaskMod,
    evaluate_grid,
    has_mask_mod,
    listed_tensors,
    over_block,
    resized,
    with_states,
)
from megawatt.runtime import private
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.modes import is_capturing

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_CHUNK_BLOCKS = 512  # evaluated at a time in eager mode, where each of mask_mod's int64 values then takes 64 MiB
_FEW_BLOCKS = 256
_GATHER_BYTES = 0x0102040810204080  # times eight bytes of 0 or 1, it has them as the bits of its top byte

# Both are keyed by the mask's kv_num_blocks, which is all that a compiled call has of the mask.
_counts, _packed = WeakIdKeyDictionary(), WeakIdKeyDictionary()
# Our own functions that read no batch, no head and nothing that can change. Not even a CUDA graph evaluates them again.
constant_mask_mods = weakref.WeakSet[MaskMod]()


class PackedBlocks(NamedTuple):
    """A mask in blocks of 64 or 128 on each side. Slot EMPTY has no bit set, and slot FULL has all."""

    slots: Tensor  # int32 [B or 1, H or 1, query blocks, key blocks]: each block's index in `bits`
    bits: Tensor  # int64 [slots, a block's queries, its keys / 64]


class TableOptions(NamedTuple):
    col_blocks: int
    listed_state: int  # of the blocks in the first list
    packed_rows: int
    packed_cols: int


_table_of_states = KernelOp(
    "megawatt.ops.attention.kernel.block_states:block_states", TableOptions, inputs=4, outputs=2, keep=lambda *_: ()
)


def packed_size(block_mask: "BlockMask") -> tuple[int, int]:
    rows, cols = block_mask.BLOCK_SIZE
    return 64 if rows % 128 else 128, 64 if cols % 128 else 128


def pack_blocks(block_mask: "BlockMask", batch: int, heads: int) -> PackedBlocks:
    if torch.compiler.is_compiling() or not has_mask_mod(block_mask):
        return _pack(block_mask, batch, heads)
    lists, mask_mod = listed_tensors(block_mask), block_mask.mask_mod
    owner, is_constant = lists[0], isinstance(mask_mod, types.FunctionType) and mask_mod in constant_mask_mods
    stream = private.raw_stream(owner.get_device()) if owner.is_cuda else None
    kind = mask_mod if is_constant else stream
    key = *map(stamp, lists), block_mask.BLOCK_SIZE, block_mask.seq_lengths, kind
    known_key, known_calls, copies, packed = _packed.get(owner, (None, None, (), None))
    if is_constant and key == known_key:
        return packed  # type: ignore[no-any-return]
    if _may_change_unseen(lists):
        return _pack(block_mask, batch, heads)
    calls, captured = calls_of(mask_mod, owner.device)
    if key != known_key or calls is None or (calls, batch, heads) != known_calls:
        with torch.inference_mode(False), torch.no_grad():  # a later call may save it for a backward
            packed = _pack(block_mask, batch, heads)
            _packed[owner] = key, (calls, batch, heads), [x.clone() for x in (*lists, *captured)], packed
    else:
        require_unchanged((*lists, *captured), copies)
    return packed  # type: ignore[no-any-return]


def _may_change_unseen(lists: Sequence[Tensor]) -> bool:
    """Returns whether the mask may be another when the work runs or is repeated, with no trace of it on the host."""
    return is_capturing(lists[0]) or lists[0].is_meta or any(x.is_inference() for x in lists)


def _pack(block_mask: "BlockMask", batch: int, heads: int) -> PackedBlocks:
    own_size, size, lengths = tuple(block_mask.BLOCK_SIZE), packed_size(block_mask), block_mask.seq_lengths
    lists, mask_mod = listed_tensors(block_mask), block_mask.mask_mod
    options = TableOptions(ceil_div(lengths[1], own_size[1]), PARTIAL if has_mask_mod(block_mask) else FULL, *size)
    states, uniform = _table_of_states(*lists, *[None] * (4 - len(lists)), options)
    straddles = own_size[0] % size[0] != 0 or own_size[1] % size[1] != 0
    if straddles:
        mask_mod = with_states(mask_mod, states, block_mask.BLOCK_SIZE)
    if own_size != size:
        states = resized(states, block_mask.BLOCK_SIZE, size, lengths)
    if not (straddles or has_mask_mod(block_mask)):
        return PackedBlocks(states.int(), uniform)

    per_batch, per_head = _depends_on(mask_mod, states.device)
    states = states.expand(batch if per_batch else -1, heads if per_head else -1, -1, -1)
    partial_so_far = (states == PARTIAL).flatten().cumsum(0, dtype=torch.int32).view(states.shape)
    number = _number_slots_op if torch.compiler.is_compiling() else _number_slots
    numbers = number(partial_so_far, lists, [*own_size, int(has_mask_mod(block_mask))])
    private.assert_async(
        partial_so_far[-1, -1, -1, -1] <= numbers.shape[0],
        "block_mask has more partial blocks than a CUDA graph or inference mode left room for: call attention once "
        "beforehand with this mask at its largest",
    )
    if not torch.compiler.is_compiling() and len(numbers) == 0:
        return PackedBlocks(states.int(), uniform)

    # A spare slot repeats the last block.
    blocks = torch.searchsorted(partial_so_far.flatten(), numbers, right=True).clamp(max=states.numel() - 1)
    chunks = [blocks] if torch.compiler.is_compiling() else blocks.split(_CHUNK_BLOCKS)
    bits = torch.cat([uniform, *(_bits_of(mask_mod, chunk, states.shape, size, lengths) for chunk in chunks)])
    # A listed block often turns out to be full or empty: at the end of a sequence, or in a mask with no full list.
    words, own_slots = bits.flatten(1), torch.arange(bits.shape[0], device=states.device, dtype=torch.int32)
    slots = torch.where((words == -1).all(1), FULL, torch.where((words == 0).all(1), EMPTY, own_slots))
    return PackedBlocks(slots[torch.where(states == PARTIAL, partial_so_far + (PARTIAL - 1), states)], bits)


def _depends_on(mask_mod: MaskMod, device: torch.device) -> tuple[bool, bool]:
    """Returns whether `mask_mod` reads the batch and the head. It gets the real ones even where the lists broadcast."""
    pair, zero = torch.zeros(2, dtype=torch.int64, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    allowed = evaluate_grid(mask_mod, pair, pair, zero, zero)
    return allowed.stride(0) != 0, allowed.stride(1) != 0


def _bits_of(
    mask_mod: MaskMod, blocks: Tensor, table: Sequence[int], size: tuple[int, int], lengths: tuple[int, int]
) -> Tensor:
    """Evaluates the blocks with these flat indices in a table of shape `table`."""
    _, heads, row_blocks, col_blocks = table
    batch_head = blocks // (row_blocks * col_blocks)
    # Positions past the end repeat the last, since mask_mod may index tensors with them.
    rows, cols = (
        (block[:, None] * side + torch.arange(side, device=blocks.device)).clamp(max=length - 1)
        for block, side, length in zip(
            (blocks // col_blocks % row_blocks, blocks % col_blocks), size, lengths, strict=True
        )
    )
    allowed: Tensor = torch.vmap(over_block(mask_mod))(batch_head // heads, batch_head % heads, rows, cols).bool()
    if torch.compiler.is_compiling():  # which fuses this with mask_mod
        return torch.sum(allowed.unflatten(2, (-1, 64)).long() << torch.arange(64, device=blocks.device), 3)
    return (allowed.contiguous().view(torch.int64) * _GATHER_BYTES >> 56).to(torch.uint8).view(torch.int64)


def _number_slots(partial_so_far: Tensor, lists: Sequence[Tensor], variant: Sequence[int]) -> Tensor:
    """Returns 0, 1, ... up to the number of partial blocks, or further where the lists may change unseen."""
    owner, blocks, rows = lists[0], partial_so_far.numel(), partial_so_far.shape[:3].numel()
    key = *map(stamp, lists), partial_so_far.shape, *variant
    known_key, count = _counts.get(owner, (None, 4 * rows))
    if key != known_key and not (is_capturing(owner) or owner.is_meta):
        count = int(partial_so_far[-1, -1, -1, -1])
        _counts[owner] = key, count
    if _may_change_unseen(lists):
        count = blocks if blocks <= _FEW_BLOCKS else min(count + min(count, 4 * rows), blocks)
    return torch.arange(count, dtype=torch.int32, device=owner.device)


@torch.library.custom_op("megawatt::number_mask_slots", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _number_slots_op(partial_so_far: Tensor, lists: Sequence[Tensor], variant: Sequence[int]) -> Tensor:
    """Runs `_number_slots` in compiled code, whose sizes that depend on data must be at least 2."""
    numbers = _number_slots(partial_so_far, lists, variant)
    return numbers if len(numbers) >= 2 else torch.arange(2, dtype=torch.int32, device=numbers.device)


@_number_slots_op.register_fake
def _(partial_so_far: Tensor, lists: Sequence[Tensor], variant: Sequence[int]) -> Tensor:
    return partial_so_far.new_empty(torch.library.get_ctx().new_dynamic_size(min=2))
