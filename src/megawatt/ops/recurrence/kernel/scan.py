"""The portable scans, which carry the state, or its gradient, from chunk to chunk."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.configs import shape_constants, tiles_for
from megawatt.ops.recurrence.kernel.chunks import (
    CHUNK,
    by_token,
    chunk_in,
    load_tokens,
    matrix_ptrs,
    piece_of,
    store_tokens,
    vector_ptrs,
)
from megawatt.ops.recurrence.kernel.prepare import CARRY, FACTOR_ROWS, KEY, QUERY, WRITE, Prepared
from megawatt.ops.recurrence.options import Recurrence
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch


class Scan(NamedTuple):
    """One pass over all the pieces, and the buffers that it fills.

    | Pass               | `values`              | `out`              | `states`                              |
    | forward, with q    | v                     | the output         |                                       |
    | forward, without q | v                     | each token's error | the state before each chunk           |
    | reverse            | the output's gradient | v's gradient       | the state's gradient after each chunk |

    `final` may be K columns wider than V. Those begin as the identity and meet no values, so they end as the matrix by
    which the piece multiplies any state.
    """

    values: Tensor
    splits: int
    reverse: bool = False
    reads_q: bool = False
    initial: Tensor | None = None  # [sequences * splits, H, K, V]
    final: Tensor | None = None  # the same
    out: Tensor | None = None  # [B, T, H, V]
    states: Tensor | None = None  # [slots, H, V, K]

    @property
    def width(self) -> int:
        return int((self.values if self.final is None else self.final).shape[3])


@triton.jit(do_not_specialize=["length", "splits"])
def chunk_scan_kernel(
    factors_ptr, scores_ptr, inverses_ptr, states_ptr, initial_ptr, final_ptr, cu_seqlens_ptr, q, k, values, out,
    length, splits, heads, group,
    K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, REVERSE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_V columns of one head's state, in registers, and takes them through one piece.

    Everything is transposed, so that whatever depends on the state is the left operand of its dot.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_V - 1) // BLOCK_V
    DTYPE: tl.constexpr = scores_ptr.dtype.element_ty
    own, first_col = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_V
    head, piece = own % heads, piece_of(cu_seqlens_ptr, length, own // heads // splits, own // heads % splits, splits)
    cols, keys = first_col + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    if initial_ptr is None:
        state = tl.where((cols - V == keys) & (keys < K), 1.0, 0.0)  # [BLOCK_V, BLOCK_K]
    else:
        ptrs = initial_ptr + tl.cast(own, tl.int64) * (K * V) + (keys * V + cols)
        state = tl.load(ptrs, (cols < V) & (keys < K), 0.0).to(tl.float32)
    for step in range(piece.chunks):
        chunk, slot = chunk_in(piece, step, REVERSE)
        index = tl.cast(slot, tl.int64) * heads + head
        factor_ptrs = vector_ptrs(factors_ptr, index, FACTOR_ROWS, 0)[None, :]
        k_tile = load_tokens(k, chunk, head // group, 0, K, BLOCK_K)
        value = load_tokens(values, chunk, head, first_col, V, BLOCK_V).T  # [BLOCK_V, CHUNK]
        rounded = state.to(DTYPE)
        if states_ptr is not None:
            tl.store(states_ptr + (index * V + cols) * K + keys, rounded, (cols < V) & (keys < K))
        state *= tl.load(factors_ptr + (index * FACTOR_ROWS + CARRY) * CHUNK)
        # A dot with the state is [BLOCK_V, BLOCK_K] @ [BLOCK_K, CHUNK], one into it [BLOCK_V, CHUNK] @ [CHUNK, BLOCK_K]
        # and any other [BLOCK_V, CHUNK] @ [CHUNK, CHUNK].
        if REVERSE:
            read = (value * tl.load(factor_ptrs + QUERY * CHUNK)).to(DTYPE)
            state = tl.dot(read, load_tokens(q, chunk, head // group, 0, K, BLOCK_K), state, input_precision=PRECISION)
            result = tl.dot(rounded, k_tile.T, input_precision=PRECISION) * tl.load(factor_ptrs + WRITE * CHUNK)
            result = tl.dot(value, tl.load(matrix_ptrs(scores_ptr, index)), result, input_precision=PRECISION)
            if inverses_ptr is not None:
                result = tl.dot(result.to(DTYPE), tl.load(matrix_ptrs(inverses_ptr, index)), input_precision=PRECISION)
                read = (result * tl.load(factor_ptrs + KEY * CHUNK)).to(DTYPE)
                state = tl.dot(read, k_tile, state, input_precision=PRECISION)
        else:
            result = value
            if inverses_ptr is not None:
                result += tl.dot(rounded, k_tile.T, input_precision=PRECISION) * tl.load(factor_ptrs + KEY * CHUNK)
                result = tl.dot(
                    result.to(DTYPE), tl.load(matrix_ptrs(inverses_ptr, index)).T, input_precision=PRECISION
                )
            written = (result * tl.load(factor_ptrs + WRITE * CHUNK)).to(DTYPE)
            state = tl.dot(written, k_tile, state, input_precision=PRECISION)
            if len(q) > 0:
                read = tl.dot(rounded, load_tokens(q, chunk, head // group, 0, K, BLOCK_K).T, input_precision=PRECISION)
                read *= tl.load(factor_ptrs + QUERY * CHUNK)
                scores = tl.load(matrix_ptrs(scores_ptr, index))
                result = tl.dot(result.to(DTYPE), scores.T, read, input_precision=PRECISION)
        if len(out) > 0:
            store_tokens(out, chunk, head, first_col, V, result.to(DTYPE).T)
    if final_ptr is not None:
        ptrs = final_ptr + tl.cast(own, tl.int64) * (K * WIDTH) + (keys * WIDTH + cols)
        tl.store(ptrs, state, (cols < WIDTH) & (keys < K))


def run_scan(given: Recurrence, prepared: Prepared, scan: Scan) -> None:
    (sequences, heads, _, _), tiles = given.state_shape, tiles_for("scan", given)
    launch(
        chunk_scan_kernel, (sequences * scan.splits * heads * ceil_div(scan.width, tiles.values),),
        prepared.factors, prepared.scores, prepared.inverses, scan.states, scan.initial, scan.final, given.cu_seqlens,
        by_token(given.q if scan.reads_q else None), by_token(given.k), by_token(scan.values), by_token(scan.out),
        given.v.shape[1], scan.splits, heads, heads // given.k.shape[2],
        **shape_constants(given), WIDTH=scan.width, REVERSE=scan.reverse, BLOCK_K=tiles.keys, BLOCK_V=tiles.values,
        **tiles.options(),
    )  # fmt: skip
