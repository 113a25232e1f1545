"""Computes, for all chunks at once, whatever a scan needs that does not depend on the state."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.configs import heads_per_program, shape_constants, tiles_for
from megawatt.ops.recurrence.kernel.chunks import CHUNK, by_token, load_chunk, load_tokens, matrix_ptrs, vector_ptrs
from megawatt.ops.recurrence.kernel.gates import chunk_gates, end_decays, load_beta, pairwise_decays
from megawatt.ops.recurrence.options import NORM_EPS, Recurrence, RecurrenceOptions
from megawatt.runtime.launch import launch

# The rows of `Prepared.factors`: on what a query reads from the state, on what a key does (negated), on what a token
# writes to it, and the whole chunk's decay, repeated. They include the norms of q and k, which are never normalised.
QUERY, KEY, WRITE, CARRY, FACTOR_ROWS = (tl.constexpr(row) for row in range(5))
Q_NORM, K_NORM, _NORM_ROWS = (tl.constexpr(row) for row in range(3))
_EPS = tl.constexpr(NORM_EPS)


class Prepared(NamedTuple):
    table: Tensor
    gates: Tensor
    norms: Tensor  # fp32 [slots * H / `heads_per_program`, 2, CHUNK]: the inverse norms of q and k, or ones
    factors: Tensor  # fp32 [slots, H, FACTOR_ROWS, CHUNK]
    scores: Tensor  # [slots, H, CHUNK, CHUNK]: the weight of each token's error in each output
    inverses: Tensor | None  # the same shape: they give the errors under the delta rule


@triton.jit
def load_norms(norms_ptr, unit):
    ptrs = vector_ptrs(norms_ptr, unit, _NORM_ROWS, 0)
    return tl.load(ptrs + Q_NORM * CHUNK), tl.load(ptrs + K_NORM * CHUNK)


@triton.jit
def _inverse_norms(squares, NORMALIZE: tl.constexpr):
    return tl.rsqrt(squares + _EPS) if NORMALIZE else tl.full(squares.shape, 1.0, tl.float32)


@triton.jit
def _sum_squares(tile):
    return tl.sum(tile.to(tl.float32) * tile.to(tl.float32), 1)


@triton.jit
def gram_matrices(
    q, k, chunk, key_head, K: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr
):
    """Returns q kᵀ or its transpose, k kᵀ, and each query's and key's sum of squares."""
    qk, kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    q_squares, k_squares = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for first in range(0, K, BLOCK_K):
        q_tile = load_tokens(q, chunk, key_head, first, K, BLOCK_K)
        k_tile = load_tokens(k, chunk, key_head, first, K, BLOCK_K)
        # Each dot is [CHUNK, BLOCK_K] @ [BLOCK_K, CHUNK] -> [CHUNK, CHUNK].
        if TRANSPOSED:
            qk = tl.dot(k_tile, q_tile.T, qk, input_precision=PRECISION)
        else:
            qk = tl.dot(q_tile, k_tile.T, qk, input_precision=PRECISION)
        kk = tl.dot(k_tile, k_tile.T, kk, input_precision=PRECISION)
        q_squares, k_squares = q_squares + _sum_squares(q_tile), k_squares + _sum_squares(k_tile)
    return qk, kk, q_squares, k_squares


@triton.jit
def _invert(lower, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """Returns the inverse of I + `lower`, which is strictly lower triangular, on tensor cores.

    Each step inverts diagonal blocks of twice the size: the new corner of a block is -D₂ L₂₁ D₁. Unlike a Neumann
    series, that has no large terms which cancel when a key repeats.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in tl.range(1, 6, loop_unroll_factor=5 if DTYPE.is_fp16() else 1):
        # Each dot is [CHUNK, CHUNK] @ [CHUNK, CHUNK] -> [CHUNK, CHUNK].
        left = tl.dot(inverse.to(DTYPE), negated, input_precision=PRECISION).to(DTYPE)
        inverse = tl.where(apart >> level == 1, tl.dot(left, inverse.to(DTYPE), input_precision=PRECISION), inverse)
    return inverse


@triton.jit
def prepare_chunks_kernel(
    table_ptr, gates_ptr, norms_ptr, factors_ptr, scores_ptr, inverses_ptr, skip_ptr, q, k, scale, heads, group,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
    INVERSE_DTYPE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns one chunk of HEADS value heads that share a key head, whose q kᵀ and k kᵀ stay in registers."""
    slot, first_head = tl.program_id(0) // (heads // HEADS), tl.program_id(0) % (heads // HEADS) * HEADS
    chunk = load_chunk(table_ptr, slot)
    if chunk.start >= chunk.end:
        return
    qk, kk, q_squares, k_squares = gram_matrices(q, k, chunk, first_head // group, K, BLOCK_K, False, PRECISION)
    q_norms, k_norms = _inverse_norms(q_squares, NORMALIZE), _inverse_norms(k_squares, NORMALIZE)
    tl.store(vector_ptrs(norms_ptr, tl.program_id(0), _NORM_ROWS, Q_NORM), q_norms)
    tl.store(vector_ptrs(norms_ptr, tl.program_id(0), _NORM_ROWS, K_NORM), k_norms)
    q_norms *= tl.cast(scale, tl.float32)
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    qk = qk * q_norms[:, None] * k_norms[None, :]
    kk = tl.where(cols < rows, kk * k_norms[:, None] * k_norms[None, :], 0.0)
    for own in range(HEADS):
        index = tl.cast(slot, tl.int64) * heads + first_head + own
        beta = load_beta(gates_ptr, index)
        from_start, to_end, whole = end_decays(gates_ptr, index)
        factor_ptrs = vector_ptrs(factors_ptr, index, FACTOR_ROWS, 0)
        tl.store(factor_ptrs + QUERY * CHUNK, from_start * q_norms)
        tl.store(factor_ptrs + KEY * CHUNK, -from_start * k_norms)
        tl.store(factor_ptrs + WRITE * CHUNK, to_end * beta * k_norms)
        tl.store(factor_ptrs + CARRY * CHUNK, whole)
        weights = pairwise_decays(gates_ptr, index, False, scores_ptr.dtype.element_ty == tl.float32) * beta[None, :]
        scores = qk * weights
        if skip_ptr is not None:
            scores += tl.where(rows == cols, tl.load(skip_ptr + first_head + own).to(tl.float32), 0.0)
        tl.store(matrix_ptrs(scores_ptr, index), scores)
        if inverses_ptr is not None:
            tl.store(matrix_ptrs(inverses_ptr, index), _invert(kk * weights, INVERSE_DTYPE, PRECISION))


def prepare(given: Recurrence, options: RecurrenceOptions) -> Prepared:
    table, gates = chunk_gates(given)
    (slots, heads), v, tiles = gates.shape[:2], given.v, tiles_for("prepare", given)
    factors = gates.new_empty((slots, heads, FACTOR_ROWS.value, CHUNK.value))
    scores = v.new_empty((slots, heads, CHUNK.value, CHUNK.value))
    inverses = torch.empty_like(scores) if options.delta_rule else None
    # fp16 has the precision of TF32 at twice its speed, and unit keys keep the inverse within its range.
    is_bounded = v.dtype == torch.float16 or (v.dtype == torch.bfloat16 and options.normalize_qk)
    own_heads = heads_per_program(given)
    norms = gates.new_empty((slots * (heads // own_heads), _NORM_ROWS.value, CHUNK.value))
    launch(
        prepare_chunks_kernel, (norms.shape[0],),
        table, gates, norms, factors, scores, inverses, None if given.skip is None else given.skip.contiguous(),
        by_token(given.q), by_token(given.k), options.scale, heads, heads // given.k.shape[2],
        HEADS=own_heads, NORMALIZE=options.normalize_qk, INVERSE_DTYPE=tl.float16 if is_bounded else tl.float32,
        **shape_constants(given), BLOCK_K=tiles.keys, **tiles.options(),
    )  # fmt: skip
    return Prepared(table, gates, norms, factors, scores, inverses)
