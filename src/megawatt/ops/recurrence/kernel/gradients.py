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
from megawatt.ops.recurrence.kernel.gates import (
    DBETA,
    DG,
    FROM_START,
    INTRA_ROWS,
    PARTIAL_ROWS,
    TO_END,
    WHOLE,
    load_beta,
    pairwise_decays,
)
from megawatt.ops.recurrence.kernel.prepare import FACTOR_ROWS, KEY, QUERY, WRITE, Prepared, gram_matrices, load_norms
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch


class Scanned(NamedTuple):
    dout: Tensor
    dv: Tensor | None  # only under the delta rule
    errors: Tensor
    states: Tensor
    dstates: Tensor


class ChunkGradients(NamedTuple):
    q: Tensor  # with a head for each of a chunk's programs; in fp32 if those are more than the key heads
    k: Tensor
    intra: Tensor  # fp32 [slots, H, parts, INTRA_ROWS, CHUNK]
    partials: Tensor  # fp32 [slots, H, parts, PARTIAL_ROWS, CHUNK]
    skips: Tensor | None  # fp32 [slots, H]


def empty_gradients(
    given: Recurrence, prepared: Prepared, intra_parts: int, parts: int, needs_skip: bool
) -> ChunkGradients:
    (slots, heads), (batch, length, key_heads, key_width) = prepared.gates.shape[:2], given.k.shape
    programs = heads // heads_per_program(given)
    dtype = given.k.dtype if programs == key_heads else torch.float32
    dq, dk = (given.k.new_empty((batch, length, programs, key_width), dtype=dtype) for _ in range(2))
    intra = prepared.gates.new_empty((slots, heads, intra_parts, INTRA_ROWS.value, CHUNK.value))
    partials = intra.new_empty((slots, heads, parts, PARTIAL_ROWS.value, CHUNK.value))
    return ChunkGradients(dq, dk, intra, partials, intra.new_zeros((slots, heads)) if needs_skip else None)


@triton.jit
def intra_chunk_gradients_kernel(
    table_ptr, gates_ptr, norms_ptr, dqk_ptr, dkk_ptr, intra_ptr, dskips_ptr, q, k, dout, dv, errors,
    scale, heads, group,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns one chunk of HEADS value heads that share a key head. It sums their gradients of -k qᵀ and -k kᵀ.

    In each tile a row is the token that writes, and a column the token that reads.
    """
    DTYPE: tl.constexpr = dqk_ptr.dtype.element_ty
    unit = tl.cast(tl.program_id(0), tl.int64)
    chunk, first_head = load_chunk(table_ptr, unit // (heads // HEADS)), unit % (heads // HEADS) * HEADS
    if chunk.start >= chunk.end:
        return
    qk, kk, _, _ = gram_matrices(q, k, chunk, first_head // group, K, BLOCK_K, True, PRECISION)
    q_norms, k_norms = load_norms(norms_ptr, unit)
    q_norms *= tl.cast(scale, tl.float32)
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    qk = (qk * k_norms[:, None] * q_norms[None, :]).to(DTYPE)
    kk = tl.where(rows < cols, kk * k_norms[:, None] * k_norms[None, :], 0.0).to(DTYPE)
    dqk, dkk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for own in range(HEADS):
        head, index = first_head + own, unit * HEADS + own
        by_query, by_key = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, V, BLOCK_V):
            error = load_tokens(errors, chunk, head, first, V, BLOCK_V)
            # Each dot is [CHUNK, BLOCK_V] @ [BLOCK_V, CHUNK] -> [CHUNK, CHUNK].
            grads = load_tokens(dout, chunk, head, first, V, BLOCK_V)
            by_query = tl.dot(error, grads.T, by_query, input_precision=PRECISION)
            if dkk_ptr is not None:
                grads = load_tokens(dv, chunk, head, first, V, BLOCK_V)
                by_key = tl.dot(error, grads.T, by_key, input_precision=PRECISION)
        if dskips_ptr is not None:
            tl.store(dskips_ptr + index, tl.sum(tl.where(rows == cols, by_query, 0.0)))
        decays = pairwise_decays(gates_ptr, index, True, tl.float32 == DTYPE)
        by_query, beta = by_query * decays, load_beta(gates_ptr, index)[:, None]
        dqk, terms = dqk - by_query * beta, by_query * qk
        if dkk_ptr is not None:
            by_key *= decays
            dkk, terms = dkk + by_key * beta, terms - by_key * kk
        tl.store(vector_ptrs(intra_ptr, index, INTRA_ROWS, DBETA), tl.sum(terms, 1))
        # A token's gate decays what is written before it and read from it on. [CHUNK, CHUNK] @ [CHUNK, CHUNK]
        read_later = tl.dot((terms * beta).to(DTYPE), (rows >= cols).to(DTYPE), input_precision=PRECISION)
        tl.store(vector_ptrs(intra_ptr, index, INTRA_ROWS, DG), tl.sum(tl.where(rows < cols, read_later, 0.0), 0))
    tl.store(matrix_ptrs(dqk_ptr, unit), dqk * k_norms[:, None] * q_norms[None, :])
    if dkk_ptr is not None:
        tl.store(matrix_ptrs(dkk_ptr, unit), tl.where(rows < cols, dkk * k_norms[:, None] * k_norms[None, :], 0.0))


@triton.jit
def inter_chunk_gradients_kernel(
    table_ptr, factors_ptr, norms_ptr, states_ptr, dstates_ptr, dqk_ptr, dkk_ptr, partials_ptr, q, k, dout, dv, errors,
    dq, dk, heads, group,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_K columns of dq and dk for the same chunk and heads, and streams their states.

    Each block of a state also gives the gates a partial gradient.
    """
    V_BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    unit, first_key = tl.cast(tl.program_id(0), tl.int64), tl.program_id(1) * BLOCK_K
    chunk, part = load_chunk(table_ptr, unit // (heads // HEADS)), unit % (heads // HEADS)
    if chunk.start >= chunk.end:
        return
    q_tile = load_tokens(q, chunk, part * HEADS // group, first_key, K, BLOCK_K)
    k_tile = load_tokens(k, chunk, part * HEADS // group, first_key, K, BLOCK_K)
    q_norms, k_norms = load_norms(norms_ptr, unit)
    dq_tile, dk_tile = tl.zeros([CHUNK, BLOCK_K], tl.float32), tl.zeros([CHUNK, BLOCK_K], tl.float32)
    keys, each = first_key + tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)
    for step in range(HEADS * V_BLOCKS):
        head, first = part * HEADS + step // V_BLOCKS, step % V_BLOCKS * BLOCK_V
        index, cols = unit * HEADS + step // V_BLOCKS, first + each[:, None]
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
    dqk = tl.load(matrix_ptrs(dqk_ptr, unit))
    if dkk_ptr is not None:
        dkk = tl.load(matrix_ptrs(dkk_ptr, unit))
        dk_tile -= tl.dot(dkk, k_tile, input_precision=PRECISION)
        dk_tile -= tl.dot(dkk.T, k_tile, input_precision=PRECISION)
    dq_tile -= tl.dot(dqk.T, k_tile, input_precision=PRECISION)
    dk_tile -= tl.dot(dqk, q_tile, input_precision=PRECISION)
    if NORMALIZE:  # which cancels a gradient's component along its vector
        dq_tile -= q_tile * (tl.sum(dq_tile * q_tile, 1) * q_norms * q_norms)[:, None]
        dk_tile -= k_tile * (tl.sum(dk_tile * k_tile, 1) * k_norms * k_norms)[:, None]
    store_tokens(dq, chunk, part, first_key, K, dq_tile)
    store_tokens(dk, chunk, part, first_key, K, dk_tile)


def chunk_gradients(
    given: Recurrence, options: RecurrenceOptions, prepared: Prepared, scanned: Scanned, needs_skip: bool
) -> ChunkGradients:
    intra, inter = tiles_for("intra", given), tiles_for("inter", given)
    (_, heads, key_width, value_width), units = given.state_shape, prepared.norms.shape[0]
    key_blocks, group = ceil_div(key_width, inter.keys), heads // given.k.shape[2]
    grads = empty_gradients(given, prepared, 1, key_blocks * ceil_div(value_width, inter.values), needs_skip)
    dqk = given.q.new_empty((units, CHUNK.value, CHUNK.value))
    dkk = torch.empty_like(dqk) if options.delta_rule else None
    tokens = [by_token(x) for x in (given.q, given.k, scanned.dout, scanned.dv, scanned.errors)]
    constants = shape_constants(given) | {"HEADS": heads_per_program(given)}
    launch(
        intra_chunk_gradients_kernel, (units,),
        prepared.table, prepared.gates, prepared.norms, dqk, dkk, grads.intra, grads.skips, *tokens,
        options.scale, heads, group, **constants, BLOCK_K=intra.keys, BLOCK_V=intra.values, **intra.options(),
    )  # fmt: skip
    launch(
        inter_chunk_gradients_kernel, (units, key_blocks),
        prepared.table, prepared.factors, prepared.norms, scanned.states, scanned.dstates, dqk, dkk, grads.partials,
        *tokens, by_token(grads.q), by_token(grads.k), heads, group,
        **constants, NORMALIZE=options.normalize_qk, BLOCK_K=inter.keys, BLOCK_V=inter.values, **inter.options(),
    )  # fmt: skip
    return grads
