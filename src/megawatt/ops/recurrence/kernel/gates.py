"""The gates within a chunk: their running sums, the decays that follow from those, and their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.kernel.chunks import (
    CHUNK,
    by_token,
    find_chunk,
    find_sequence,
    load_chunk,
    piece_of,
    slot_count,
    store_tokens,
    token_ptrs,
    vector_ptrs,
)
from megawatt.ops.recurrence.options import Recurrence
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

# The rows of the gates, [slots, H, 4, CHUNK]. The sum of log2 decays since the state was last reset is HIGH + LOW.
# RESET is the position of that reset within the chunk, or -1.
HIGH, LOW, RESET, BETA, _GATE_ROWS = (tl.constexpr(row) for row in range(5))
# The rows of the partial gradients, [slots, H, parts, 3, CHUNK]: of the log decay from the chunk's start to a token, of
# a token's beta over its decay to the chunk's end, and terms of the gradient of the whole chunk's log decay.
FROM_START, TO_END, WHOLE, PARTIAL_ROWS = (tl.constexpr(row) for row in range(4))
# The rows of what a chunk's own tokens give the gradients, [slots, H, parts, 2, CHUNK].
DG, DBETA, INTRA_ROWS = (tl.constexpr(row) for row in range(3))
_UNDERFLOW = tl.constexpr(-104.0)  # below it exp(g) is zero in fp32
_HEADS = 4


@triton.jit
def _add_since_reset(earlier_sum, earlier_reset, later_sum, later_reset):
    return tl.where(later_reset >= 0, later_sum, earlier_sum + later_sum), tl.maximum(earlier_reset, later_reset)


@triton.jit(do_not_specialize=["length", "sequences"])
def chunk_gates_kernel(
    table_ptr, gates_ptr, cu_seqlens_ptr, starts_ptr, g, beta, length, sequences, heads, HEADS: tl.constexpr
):
    """A program owns HEADS heads of one slot. It finds the slot's chunk, and sums the chunk's gates.

    A sum starts again wherever the state is reset, so no document depends on an earlier one, even in its rounding.
    It is made in fp64 and kept in two parts, since a decay is the exponential of a difference of two sums.
    """
    slot, own = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :]
    if cu_seqlens_ptr is not None:
        checked = tl.minimum(slot, sequences - 1)
        begin, end = tl.load(cu_seqlens_ptr + checked), tl.load(cu_seqlens_ptr + checked + 1)
        in_order = (begin >= 0) & (begin <= end) & (end <= length)
        tl.device_assert(in_order, "cu_seqlens must be non-decreasing, and must stay within the tokens")
    chunk = find_chunk(cu_seqlens_ptr, length, sequences, slot)
    tl.store(table_ptr + 3 * slot, chunk.batch)
    tl.store(table_ptr + 3 * slot + 1, chunk.start)
    tl.store(table_ptr + 3 * slot + 2, chunk.end)

    rows = tl.arange(0, CHUNK)[:, None]
    row_mask = chunk.start + rows < chunk.end
    log_decay = tl.load(token_ptrs(g, chunk, own), row_mask & (own < heads), 0.0).to(tl.float32)  # [CHUNK, HEADS]
    is_reset = log_decay < _UNDERFLOW
    if starts_ptr is not None:
        is_reset |= tl.load(starts_ptr + tl.cast(chunk.batch, tl.int64) * length + chunk.start + rows, row_mask, 0) != 0
    terms = tl.where(is_reset, 0.0, log_decay).to(tl.float64), tl.where(is_reset, rows, -1)
    sums, resets = tl.associative_scan(terms, 0, _add_since_reset)
    sums *= tl.full([], 1.4426950408889634, tl.float64)
    high, betas = sums.to(tl.float32), tl.load(token_ptrs(beta, chunk, own), row_mask & (own < heads), 0.0)
    ptrs = gates_ptr + (tl.cast(slot, tl.int64) * heads + own) * (_GATE_ROWS * CHUNK) + rows
    tl.store(ptrs + HIGH * CHUNK, high, own < heads)
    tl.store(ptrs + LOW * CHUNK, (sums - high.to(tl.float64)).to(tl.float32), own < heads)
    tl.store(ptrs + RESET * CHUNK, resets.to(tl.float32), own < heads)
    tl.store(ptrs + BETA * CHUNK, betas.to(tl.float32), own < heads)


def chunk_gates(given: Recurrence) -> tuple[Tensor, Tensor]:
    """Returns the table of each slot's `TokenChunk`, int32 [slots, 3], and the gates."""
    (batch, length, heads), (sequences, *_) = given.g.shape, given.state_shape
    slots = slot_count(batch, length, given.cu_seqlens)
    table = given.g.new_empty((slots, 3), dtype=torch.int32)
    gates = given.g.new_empty((slots, heads, _GATE_ROWS.value, CHUNK.value), dtype=torch.float32)
    launch(
        chunk_gates_kernel, (slots, ceil_div(heads, _HEADS)),
        table, gates, given.cu_seqlens, None if given.starts is None else given.starts.contiguous(),
        by_token(given.g), by_token(given.beta), length, sequences, heads,
        HEADS=_HEADS, num_warps=2, debug=given.cu_seqlens is not None, sanitize_overflow=False,
    )  # fmt: skip
    return table, gates


@triton.jit
def load_beta(gates_ptr, index):
    return tl.load(vector_ptrs(gates_ptr, index, _GATE_ROWS, BETA))


@triton.jit
def pairwise_decays(gates_ptr, index, TRANSPOSED: tl.constexpr, PRECISE: tl.constexpr):
    """Returns the decay from each column's token to each row's, or its transpose. It is zero if the row is earlier."""
    READER: tl.constexpr = 0 if TRANSPOSED else 1  # the axis along which a reader's values are broadcast
    ptrs, each = vector_ptrs(gates_ptr, index, _GATE_ROWS, 0), tl.arange(0, CHUNK)
    readers, writers = tl.expand_dims(ptrs, READER), tl.expand_dims(ptrs, 1 - READER)
    exponents = tl.load(readers + HIGH * CHUNK) - tl.load(writers + HIGH * CHUNK)
    if PRECISE:
        exponents += tl.load(readers + LOW * CHUNK) - tl.load(writers + LOW * CHUNK)
    written = tl.expand_dims(each, 1 - READER)
    is_seen = (written <= tl.expand_dims(each, READER)) & (written >= tl.load(readers + RESET * CHUNK).to(tl.int32))
    return tl.where(is_seen, tl.exp2(exponents), 0.0)


@triton.jit
def end_decays(gates_ptr, index):
    """Returns the decays from the chunk's start to each token, from each token to its end, and from start to end."""
    ptrs = vector_ptrs(gates_ptr, index, _GATE_ROWS, 0)
    last = gates_ptr + tl.cast(index, tl.int64) * (_GATE_ROWS * CHUNK) + CHUNK - 1
    high, low, reset = tl.load(ptrs + HIGH * CHUNK), tl.load(ptrs + LOW * CHUNK), tl.load(ptrs + RESET * CHUNK)
    last_high, last_low = tl.load(last + HIGH * CHUNK), tl.load(last + LOW * CHUNK)
    last_reset = tl.load(last + RESET * CHUNK)
    to_end = tl.where(reset == last_reset, tl.exp2(last_high - high + (last_low - low)), 0.0)
    return tl.where(reset < 0, tl.exp2(high), 0.0), to_end, tl.where(last_reset < 0, tl.exp2(last_high), 0.0)


@triton.jit
def _sum_parts(ptr, index, PARTS: tl.constexpr, ROWS: tl.constexpr, row):
    total = tl.zeros([CHUNK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(vector_ptrs(ptr, tl.cast(index, tl.int64) * PARTS + part, ROWS, row))
    return total


@triton.jit(do_not_specialize=["length", "sequences"])
def gate_gradients_kernel(
    table_ptr, gates_ptr, intra_ptr, partials_ptr, state_dots_ptr, cu_seqlens_ptr, dg, dbeta, length, sequences, heads,
    INTRA_PARTS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """A program owns one head of one chunk. It adds what the states give the gates to what the chunk itself does.

    A gate's gradient sums only terms that its decay is a factor of. As a difference of two sums it would be noise
    wherever the decay is strong.
    """
    index = tl.program_id(0)
    chunk, each = load_chunk(table_ptr, index // heads), tl.arange(0, CHUNK)
    if chunk.start >= chunk.end:
        return
    _, decay_to_end, whole_decay = end_decays(gates_ptr, index)
    to_end = _sum_parts(partials_ptr, index, PARTS, PARTIAL_ROWS, TO_END) * decay_to_end
    written = tl.gather(to_end * load_beta(gates_ptr, index), tl.maximum(each - 1, 0), 0)
    total = tl.cumsum(tl.where(each > 0, written, 0.0)) + _sum_parts(intra_ptr, index, INTRA_PARTS, INTRA_ROWS, DG)
    total += tl.cumsum(_sum_parts(partials_ptr, index, PARTS, PARTIAL_ROWS, FROM_START), reverse=True)
    whole = tl.sum(_sum_parts(partials_ptr, index, PARTS, PARTIAL_ROWS, WHOLE))
    if state_dots_ptr is not None:
        # The chunks' states are rounded to 16 bits, which would dominate the error of a sequence of a few tokens.
        sequence = find_sequence(cu_seqlens_ptr, length, sequences, index // heads)
        is_only_chunk = piece_of(cu_seqlens_ptr, length, sequence, 0, 1).chunks == 1
        whole = tl.load(state_dots_ptr + sequence * heads + index % heads, is_only_chunk, whole)
    total += whole_decay * whole
    store_tokens(dg, chunk, index % heads, 0, 1, total[:, None])
    total = to_end + _sum_parts(intra_ptr, index, INTRA_PARTS, INTRA_ROWS, DBETA)
    store_tokens(dbeta, chunk, index % heads, 0, 1, total[:, None])


def gate_gradients(
    given: Recurrence, table: Tensor, gates: Tensor, intra: Tensor, partials: Tensor, dfinal: Tensor | None
) -> list[Tensor]:
    """Returns the gradients of g and beta."""
    grads, initial = [x.new_empty(x.shape) for x in (given.g, given.beta)], given.initial_state
    state_dots = None if initial is None or dfinal is None else (initial.float() * dfinal).sum((2, 3)).contiguous()
    slots, heads, parts = partials.shape[:3]
    launch(
        gate_gradients_kernel, (slots * heads,), table, gates, intra, partials, state_dots, given.cu_seqlens,
        *map(by_token, grads), given.g.shape[1], given.state_shape[0], heads,
        INTRA_PARTS=intra.shape[2], PARTS=parts, num_warps=1,
    )  # fmt: skip
    return grads
