"""The scans on Hopper, warp-specialised. They compute what those of scan.py do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megawatt.ops.recurrence.kernel.chunks import CHUNK, piece_of
from megawatt.ops.recurrence.kernel.prepare import CARRY, FACTOR_ROWS, KEY, QUERY, WRITE, Prepared
from megawatt.ops.recurrence.kernel.scan import Scan
from megawatt.ops.recurrence.options import Recurrence
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.hopper.pipeline import make_pipeline, mark_empty, stage, wait_empty, wait_ready
from megawatt.tiles.hopper.tma import (
    alloc_tiles,
    as_matrix,
    load_ragged,
    make_descriptor,
    make_ragged_descriptor,
    store_ragged,
    tma_addressable,
    tma_load,
    tma_store,
    write_to_smem,
)
from megawatt.tiles.hopper.wgmma import accumulator_layout, issue_wgmma, operand_layout

_BLOCK_V = gl.constexpr(64)
_PER_TOKEN = gl.constexpr(gl.SliceLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])))


class Buffered(NamedTuple):
    """A tensor and its tiles in shared memory. One that a scan does not use is () instead."""

    desc: "tma.tensor_descriptor"
    smem: gl.shared_memory_descriptor
    per_batch: Any  # from `make_ragged_descriptor`


class ScanInputs(NamedTuple):
    q: Buffered
    k: Buffered
    v: Buffered
    factors: Buffered
    scores: Buffered
    inverses: Buffered


class ScanPosition(NamedTuple):
    """What a block's first warpgroup owns."""

    piece: Any
    own: gl.tensor  # its piece times the number of heads, plus its head
    first_col: gl.tensor
    heads: gl.tensor
    group: gl.tensor


@gluon.jit
def _buffered(desc, per_batch, COUNT: gl.constexpr):
    if desc is None:
        return ()
    else:
        return Buffered(desc, alloc_tiles(desc, COUNT), per_batch)


@gluon.jit
def _chunk_at(position, step, head, REVERSE: gl.constexpr):
    """Returns a step's first token, and its index into the tensors [slots, H, ...]."""
    piece = position.piece
    at = piece.chunks - 1 - step if REVERSE else step
    return piece.start + at * CHUNK, (piece.slot + at) * position.heads + head


@gluon.jit
def _producer(
    inputs,
    pipeline,
    position,
    HEADS: gl.constexpr,
    WARPGROUPS: gl.constexpr,
    REVERSE: gl.constexpr,
    BYTES: gl.constexpr,
):
    piece, first_head = position.piece, position.own % position.heads
    q, k, values, factors, scores, inverses = inputs
    for step in range(piece.chunks):
        start, index = _chunk_at(position, step, first_head, REVERSE)
        ready, key_head = stage(pipeline.ready, step), first_head // position.group
        wait_empty(pipeline, step)
        mbarrier.expect(ready, BYTES)
        load_ragged(k.desc, piece.batch * k.per_batch + key_head, start, piece.end, ready, stage(k.smem, step))
        if len(q) > 0:
            load_ragged(q.desc, piece.batch * q.per_batch + key_head, start, piece.end, ready, stage(q.smem, step))
        for each in gl.static_range(WARPGROUPS):
            head = piece.batch * values.per_batch + first_head + each % HEADS
            buffer, col = stage(values.smem, step * WARPGROUPS + each), position.first_col + each // HEADS * _BLOCK_V
            load_ragged(values.desc, head, start, piece.end, ready, buffer, col)
        for each in gl.static_range(HEADS):
            tma_load(factors.desc, [index + each, 0], ready, stage(factors.smem, step * HEADS + each))
            if len(scores) > 0:
                tma_load(scores.desc, [index + each, 0, 0], ready, stage(scores.smem, step * HEADS + each))
            if len(inverses) > 0:
                tma_load(inverses.desc, [index + each, 0, 0], ready, stage(inverses.smem, step * HEADS + each))


@gluon.jit
def _tile(source, iteration):
    return as_matrix(stage(source.smem, iteration))


@gluon.jit
def _per_token(factors, ROW: gl.constexpr):
    return factors.slice(ROW * CHUNK, CHUNK).load(_PER_TOKEN)[None, :]


@gluon.jit
def _operand(tile, DTYPE: gl.constexpr, COLS: gl.constexpr):
    return gl.convert_layout(tile.to(DTYPE), operand_layout(COLS), assert_trivial=True)


@gluon.jit
def _consumer(
    inputs, pipeline, position, out, states, initial_ptr, final_ptr,
    WG: gl.constexpr, HEADS: gl.constexpr, REVERSE: gl.constexpr, K: gl.constexpr, V: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = inputs.k.smem.dtype
    BLOCK_K: gl.constexpr = inputs.k.smem.shape[-1]
    WARPGROUPS: gl.constexpr = inputs.v.smem.shape[0] // inputs.k.smem.shape[0]
    STATE: gl.constexpr = accumulator_layout(BLOCK_K)
    DELTA_RULE: gl.constexpr = len(inputs.inverses) > 0
    READS_Q: gl.constexpr = len(inputs.q) > 0
    OTHER_STORES: gl.constexpr = 1 if len(out) > 0 and len(states) > 0 else 0
    piece, own, first_col = position.piece, position.own + WG % HEADS, position.first_col + WG // HEADS * _BLOCK_V
    head, cols = own % position.heads, first_col + gl.arange(0, _BLOCK_V, gl.SliceLayout(1, STATE))[:, None]
    keys = gl.arange(0, BLOCK_K, gl.SliceLayout(0, STATE))[None, :]
    if initial_ptr is None:
        state = gl.where((cols - V == keys) & (keys < K), 1.0, 0.0)
    else:
        ptrs = initial_ptr + own.to(gl.int64) * (K * V) + (keys * V + cols)
        state = gl.load(ptrs, (cols < V) & (keys < K), 0.0).to(gl.float32)

    # A wgmma with the state is [BLOCK_V, BLOCK_K] @ [BLOCK_K, CHUNK], one into it [BLOCK_V, CHUNK] @ [CHUNK, BLOCK_K],
    # and any other [BLOCK_V, CHUNK] @ [CHUNK, CHUNK]. Whatever the next state does not wait for runs beside a wgmma.
    for step in range(piece.chunks):
        start, index = _chunk_at(position, step, head, REVERSE)
        of_head, k = step * HEADS + WG % HEADS, _tile(inputs.k, step)
        factors = stage(inputs.factors.smem, of_head).reshape([FACTOR_ROWS * CHUNK])
        rounded = state.to(DTYPE)
        operand = _operand(rounded, DTYPE, CHUNK)
        wait_ready(pipeline, step)
        state *= factors.slice(CARRY * CHUNK, CHUNK).load(gl.SliceLayout(1, STATE))[:, None]
        value_smem = _tile(inputs.v, step * WARPGROUPS + WG).permute((1, 0))
        value = value_smem.load(accumulator_layout(CHUNK)).to(gl.float32)
        if REVERSE or DELTA_RULE:
            by_key = issue_wgmma(operand, k.permute((1, 0)))
        if REVERSE:
            by_query = issue_wgmma(value_smem, _tile(inputs.scores, of_head))
        elif READS_Q:
            by_query = issue_wgmma(operand, _tile(inputs.q, step).permute((1, 0)))
        if len(states) > 0:
            write_to_smem(states.smem.index(WG), rounded, OTHER_STORES)
            tma_store(states.desc, [index, first_col, 0], states.smem.index(WG))

        if REVERSE:
            update = _operand(value * _per_token(factors, QUERY), DTYPE, BLOCK_K)
            pending = warpgroup_mma(update, _tile(inputs.q, step), state, is_async=True)
            by_key, by_query = warpgroup_mma_wait(1, deps=[by_key, by_query, operand])[:2]
            result = by_key * _per_token(factors, WRITE) + by_query
            if DELTA_RULE:
                operand = _operand(result, DTYPE, CHUNK)
                solved = issue_wgmma(operand, _tile(inputs.inverses, of_head))
                result, state = warpgroup_mma_wait(0, deps=[solved, pending, operand, update])[:2]
                update = _operand(result * _per_token(factors, KEY), DTYPE, BLOCK_K)
                pending = warpgroup_mma(update, k, state, is_async=True)
        else:
            result = value
            if DELTA_RULE:
                if READS_Q:  # whose wgmma still reads the operand
                    by_key = warpgroup_mma_wait(1, deps=[by_key])
                else:
                    by_key = warpgroup_mma_wait(0, deps=[by_key, operand])[0]
                result += by_key * _per_token(factors, KEY)
                residual = _operand(result, DTYPE, CHUNK)
                solved = issue_wgmma(residual, _tile(inputs.inverses, of_head).permute((1, 0)))
            if READS_Q:
                by_query = warpgroup_mma_wait(1 if DELTA_RULE else 0, deps=[by_query, operand])[0]
                by_query *= _per_token(factors, QUERY)
            if DELTA_RULE:
                result = warpgroup_mma_wait(0, deps=[solved, residual])[0]
            update = _operand(result * _per_token(factors, WRITE), DTYPE, BLOCK_K)
            if READS_Q:
                errors = _operand(result, DTYPE, CHUNK)
                output = warpgroup_mma(errors, _tile(inputs.scores, of_head).permute((1, 0)), by_query, is_async=True)
            pending = warpgroup_mma(update, k, state, is_async=True)
            if READS_Q:
                result = warpgroup_mma_wait(1, deps=[output, errors])[0]

        if len(out) > 0:
            write_to_smem(out.smem.index(WG), result, OTHER_STORES, True)
            store_ragged(out.desc, piece.batch * out.per_batch + head, start, piece.end, out.smem.index(WG), first_col)
        state = warpgroup_mma_wait(0, deps=[pending, update])[0]
        mark_empty(pipeline, step)
    if final_ptr is not None:
        gl.store(final_ptr + own.to(gl.int64) * (K * WIDTH) + (keys * WIDTH + cols), state, (cols < WIDTH) & (keys < K))
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "q_per_batch",
        "k_per_batch",
        "values_per_batch",
        "out_per_batch",
        "length",
        "splits",
        "heads",
        "group",
    ]
)
def chunk_scan_sm90_kernel(
    first_ptr, initial_ptr, final_ptr, cu_seqlens_ptr, q_desc, q_per_batch, k_desc, k_per_batch, values_desc,
    values_per_batch, out_desc, out_per_batch, factors_desc, scores_desc, inverses_desc, states_desc,
    length, splits, heads, group,
    K: gl.constexpr, V: gl.constexpr, WIDTH: gl.constexpr, REVERSE: gl.constexpr, WARPGROUPS: gl.constexpr,
    STAGES: gl.constexpr, BYTES: gl.constexpr,
):  # fmt: skip
    """A consumer warpgroup keeps 64 columns of one head's state, transposed, in its accumulators for a whole piece.

    So the state and all that follows from it are the register operand of their next wgmma. They never pass through
    shared memory, and no warpgroup waits for another. One producer warp streams each chunk's tiles by TMA. Two
    consumers share them, and are either two blocks of one head, or two heads of one key head.

    `first_ptr` only tells `launch` the device.
    """
    BLOCKS: gl.constexpr = (WIDTH + _BLOCK_V - 1) // _BLOCK_V
    HEADS: gl.constexpr = WARPGROUPS if BLOCKS == 1 else 1
    own, block = gl.program_id(0) * WARPGROUPS // BLOCKS, gl.program_id(0) * WARPGROUPS % BLOCKS
    piece = piece_of(cu_seqlens_ptr, length, own // heads // splits, own // heads % splits, splits)
    position = ScanPosition(piece, own, block * _BLOCK_V, heads, group)
    inputs = ScanInputs(
        _buffered(q_desc, q_per_batch, STAGES),
        _buffered(k_desc, k_per_batch, STAGES),
        _buffered(values_desc, values_per_batch, STAGES * WARPGROUPS),
        _buffered(factors_desc, heads, STAGES * HEADS),
        _buffered(scores_desc, heads, STAGES * HEADS),
        _buffered(inverses_desc, heads, STAGES * HEADS),
    )
    out, states = _buffered(out_desc, out_per_batch, WARPGROUPS), _buffered(states_desc, heads, WARPGROUPS)
    pipeline = make_pipeline((), STAGES, 1, WARPGROUPS)
    if WARPGROUPS == 1:
        gl.warp_specialize(
            [
                (
                    _consumer,
                    (inputs, pipeline, position, out, states, initial_ptr, final_ptr, 0, HEADS, REVERSE, K, V, WIDTH),
                ),
                (_producer, (inputs, pipeline, position, HEADS, WARPGROUPS, REVERSE, BYTES)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consumer,
                    (inputs, pipeline, position, out, states, initial_ptr, final_ptr, 0, HEADS, REVERSE, K, V, WIDTH),
                ),
                (
                    _consumer,
                    (inputs, pipeline, position, out, states, initial_ptr, final_ptr, 1, HEADS, REVERSE, K, V, WIDTH),
                ),
                (_producer, (inputs, pipeline, position, HEADS, WARPGROUPS, REVERSE, BYTES)),
            ],
            [4, 1],
            [232, 40],
        )


def warpgroups_for(scans: int, can_share: bool, sm_count: int) -> int:
    """Returns how many scans share a block. Alone on an SM, a scan has all its tensor cores."""
    return 2 if can_share and scans > sm_count else 1


def run_scan(given: Recurrence, prepared: Prepared, scan: Scan) -> None:
    (sequences, heads, key_width, value_width), device = given.state_shape, device_info(given.v)
    block_k, blocks, group = (
        64 if key_width <= 64 else 128,
        ceil_div(scan.width, _BLOCK_V.value),
        heads // given.k.shape[2],
    )
    scans = sequences * scan.splits * heads * blocks
    warpgroups = warpgroups_for(scans, (group if blocks == 1 else blocks) % 2 == 0, device.sm_count)
    scores = prepared.scores if scan.reads_q else None
    matrices = [None if x is None else make_descriptor(x.flatten(0, 1), 64, 64) for x in (scores, prepared.inverses)]
    per_head = 4 * FACTOR_ROWS.value * CHUNK.value + 2 * 64 * 64 * sum(x is not None for x in matrices)
    stage_bytes = 128 * (block_k * (1 + scan.reads_q) + 64 * warpgroups) + per_head * (warpgroups if blocks == 1 else 1)
    store_bytes = 128 * warpgroups * (64 * (scan.out is not None) + block_k * (scan.states is not None))
    launch(
        chunk_scan_sm90_kernel, (scans // warpgroups,),
        prepared.factors, scan.initial, scan.final, given.cu_seqlens,
        *_by_token(given.q if scan.reads_q else None, block_k), *_by_token(given.k, block_k),
        *_by_token(scan.values, 64), *_by_token(scan.out, 64), _factors_descriptor(prepared.factors), *matrices,
        None if scan.states is None else make_descriptor(scan.states.flatten(0, 1), 64, block_k),
        given.v.shape[1], scan.splits, heads, group,
        K=key_width, V=value_width, WIDTH=scan.width, REVERSE=scan.reverse, WARPGROUPS=warpgroups, BYTES=stage_bytes,
        STAGES=min((device.shared_bytes - 2048 - store_bytes) // stage_bytes, 4),
        num_warps=4, maxnreg=168 if warpgroups == 2 else 248,
    )  # fmt: skip


def _by_token(x: Tensor | None, cols: int) -> tuple[TensorDescriptor | None, int]:
    return (None, 0) if x is None else make_ragged_descriptor(tma_addressable(x.transpose(1, 2)), CHUNK.value, cols)


def _factors_descriptor(factors: Tensor) -> TensorDescriptor:
    rows = factors.flatten(0, 1).flatten(1)
    layout = gl.NVMMASharedLayout(0, torch.finfo(rows.dtype).bits, 2)
    return TensorDescriptor(rows, rows.shape, rows.stride(), [1, rows.shape[1]], layout)
