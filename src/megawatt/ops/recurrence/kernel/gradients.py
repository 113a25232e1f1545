"""The gradients of q, k and the gates, for all chunks at once, from the results of the two scans.

Under the delta rule a key also reads the state, as a second query would whose output has the gradient -dv.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.configs import heads_per_program, shape_constants, tiles_for
from megawatt.ops.recurrence.kernel.chunks import (
    CHUNK,
    by_token,
    load_chunk,
    load_tokens,
    matrix_ptrs,
    store_tokens,
    vector_ptrs,
)
from megawatt.ops.recurrence.kernel.gates import FROM_START, PARTIAL_ROWS, TO_END, WHOLE, load_beta, pairwise_decays
from megawatt.ops.recurrence.kernel.prepare import (
    FACTOR_ROWS,
    KEY,
    QUERY,
    WRITE,
    Prepared,
    inverse_norms,
    products,
    sum_squares,
)
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch


class Scanned(NamedTuple):
    dout: Tensor
    dv: Tensor | None  # only under the delta rule
    errors: Tensor
    states: Tensor
    dstates: Tensor


class IntraGradients(NamedTuple):
    dqk: Tensor  # [programs, CHUNK, CHUNK]: of -k qᵀ
    dkk: Tensor | None  # of -k kᵀ
    gates: Tensor  # fp32 [slots, H, 2, CHUNK]: of g and beta
    skips: Tensor | None  # fp32 [slots, H]


@triton.jit
def intra_chunk_gradients_kernel(
    table_ptr, gates_ptr, dqk_ptr, dkk_ptr, dgates_ptr, dskips_ptr, q, k, dout, dv, errors, scale, heads, group,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns one chunk of HEADS value heads that share a key head, and sums their gradients of k qᵀ and k kᵀ.

    In each tile a row is the token that writes, and a column the token that reads.
    """
    DTYPE: tl.constexpr = dqk_ptr.dtype.element_ty
    slot, first_head = tl.program_id(0) // (heads // HEADS), tl.program_id(0) % (heads // HEADS) * HEADS
    chunk = load_chunk(table_ptr, slot)
    if chunk.start >= chunk.end:
        return
    qk, kk, q_squares, k_squares = products(q, k, chunk, first_head // group, K, BLOCK_K, True, PRECISION)
    q_norms, k_norms = (
        inverse_norms(q_squares, NORMALIZE) * tl.cast(scale, tl.float32),
        inverse_norms(k_squares, NORMALIZE),
    )
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    qk = (qk * k_norms[:, None] * q_norms[None, :]).to(DTYPE)
    kk = tl.where(rows < cols, kk * k_norms[:, None] * k_norms[None, :], 0.0).to(DTYPE)
    dqk, dkk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for own in range(HEADS):
        head = first_head + own
        index = tl.cast(slot, tl.int64) * heads + head
        by_query, by_key = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, V, BLOCK_V):
            error = load_tokens(errors, chunk, head, first, V, BLOCK_V)
            # Each dot is [CHUNK, BLOCK_V] @ [BLOCK_V, CHUNK] -> [CHUNK, CHUNK].
            by_query = tl.dot(
                error, load_tokens(dout, chunk, head, first, V, BLOCK_V).T, by_query, input_precision=PRECISION
            )
            if dkk_ptr is not None:
                by_key = tl.dot(
                    error, load_tokens(dv, chunk, head, first, V, BLOCK_V).T, by_key, input_precision=PRECISION
                )
        if dskips_ptr is not None:
            tl.store(dskips_ptr + index, tl.sum(tl.where(rows == cols, by_query, 0.0)))
        decays, beta = (
            pairwise_decays(gates_ptr, index, True, tl.float32 == DTYPE),
            load_beta(gates_ptr, index)[:, None],
        )
        by_query *= decays
        dqk -= by_query * beta
        terms = by_query * qk
        if dkk_ptr is not None:
            by_key *= decays
            dkk += by_key * beta
            terms -= by_key * kk
        tl.store(vector_ptrs(dgates_ptr, index, 2, 1), tl.sum(terms, 1))
        # A token's gate decays what is written before it and read from it on. [CHUNK, CHUNK] @ [CHUNK, CHUNK]
        read_later = tl.dot((terms * beta).to(DTYPE), (rows >= cols).to(DTYPE), input_precision=PRECISION)
        tl.store(vector_ptrs(dgates_ptr, index, 2, 0), tl.sum(tl.where(rows < cols, read_later, 0.0), 0))
    tl.store(matrix_ptrs(dqk_ptr, tl.program_id(0)), dqk * k_norms[:, None] * q_norms[None, :])
    if dkk_ptr is not None:
        tl.store(
            matrix_ptrs(dkk_ptr, tl.program_id(0)),
            tl.where(rows < cols, dkk * k_norms[:, None] * k_norms[None, :], 0.0),
        )


def intra_chunk_gradients(
    given: Recurrence, options: RecurrenceOptions, prepared: Prepared, scanned: Scanned, needs_skip: bool
) -> IntraGradients:
    (slots, heads), own_heads, tiles = prepared.gates.shape[:2], heads_per_program(given), tiles_for("intra", given)
    dqk = given.q.new_empty((slots * heads // own_heads, CHUNK.value, CHUNK.value))
    grads = IntraGradients(
        dqk,
        torch.empty_like(dqk) if options.delta_rule else None,
        prepared.gates.new_empty((slots, heads, 2, CHUNK.value)),
        prepared.gates.new_zeros((slots, heads)) if needs_skip else None,
    )
    launch(
        intra_chunk_gradients_kernel, (len(dqk),),
        prepared.table, prepared.gates, *grads,
        *map(by_token, (given.q, given.k, scanned.dout, scanned.dv, scanned.errors)),
        options.scale, heads, heads // given.k.shape[2],
        HEADS=own_heads, NORMALIZE=options.normalize_qk, **shape_constants(given),
        BLOCK_K=tiles.keys, BLOCK_V=tiles.values, **tiles.options(),
    )  # fmt: skip
    return grads


@triton.jit
def _through_norm(grad, x, NORMALIZE: tl.constexpr):
    """Removes a gradient's component along x, which the norm cancels."""
    if NORMALIZE:
        norms = inverse_norms(sum_squares(x), True)
        grad -= x * (tl.sum(grad * x, 1) * norms * norms)[:, None]
    return grad


@triton.jit
def inter_chunk_gradients_kernel(
    table_ptr, factors_ptr, states_ptr, dstates_ptr, dqk_ptr, dkk_ptr, partials_ptr, q, k, dout, dv, errors, dq, dk,
    heads, group,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_K columns of dq and dk for the same chunk and heads, and streams their states.

    Each block of a state also gives the gates a partial gradient.
    """
    V_BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    slot, part = tl.program_id(0) // (heads // HEADS), tl.program_id(0) % (heads // HEADS)
    chunk, first_key = load_chunk(table_ptr, slot), tl.program_id(1) * BLOCK_K
    if chunk.start >= chunk.end:
        return
    q_tile = load_tokens(q, chunk, part * HEADS // group, first_key, K, BLOCK_K)
    k_tile = load_tokens(k, chunk, part * HEADS // group, first_key, K, BLOCK_K)
    k_norms = inverse_norms(sum_squares(k_tile), NORMALIZE)
    dq_tile, dk_tile = tl.zeros([CHUNK, BLOCK_K], tl.float32), tl.zeros([CHUNK, BLOCK_K], tl.float32)
    keys, each = first_key + tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)
    for step in range(HEADS * V_BLOCKS):
        head, first = part * HEADS + step // V_BLOCKS, step % V_BLOCKS * BLOCK_V
        index, cols = tl.cast(slot, tl.int64) * heads + head, first + each[:, None]
        offsets, mask = index * (V * K) + (cols * K + keys), (cols < V) & (keys < K)
        state, dstate = tl.load(states_ptr + offsets, mask, 0.0), tl.load(dstates_ptr + offsets, mask, 0.0)
        factor_ptrs = vector_ptrs(factors_ptr, index, FACTOR_ROWS, 0)[:, None]
        own_part = (index * V_BLOCKS + step % V_BLOCKS) * tl.num_programs(1) + tl.program_id(1)
        partial_ptrs = vector_ptrs(partials_ptr, own_part, PARTIAL_ROWS, 0)
        # Each dot is [CHUNK, BLOCK_V] @ [BLOCK_V, BLOCK_K] -> [CHUNK, BLOCK_K].
        read = tl.dot(load_tokens(dout, chunk, head, first, V, BLOCK_V), state, input_precision=PRECISION)
        read *= tl.load(factor_ptrs + QUERY * CHUNK)
        dq_tile, from_start = dq_tile + read, read * q_tile
        if dkk_ptr is not None:
            read = tl.dot(load_tokens(dv, chunk, head, first, V, BLOCK_V), state, input_precision=PRECISION)
            read *= tl.load(factor_ptrs + KEY * CHUNK)
            dk_tile, from_start = dk_tile + read, from_start + read * k_tile
        tl.store(partial_ptrs + FROM_START * CHUNK, tl.sum(from_start, 1))
        written = tl.dot(load_tokens(errors, chunk, head, first, V, BLOCK_V), dstate, input_precision=PRECISION)
        dk_tile += written * tl.load(factor_ptrs + WRITE * CHUNK)
        tl.store(partial_ptrs + TO_END * CHUNK, tl.sum(written * k_tile, 1) * k_norms)
        whole = tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        whole_ptrs = partials_ptr + (own_part * PARTIAL_ROWS + WHOLE) * CHUNK + each
        for first_term in tl.static_range(0, CHUNK, BLOCK_V):
            tl.store(whole_ptrs + first_term, whole if first_term == 0 else 0.0)
    # Each dot is [CHUNK, CHUNK] @ [CHUNK, BLOCK_K] -> [CHUNK, BLOCK_K]. Triton would chain a dot that is added to its
    # accumulator, and then split the rows among eight warps, which leaves half of them idle.
    dqk = tl.load(matrix_ptrs(dqk_ptr, tl.program_id(0)))
    if dkk_ptr is not None:
        dkk = tl.load(matrix_ptrs(dkk_ptr, tl.program_id(0)))
        dk_tile -= tl.dot(dkk, k_tile, input_precision=PRECISION)
        dk_tile -= tl.dot(dkk.T, k_tile, input_precision=PRECISION)
    dq_tile -= tl.dot(dqk.T, k_tile, input_precision=PRECISION)
    dk_tile -= tl.dot(dqk, q_tile, input_precision=PRECISION)
    store_tokens(dq, chunk, part, first_key, K, _through_norm(dq_tile, q_tile, NORMALIZE))
    store_tokens(dk, chunk, part, first_key, K, _through_norm(dk_tile, k_tile, NORMALIZE))


def inter_chunk_gradients(
    given: Recurrence, options: RecurrenceOptions, prepared: Prepared, scanned: Scanned, intra: IntraGradients
) -> tuple[list[Tensor], Tensor]:
    """Returns dq and dk, with a head for each program of a chunk, and the gates' partial gradients."""
    (slots, heads), own_heads, tiles = prepared.gates.shape[:2], heads_per_program(given), tiles_for("inter", given)
    (batch, length, key_heads, key_width), parts = given.k.shape, heads // own_heads
    dtype = given.k.dtype if parts == key_heads else torch.float32
    grads = [given.k.new_empty((batch, length, parts, key_width), dtype=dtype) for _ in range(2)]
    key_blocks, value_blocks = ceil_div(key_width, tiles.keys), ceil_div(given.v.shape[3], tiles.values)
    partials = prepared.gates.new_empty((slots, heads, key_blocks * value_blocks, PARTIAL_ROWS.value, CHUNK.value))
    launch(
        inter_chunk_gradients_kernel, (slots * parts, key_blocks),
        prepared.table, prepared.factors, scanned.states, scanned.dstates, intra.dqk, intra.dkk, partials,
        *map(by_token, (given.q, given.k, scanned.dout, scanned.dv, scanned.errors, *grads)), heads, heads // key_heads,
        HEADS=own_heads, NORMALIZE=options.normalize_qk, **shape_constants(given),
        BLOCK_K=tiles.keys, BLOCK_V=tiles.values, **tiles.options(),
    )  # fmt: skip
    return grads, partials
