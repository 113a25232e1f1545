"""The scans on Hopper."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from megawatt.ops.recurrence.kernel.chunks import CHUNK, chunk_in, piece_of
from megawatt.ops.recurrence.kernel.prepare import CARRY, FACTOR_ROWS, KEY, QUERY, WRITE, Prepared
from megawatt.ops.recurrence.kernel.scan import Scan
from megawatt.ops.recurrence.options import Recurrence
from megawatt.ops.recurrence.sm90.buffers import (
    BLOCK_V,
    TILE,
    Buffered,
    buffered,
    by_col,
    fetch_tokens,
    tile_of,
    to_operand,
    tokens_descriptor,
    vector_of,
    vectors_descriptor,
)
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.hopper.pipeline import make_pipeline, mark_empty, stage, wait_empty, wait_ready
from megawatt.tiles.hopper.tma import make_descriptor, store_ragged, tma_load, tma_store, write_to_smem
from megawatt.tiles.hopper.wgmma import accumulator_layout, issue_wgmma

_COUNTS = ["q_per_batch", "k_per_batch", "v_per_batch", "out_per_batch", "length", "splits", "heads", "group"]


class ScanInputs(NamedTuple):
    q: Buffered
    k: Buffered
    v: Buffered
    factors: Buffered
    scores: Buffered
    inverses: Buffered


class ScanPosition(NamedTuple):
    """The piece, the head and the columns that a block's first warpgroup owns."""

    piece: Any
    own: gl.tensor  # its piece times the number of heads, plus its head
    first_col: gl.tensor
    heads: gl.tensor
    group: gl.tensor


@gluon.jit
def _producer(inputs, pipeline, position, HEADS: gl.constexpr, REVERSE: gl.constexpr, BYTES: gl.constexpr):
    WARPGROUPS: gl.constexpr = inputs.v.smem.shape[0] // inputs.k.smem.shape[0]
    head = position.own % position.heads
    for step in range(position.piece.chunks):
        chunk, slot = chunk_in(position.piece, step, REVERSE)
        ready = stage(pipeline.ready, step)
        wait_empty(pipeline, step)
        mbarrier.expect(ready, BYTES)
        fetch_tokens(inputs.k, step, ready, chunk, head // position.group, 0)
        fetch_tokens(inputs.q, step, ready, chunk, head // position.group, 0)
        for each in gl.static_range(WARPGROUPS):
            col = position.first_col + each // HEADS * BLOCK_V
            fetch_tokens(inputs.v, step * WARPGROUPS + each, ready, chunk, head + each % HEADS, col)
        for each in gl.static_range(HEADS):
            index, of_head = slot * position.heads + head + each, step * HEADS + each
            tma_load(inputs.factors.desc, [index, 0], ready, stage(inputs.factors.smem, of_head))
            if len(inputs.scores) > 0:
                tma_load(inputs.scores.desc, [index, 0, 0], ready, stage(inputs.scores.smem, of_head))
            if len(inputs.inverses) > 0:
                tma_load(inputs.inverses.desc, [index, 0, 0], ready, stage(inputs.inverses.smem, of_head))


@gluon.jit
def _consumer(
    inputs, pipeline, position, stores, initial_ptr, final_ptr,
    WG: gl.constexpr, HEADS: gl.constexpr, REVERSE: gl.constexpr, K: gl.constexpr, V: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    out, states = stores
    DTYPE: gl.constexpr = inputs.k.smem.dtype
    BLOCK_K: gl.constexpr = inputs.k.smem.shape[-1]
    WARPGROUPS: gl.constexpr = inputs.v.smem.shape[0] // inputs.k.smem.shape[0]
    STATE: gl.constexpr = accumulator_layout(BLOCK_K)
    DELTA_RULE: gl.constexpr = len(inputs.inverses) > 0
    READS_Q: gl.constexpr = len(inputs.q) > 0
    OTHER_STORES: gl.constexpr = 1 if len(out) > 0 and len(states) > 0 else 0
    own, first_col = position.own + WG % HEADS, position.first_col + WG // HEADS * BLOCK_V
    head, cols = own % position.heads, first_col + gl.arange(0, BLOCK_V, gl.SliceLayout(1, STATE))[:, None]
    keys, factors = gl.arange(0, BLOCK_K, gl.SliceLayout(0, STATE))[None, :], inputs.factors
    if initial_ptr is None:
        state = gl.where((cols - V == keys) & (keys < K), 1.0, 0.0)
    else:
        ptrs = initial_ptr + own.to(gl.int64) * (K * V) + (keys * V + cols)
        state = gl.load(ptrs, (cols < V) & (keys < K), 0.0).to(gl.float32)

    # A wgmma with the state is [BLOCK_V, BLOCK_K] @ [BLOCK_K, CHUNK], one into it [BLOCK_V, CHUNK] @ [CHUNK, BLOCK_K],
    # and any other [BLOCK_V, CHUNK] @ [CHUNK, CHUNK].
    for step in range(position.piece.chunks):
        chunk, slot = chunk_in(position.piece, step, REVERSE)
        of_head, k = step * HEADS + WG % HEADS, tile_of(inputs.k, step)
        rounded = state.to(DTYPE)
        operand = to_operand(rounded, DTYPE, CHUNK)
        wait_ready(pipeline, step)
        # Before any wgmma is issued, or ptxas waits for all of them here.
        state *= vector_of(factors, of_head, CARRY, gl.SliceLayout(1, STATE))[:, None]
        value_smem = tile_of(inputs.v, step * WARPGROUPS + WG).permute((1, 0))
        value = value_smem.load(TILE).to(gl.float32)
        if REVERSE or DELTA_RULE:
            by_key = issue_wgmma(operand, k.permute((1, 0)))
        if REVERSE:
            by_query = issue_wgmma(value_smem, tile_of(inputs.scores, of_head))
        elif READS_Q:
            by_query = issue_wgmma(operand, tile_of(inputs.q, step).permute((1, 0)))
        if len(states) > 0:
            write_to_smem(states.smem.index(WG), rounded, OTHER_STORES)
            tma_store(states.desc, [slot * position.heads + head, first_col, 0], states.smem.index(WG))

        if REVERSE:
            update = to_operand(value * by_col(factors, of_head, QUERY), DTYPE, BLOCK_K)
            pending = warpgroup_mma(update, tile_of(inputs.q, step), state, is_async=True)
            by_key, by_query = warpgroup_mma_wait(1, deps=[by_key, by_query, operand])[:2]
            result = by_key * by_col(factors, of_head, WRITE) + by_query
            if DELTA_RULE:
                operand = to_operand(result, DTYPE, CHUNK)
                solved = issue_wgmma(operand, tile_of(inputs.inverses, of_head))
                result, state = warpgroup_mma_wait(0, deps=[solved, pending, operand, update])[:2]
                update = to_operand(result * by_col(factors, of_head, KEY), DTYPE, BLOCK_K)
                pending = warpgroup_mma(update, k, state, is_async=True)
        else:
            result = value
            if DELTA_RULE:
                if READS_Q:  # whose wgmma still reads the operand
                    by_key = warpgroup_mma_wait(1, deps=[by_key])
                else:
                    by_key = warpgroup_mma_wait(0, deps=[by_key, operand])[0]
                residual = to_operand(result + by_key * by_col(factors, of_head, KEY), DTYPE, CHUNK)
                solved = issue_wgmma(residual, tile_of(inputs.inverses, of_head).permute((1, 0)))
            if READS_Q:
                by_query = warpgroup_mma_wait(1 if DELTA_RULE else 0, deps=[by_query, operand])[0]
                by_query *= by_col(factors, of_head, QUERY)
            if DELTA_RULE:
                result = warpgroup_mma_wait(0, deps=[solved, residual])[0]
            update = to_operand(result * by_col(factors, of_head, WRITE), DTYPE, BLOCK_K)
            if READS_Q:
                errors = to_operand(result, DTYPE, CHUNK)
                output = warpgroup_mma(errors, tile_of(inputs.scores, of_head).permute((1, 0)), by_query, is_async=True)
            pending = warpgroup_mma(update, k, state, is_async=True)
            if READS_Q:
                result = warpgroup_mma_wait(1, deps=[output, errors])[0]

        if len(out) > 0:
            buffer = out.smem.index(WG)
            write_to_smem(buffer, result, OTHER_STORES, True)
            store_ragged(out.desc, chunk.batch * out.per_batch + head, chunk.start, chunk.end, buffer, first_col)
        state = warpgroup_mma_wait(0, deps=[pending, update])[0]
        mark_empty(pipeline, step)
    if final_ptr is not None:
        ptrs = final_ptr + own.to(gl.int64) * (K * WIDTH) + (keys * WIDTH + cols)
        gl.store(ptrs, state, (cols < WIDTH) & (keys < K))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=_COUNTS)
def chunk_scan_sm90_kernel(
    first_ptr, initial_ptr, final_ptr, cu_seqlens_ptr, q_desc, q_per_batch, k_desc, k_per_batch, v_desc, v_per_batch,
    out_desc, out_per_batch, factors_desc, scores_desc, inverses_desc, states_desc, length, splits, heads, group,
    K: gl.constexpr, V: gl.constexpr, WIDTH: gl.constexpr, REVERSE: gl.constexpr, WARPGROUPS: gl.constexpr,
    STAGES: gl.constexpr, BYTES: gl.constexpr,
):  # fmt: skip
    """A consumer warpgroup keeps 64 columns of one head's state, transposed, in its accumulators for a whole piece.

    So the state and all that follows from it are the register operand of their next wgmma. They never pass through
    shared memory, and no warpgroup waits for another. One producer warp streams each chunk's tiles by TMA. Two
    consumers share them, and are either two blocks of one head, or two heads of one key head.

    `first_ptr` only tells `launch` the device.
    """
    BLOCKS: gl.constexpr = (WIDTH + BLOCK_V - 1) // BLOCK_V
    HEADS: gl.constexpr = WARPGROUPS if BLOCKS == 1 else 1
    own, block = gl.program_id(0) * WARPGROUPS // BLOCKS, gl.program_id(0) * WARPGROUPS % BLOCKS
    piece = piece_of(cu_seqlens_ptr, length, own // heads // splits, own // heads % splits, splits)
    at = ScanPosition(piece, own, block * BLOCK_V, heads, group)
    inputs = ScanInputs(
        buffered(q_desc, q_per_batch, STAGES),
        buffered(k_desc, k_per_batch, STAGES),
        buffered(v_desc, v_per_batch, STAGES * WARPGROUPS),
        buffered(factors_desc, heads, STAGES * HEADS),
        buffered(scores_desc, heads, STAGES * HEADS),
        buffered(inverses_desc, heads, STAGES * HEADS),
    )
    stores = buffered(out_desc, out_per_batch, WARPGROUPS), buffered(states_desc, heads, WARPGROUPS)
    pipeline = make_pipeline((), STAGES, 1, WARPGROUPS)
    if WARPGROUPS == 1:
        gl.warp_specialize(
            [
                (_consumer, (inputs, pipeline, at, stores, initial_ptr, final_ptr, 0, HEADS, REVERSE, K, V, WIDTH)),
                (_producer, (inputs, pipeline, at, HEADS, REVERSE, BYTES)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (inputs, pipeline, at, stores, initial_ptr, final_ptr, 0, HEADS, REVERSE, K, V, WIDTH)),
                (_consumer, (inputs, pipeline, at, stores, initial_ptr, final_ptr, 1, HEADS, REVERSE, K, V, WIDTH)),
                (_producer, (inputs, pipeline, at, HEADS, REVERSE, BYTES)),
            ],
            [4, 1],
            [232, 40],
        )


def warpgroups_for(scans: int, can_share: bool, sm_count: int) -> int:
    """Returns how many scans share a block. Alone on an SM, a scan has all its tensor cores."""
    return 2 if can_share and scans > sm_count else 1


def run_scan(given: Recurrence, prepared: Prepared, scan: Scan) -> None:
    (sequences, heads, key_width, value_width), device = given.state_shape, device_info(given.v)
    block_k, blocks = 64 if key_width <= 64 else 128, ceil_div(scan.width, BLOCK_V.value)
    scans, group = sequences * scan.splits * heads * blocks, heads // given.k.shape[2]
    warpgroups = warpgroups_for(scans, (group if blocks == 1 else blocks) % 2 == 0, device.sm_count)
    scores = prepared.scores if scan.reads_q else None
    matrices = [None if x is None else make_descriptor(x.flatten(0, 1), 64, 64) for x in (scores, prepared.inverses)]
    per_head = 4 * FACTOR_ROWS.value * CHUNK.value + 2 * 64 * 64 * sum(x is not None for x in matrices)
    stage_bytes = 128 * (block_k * (1 + scan.reads_q) + 64 * warpgroups) + per_head * (warpgroups if blocks == 1 else 1)
    store_bytes = 128 * warpgroups * (64 * (scan.out is not None) + block_k * (scan.states is not None))
    launch(
        chunk_scan_sm90_kernel, (scans // warpgroups,),
        prepared.factors, scan.initial, scan.final, given.cu_seqlens,
        *tokens_descriptor(given.q if scan.reads_q else None, block_k), *tokens_descriptor(given.k, block_k),
        *tokens_descriptor(scan.values, 64), *tokens_descriptor(scan.out, 64), vectors_descriptor(prepared.factors),
        *matrices, None if scan.states is None else make_descriptor(scan.states.flatten(0, 1), 64, block_k),
        given.v.shape[1], scan.splits, heads, group,
        K=key_width, V=value_width, WIDTH=scan.width, REVERSE=scan.reverse, WARPGROUPS=warpgroups, BYTES=stage_bytes,
        STAGES=min((device.shared_bytes - 2048 - store_bytes) // stage_bytes, 4),
        num_warps=4, maxnreg=168 if warpgroups == 2 else 248,
    )  # fmt: skip
