"""FlashAttention-3's backward, for Hopper: five matmuls when dq is fused, where the portable kernels take seven."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, sizes
from megawatt.ops.attention.kernel.backward import BackwardCall, partial_buffer, sum_partials
from megawatt.ops.attention.kernel.block_masks import FULL
from megawatt.ops.attention.kernel.masks import keep_set_bits
from megawatt.ops.attention.kernel.scores import score_ptrs, to_base_2
from megawatt.ops.attention.kernel.spans import MaskInfo, apply_span_mask, block_bounds, row_bounds, transpose_spans
from megawatt.ops.attention.kernel.statistics import per_query
from megawatt.ops.attention.sm90.dropout import drop, make_dropout
from megawatt.ops.attention.sm90.masks import ListedMask, list_of, listed_mask, load_words, slot_at, start_at
from megawatt.ops.attention.sm90.schedule import (
    TileScheduler,
    fetch_tile,
    field,
    load_record,
    make_tile_queue,
    next_iteration,
    receive_tile,
    store_record,
)
from megawatt.ops.attention.sm90.softcap import apply_softcap
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import hash_cols, hash_rows, keep_scale_of
from megawatt.tiles.hopper.pipeline import (
    UNSWIZZLED,
    SmemPipeline,
    barrier,
    make_pipeline,
    mark_empty,
    mark_ready,
    stage,
    wait_empty,
    wait_ready,
)
from megawatt.tiles.hopper.tma import (
    add_tile,
    alloc_tiles,
    as_matrix,
    load_ragged,
    make_descriptor,
    make_ragged_descriptor,
    store_tile,
    tma_addressable,
    tma_load,
)
from megawatt.tiles.hopper.wgmma import accumulator, accumulator_layout, issue_wgmma, operand_layout

BLOCK_M = gl.constexpr(64)
# Worth an eighth of the time at head_dim 64. In some variants, ptxas 12.8 to 13.0 overwrites an operand that a loop
# keeps in registers, so this is only for those whose machine code the compile tier has read.
_KV_IN_REGISTERS = gl.constexpr(triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9.")))


class QueryBuffers(NamedTuple):
    """The buffers that the producer fills for each block of queries."""

    q: gl.shared_memory_descriptor
    dout: gl.shared_memory_descriptor
    step: gl.shared_memory_descriptor  # a record: the head, the first query, and each warpgroup's slot in the mask
    lse: gl.shared_memory_descriptor
    delta: gl.shared_memory_descriptor
    lse_rest: tuple[gl.shared_memory_descriptor, ...]  # one buffer with a bias, and otherwise none


class DqBuffers(NamedTuple):
    """The path of a fused dq: ds from both consumers, then dq through shared memory to its fp32 accumulator."""

    ds_pipe: SmemPipeline
    desc: "tma.tensor_descriptor"
    smem: gl.shared_memory_descriptor


@gluon.jit
def _blocks_of(tile):
    return gl.cdiv(tile.end - tile.first, BLOCK_M)


@gluon.jit
def _first_step(tile, mask_info):
    """Returns the first (start, head offset) of a tile's loop, which descends the query blocks, each for all its heads.

    Neighbouring tiles should be at the same queries at the same time, or their dq falls out of L2. Causal tiles share
    their last query, and begin there. Sliding-window tiles begin at a multiple of their length, and wrap around.
    """
    blocks = gl.maximum(_blocks_of(tile), 1)
    _, first_key_end = row_bounds(mask_info, tile.batch, tile.start)
    is_sliding = first_key_end < tile.end
    back = gl.where(is_sliding, (tile.first // BLOCK_M) % blocks, 0)
    return tile.first + (blocks - 1 - back) * BLOCK_M, 0


@gluon.jit
def _next_step(tile, start, head_offset, tile_heads):
    below = gl.where(start == tile.first, start + (_blocks_of(tile) - 1) * BLOCK_M, start - BLOCK_M)
    next_start = gl.where(head_offset + 1 == tile_heads, below, start)
    return next_start, gl.where(head_offset + 1 == tile_heads, 0, head_offset + 1)


@gluon.jit
def _load_q_dout(sources, q_pipe, iteration, batch, step, end, heads, seqlen_q):
    q_desc, q_per_batch, dout_desc, dout_per_batch, statistics_ptr, delta_ptr, dropout = sources
    q_smem, dout_smem, step_smem, lse_smem, delta_smem, lse_rest_smem = q_pipe.buffers
    head, start, _upper_slot, _lower_slot = step
    BIASED: gl.constexpr = len(lse_rest_smem) > 0
    # Not through TMA, which would need `start` to be aligned.
    rows, batch_head = start + gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [1], [0])), batch * heads + head
    plane = 2 * batch_head if BIASED else batch_head
    lse = gl.load(per_query(statistics_ptr, plane, seqlen_q) + rows, rows < end, float("inf"))
    delta = gl.load(per_query(delta_ptr, batch_head, seqlen_q) + rows, rows < end, 0.0)
    if BIASED:  # a huge bias rounds log_sum away in the sum, so the blocks that have one also need what was lost
        row_max, log_sum = lse, gl.load(per_query(statistics_ptr, plane + 1, seqlen_q) + rows, rows < end, 0.0)
        lse = row_max + log_sum
        lse_rest = gl.where(lse == row_max, 0.0, row_max - lse) + log_sum
    wait_empty(q_pipe, iteration)
    ready = stage(q_pipe.ready, iteration)
    mbarrier.expect(ready, 2 * q_desc.block_type.nbytes)
    load_ragged(q_desc, batch * q_per_batch + head, start, end, ready, stage(q_smem, iteration))
    load_ragged(dout_desc, batch * dout_per_batch + head, start, end, ready, stage(dout_smem, iteration))
    store_record(stage(step_smem, iteration), step)
    stage(lse_smem, iteration).store(lse)
    stage(delta_smem, iteration).store(delta)
    if BIASED:
        stage(lse_rest_smem[0], iteration).store(lse_rest)
    if len(dropout) > 0:
        stage(dropout.hashes, iteration).store(hash_rows(dropout.seed, batch_head, rows))
    mark_ready(q_pipe, iteration)


@gluon.jit
def _producer(arguments):
    sources, k_desc, v_desc, pipelines, scheduler, mask_info, listed, tile_heads, heads, group_size = arguments
    tile_queue, kv_pipe, q_pipe = pipelines
    BLOCK_N: gl.constexpr = k_desc.block_type.shape[2]
    tile_iter, q_iter = 0, 0
    tile = fetch_tile(tile_queue, tile_iter, scheduler, mask_info, listed, BLOCK_N, BLOCK_M, False)
    while tile.batch >= 0:
        position, head_offset = _first_step(tile, mask_info)
        records = list_of(listed.block_lists, tile.batch, tile.head, tile.start // BLOCK_N)
        end = tile.end if len(records) == 0 else mask_info.num_cols
        for step in range(gl.maximum(_blocks_of(tile) * tile_heads, 1)):
            if tile.first < tile.end:
                head, start = tile.head * tile_heads + head_offset, start_at(records, position, tile, BLOCK_M)
                upper = slot_at(records, position, tile, BLOCK_M, 0)
                lower = slot_at(records, position, tile, BLOCK_M, 1)
                _load_q_dout(
                    sources, q_pipe, q_iter, tile.batch, (head, start, upper, lower), end, heads, mask_info.num_cols
                )
                position, head_offset = _next_step(tile, position, head_offset, tile_heads)
                q_iter += 1
            if step == 0:  # after the first queries, whose stage is free sooner
                coords = [tile.batch, tile.head * tile_heads // group_size, tile.start, 0]
                ready = kv_pipe.ready.index(0)
                wait_empty(kv_pipe, tile_iter)
                mbarrier.expect(ready, 2 * k_desc.block_type.nbytes)
                tma_load(k_desc, coords, ready, kv_pipe.buffers.index(0))
                tma_load(v_desc, coords, ready, kv_pipe.buffers.index(1))
        tile_iter += 1
        tile = fetch_tile(tile_queue, tile_iter, scheduler, mask_info, listed, BLOCK_N, BLOCK_M, False)


@gluon.jit
def _publish_ds(ds_pipe, iteration):
    fence_async_shared()  # another warpgroup's wgmma reads ds
    mark_ready(ds_pipe, iteration)


@gluon.jit
def _issue_dq(ds_pipe, iteration, keys, COL: gl.constexpr):
    """Issues 64 columns of dq = ds @ k, from the ds of both warpgroups."""
    wait_ready(ds_pipe, iteration)
    # [BLOCK_M, 128] @ [128, 64] -> [BLOCK_M, 64]
    return issue_wgmma(stage(ds_pipe.buffers, iteration).permute((1, 0)), keys.slice(COL, 64, dim=1))


@gluon.jit
def _add_dq(dq_buffers, iteration, coords, buffer, dq, PENDING: gl.constexpr):
    """Releases the ds that a tile of dq came from, and adds the tile to the accumulator in its order of columns."""
    mark_empty(dq_buffers.ds_pipe, iteration)
    dq = dq.reshape([64, 2, 4, 2, 4]).permute(0, 1, 3, 2, 4).reshape([64, 64])
    add_tile(dq_buffers.desc, coords, stage(dq_buffers.smem, buffer), dq, PENDING)


@gluon.jit
def _dq_consumer(dq_buffers, pipelines, mask_info, block_lists, tile_heads):
    """Runs a third warpgroup that computes dq, so that the other two never wait for it. It fits only at head_dim 64."""
    ds_pipe = dq_buffers.ds_pipe
    tile_queue, kv_pipe, _q_pipe = pipelines
    tile_iter, q_iter = 0, 0
    tile = receive_tile(tile_queue, tile_iter)
    while tile.batch >= 0:
        position, head_offset = _first_step(tile, mask_info)
        records = list_of(block_lists, tile.batch, tile.head, tile.start // 128)
        wait_ready(kv_pipe, tile_iter)
        for _ in range(_blocks_of(tile) * tile_heads):
            start = start_at(records, position, tile, BLOCK_M)
            dq = warpgroup_mma_wait(0, deps=[_issue_dq(ds_pipe, q_iter, as_matrix(kv_pipe.buffers.index(0)), 0)])
            coords = [tile.batch, tile.head * tile_heads + head_offset, start, 0]
            _add_dq(dq_buffers, q_iter, coords, q_iter, dq, 1)
            position, head_offset = _next_step(tile, position, head_offset, tile_heads)
            q_iter += 1
        barrier()
        mark_empty(kv_pipe, tile_iter)
        tile_iter += 1
        tile = receive_tile(tile_queue, tile_iter)
    tma.store_wait(0)


@gluon.jit
def _zero_unseen(buffer, mask_info, batch, key):
    """Zeroes the keys or values that no query sees. They may be NaN, and 0 * NaN is NaN."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    first, end = row_bounds(mask_info, batch, key + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))
    buffer.store(gl.where((first < end)[:, None], buffer.load(LAYOUT), 0.0).to(buffer.dtype))
    fence_async_shared()  # wgmma reads what these threads stored
    barrier()


@gluon.jit
def _probabilities(scores, factor, buffers, iteration, slot, key_bias):
    """Recomputes a block of p, transposed, from its scores."""
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    lse = stage(buffers.lse, iteration).load(PER_QUERY)[None, :]
    if len(key_bias) == 0:  # noqa: SIM114
        log_p = scores * factor - lse
    elif slot == FULL:
        log_p = scores * factor - lse
    else:
        log_p = (scores * factor + key_bias[0][:, None]) - lse
        if len(buffers.lse_rest) > 0:
            log_p -= stage(buffers.lse_rest[0], iteration).load(PER_QUERY)[None, :]
    return gl.exp2(log_p)


@gluon.jit
def _consumer(arguments, WG: gl.constexpr, FUSED: gl.constexpr):
    """Runs consumer warpgroup WG, which computes dk and dv for 64 keys of each work tile."""
    outputs, dq_buffers, pipelines, mask_info, listed, tile_heads, scale, softcap, dropout = arguments
    dk_desc, dv_desc, out_smem, splits = outputs
    tile_queue, kv_pipe, q_pipe = pipelines
    q_smem, dout_smem, step_smem, _lse_smem, delta_smem, _lse_rest_smem = q_pipe.buffers
    DTYPE: gl.constexpr = q_smem.dtype
    D: gl.constexpr = q_smem.shape[-1]
    PER_KEY: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_M))
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator_layout(BLOCK_M))
    # At head_dim 256, one gradient of 64 keys fills a warpgroup's registers, so the two share their keys.
    ROW: gl.constexpr = 0 if D == 256 else 64 * WG
    COMPUTES_DV: gl.constexpr = D < 256 or WG == 0
    COMPUTES_DK: gl.constexpr = D < 256 or WG == 1
    COMPUTES_DQ: gl.constexpr = FUSED and D == 128
    IS_PLAIN: gl.constexpr = softcap is None and len(dropout) == 0
    # With dq a step behind, neither warpgroup waits for the other's ds, and dv can start before ds is known. That gains
    # 3% on an H200 with a block mask, but leaves no registers for a softcap or dropout.
    LAG: gl.constexpr = 1 if COMPUTES_DQ and IS_PLAIN else 0
    IS_CHECKED: gl.constexpr = _KV_IN_REGISTERS and IS_PLAIN and (splits is None or listed.block_lists is None)
    KV_IN_REGISTERS: gl.constexpr = IS_CHECKED and FUSED and D == 64
    tile_iter, q_iter = 0, 0
    tile = receive_tile(tile_queue, tile_iter)
    while tile.batch >= 0:
        key, seqlen_k = tile.start + ROW, mask_info.num_rows
        any_first, any_end, all_first, all_end = block_bounds(mask_info, tile.batch, key, 64)
        k = as_matrix(kv_pipe.buffers.index(0)).slice(ROW, 64)
        v = as_matrix(kv_pipe.buffers.index(1)).slice(ROW, 64)
        wait_ready(kv_pipe, tile_iter)
        if (any_first >= all_end) | (all_first >= any_end):  # the first or the last key is unseen
            _zero_unseen(k, mask_info, tile.batch, key)
            _zero_unseen(v, mask_info, tile.batch, key)
        if KV_IN_REGISTERS:
            k, v = k.load(operand_layout(BLOCK_M)), v.load(operand_layout(BLOCK_M))
        own_keys = key + gl.arange(0, 64, PER_KEY)
        first, end = row_bounds(mask_info, tile.batch, own_keys)
        # Keys past the edge must be masked too, or their p would reach dq.
        end, all_end = gl.where(own_keys < seqlen_k, end, 0), gl.where(key + 64 <= seqlen_k, all_end, 0)
        dk, dv = accumulator(D), accumulator(D)
        key_bias = ()
        if listed.key_bias is not None:
            key_bias = (gl.load(score_ptrs(listed.key_bias, tile.batch, tile.head * tile_heads, 0, own_keys)),)  # type: ignore[assignment]
        last_head, last_start = 0, 0
        if len(dropout) > 0:
            key_hashes = hash_cols(dropout.seed, own_keys)[:, None]

        for step in range(_blocks_of(tile) * tile_heads):
            q, dout = as_matrix(stage(q_smem, q_iter)), as_matrix(stage(dout_smem, q_iter))
            own_k, own_v = k, v
            if D > 64:
                zero = step >> 30  # unknown to the compiler, which would hoist 24 wgmma descriptors and spill them
                keys, values = as_matrix(kv_pipe.buffers.index(zero)), as_matrix(kv_pipe.buffers.index(zero + 1))
                own_k, own_v = keys.slice(ROW, 64), values.slice(ROW, 64)
            wait_ready(q_pipe, q_iter)
            qk = issue_wgmma(own_k, q.permute((1, 0)))  # [64, D] @ [D, BLOCK_M] -> [64, BLOCK_M]
            if COMPUTES_DK:
                dp = issue_wgmma(own_v, dout.permute((1, 0)))  # [64, D] @ [D, BLOCK_M] -> [64, BLOCK_M]
            record = load_record(stage(step_smem, q_iter))
            head, start, slot = field(record, 0), field(record, 1), field(record, 2 + WG)
            scores = apply_softcap(warpgroup_mma_wait(1 if COMPUTES_DK else 0, deps=[qk]), scale, softcap, DTYPE)
            p = _probabilities(scores, to_base_2(scale, softcap), q_pipe.buffers, q_iter, slot, key_bias)
            p_dsoftcap = p if softcap is None else p * (1.0 - scores * scores)
            offsets = gl.arange(0, BLOCK_M, PER_QUERY)
            p = apply_span_mask(p, offsets, start, first, end, all_first, all_end, 0.0)
            if listed.block_bits is not None:
                if slot != FULL:
                    p = keep_set_bits(p, offsets, load_words(listed.block_bits, slot, own_keys, start, BLOCK_M), 0.0)
            p_dsoftcap = p if softcap is None else gl.where(p == 0.0, 0.0, p_dsoftcap)
            keep = 1.0
            if len(dropout) > 0:
                query_hashes = stage(dropout.hashes, q_iter).load(PER_QUERY)[None, :]
                keep = drop(keep_scale_of(dropout.rate), query_hashes, key_hashes, dropout.rate)
            p = gl.convert_layout((p * keep).to(DTYPE), operand_layout(D))
            if LAG:
                dv_mma = warpgroup_mma(p, dout, dv, is_async=True)  # [64, BLOCK_M] @ [BLOCK_M, D] -> [64, D]
            if COMPUTES_DK:
                dp = warpgroup_mma_wait(LAG, deps=[dp]) * keep
                ds = (p_dsoftcap * (dp - stage(delta_smem, q_iter).load(PER_QUERY)[None, :])).to(DTYPE)
                if FUSED:
                    wait_empty(dq_buffers.ds_pipe, q_iter)
                    stage(dq_buffers.ds_pipe.buffers, q_iter).slice(ROW, 64).store(ds)
                ds = gl.convert_layout(ds, operand_layout(D))
            if COMPUTES_DV and not LAG:
                dv_mma = warpgroup_mma(p, dout, dv, is_async=True)  # [64, BLOCK_M] @ [BLOCK_M, D] -> [64, D]
            if COMPUTES_DQ:
                _publish_ds(dq_buffers.ds_pipe, q_iter)
                # With a lag, the first step's dq is dropped and computed again: a branch would serialise the wgmmas.
                dq_mma = _issue_dq(dq_buffers.ds_pipe, q_iter - gl.minimum(step, LAG), keys, ROW)
            if COMPUTES_DK:
                dk_mma = warpgroup_mma(ds, q, dk, is_async=True)  # [64, BLOCK_M] @ [BLOCK_M, D] -> [64, D]
            if COMPUTES_DQ:
                dq = warpgroup_mma_wait(1, deps=[dq_mma])
                if not LAG:
                    _add_dq(dq_buffers, q_iter, [tile.batch, head, start, ROW], WG, dq, 0)
                elif step > 0:
                    _add_dq(dq_buffers, q_iter - 1, [tile.batch, last_head, last_start, ROW], WG, dq, 0)
                last_head, last_start = head, start
            elif FUSED:
                _publish_ds(dq_buffers.ds_pipe, q_iter)
            if COMPUTES_DV:
                dv = warpgroup_mma_wait(0, deps=[dv_mma, p])[0]
            if COMPUTES_DK:
                dk = warpgroup_mma_wait(0, deps=[dk_mma, ds])[0]
            mark_empty(q_pipe, q_iter)
            q_iter = next_iteration(q_iter)

        if LAG:
            if tile.first < tile.end:
                last_mma = _issue_dq(dq_buffers.ds_pipe, q_iter - 1, as_matrix(kv_pipe.buffers.index(0)), ROW)
                last_dq = warpgroup_mma_wait(0, deps=[last_mma])
                _add_dq(dq_buffers, q_iter - 1, [tile.batch, last_head, last_start, ROW], WG, last_dq, 0)
        barrier()
        mark_empty(kv_pipe, tile_iter)
        plane = tile.head if splits is None else tile.head * splits + tile.split
        if COMPUTES_DK:
            store_tile(dk_desc, tile.batch, plane, key, out_smem.index(WG), dk * scale)
        if COMPUTES_DV:
            store_tile(dv_desc, tile.batch, plane, key, out_smem.index(WG), dv)
        tile_iter += 1
        tile = receive_tile(tile_queue, tile_iter)
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=["dout_per_batch", "q_per_batch", "batch_heads", "l2_heads", "tile_heads", "splits", *SIZES]
)
def attention_backward_sm90_kernel(
    counter_ptr, statistics_ptr, delta_ptr, dq_desc, dk_desc, dv_desc, dout_desc, dout_per_batch, q_desc, q_per_batch,
    k_desc, v_desc, scale, softcap, seed_ptr, rate, block_lists, block_bits, key_bias,
    batch_heads, l2_heads, tile_heads, splits,
    spans_ptr, heads, group_size, stride_spans, seqlen_q, seqlen_k, first_offset, end_offset,
    STAGES: gl.constexpr, BIASED: gl.constexpr,
):  # fmt: skip
    """FlashAttention-3's backward: persistent and warp-specialised.

    A work tile is a block of keys, whose k and v stay in shared memory, and `tile_heads` of their query heads. One
    producer warp schedules the tiles, and streams q, dout, the log-sum-exp and delta through a pipeline. Two consumer
    warpgroups keep dk and dv in registers. They compute the scores transposed, so that p and ds are the A operands of
    the dv and dk matmuls as they are. Where the keys are too few to fill the GPU, `splits` tiles share their queries.

    Given `dq_desc`, they also pass ds on through shared memory for dq = ds @ k, which they compute at head_dim 128 and
    a third warpgroup computes at 64. TMA adds dq to an fp32 accumulator in global memory, in no fixed order.
    """
    FUSED: gl.constexpr = dq_desc is not None
    HAS_DQ_WG: gl.constexpr = FUSED and k_desc.block_type.shape[3] == 64
    tile_queue, kv_pipe = make_tile_queue(2 + HAS_DQ_WG), make_pipeline(alloc_tiles(k_desc, 2), 1, 1, 2 + HAS_DQ_WG)
    query_buffers = QueryBuffers(
        alloc_tiles(q_desc, STAGES),
        alloc_tiles(dout_desc, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], UNSWIZZLED),
        (gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], UNSWIZZLED),) if BIASED else (),
    )
    pipelines = (tile_queue, kv_pipe, make_pipeline(query_buffers, STAGES, 2, 2))
    if FUSED:
        ds_smem = gl.allocate_shared_memory(q_desc.dtype, [2, 128, BLOCK_M], gl.NVMMASharedLayout(128, 16, 2))
        dq_buffers = DqBuffers(make_pipeline(ds_smem, 2, 2, 1 if HAS_DQ_WG else 2), dq_desc, alloc_tiles(dq_desc, 2))
    else:
        dq_buffers = ()  # type: ignore[assignment]
    dropout = make_dropout(seed_ptr, rate, STAGES, BLOCK_M)
    sources = (q_desc, q_per_batch, dout_desc, dout_per_batch, statistics_ptr, delta_ptr, dropout)
    outputs = (dk_desc, dv_desc, alloc_tiles(dk_desc, 2), splits)
    mask_info = MaskInfo(spans_ptr, stride_spans, seqlen_k, seqlen_q, 1 - end_offset, 1 - first_offset)
    scheduler = TileScheduler(counter_ptr, batch_heads, l2_heads, heads // tile_heads, splits)
    listed, scale = ListedMask(block_lists, block_bits, key_bias), scale.to(gl.float32)
    arguments = (outputs, dq_buffers, pipelines, mask_info, listed, tile_heads, scale, softcap, dropout)
    to_load = (sources, k_desc, v_desc, pipelines, scheduler, mask_info, listed, tile_heads, heads, group_size)
    if HAS_DQ_WG:
        gl.warp_specialize(
            [
                (_consumer, (arguments, 0, FUSED)),
                (_consumer, (arguments, 1, FUSED)),
                (_dq_consumer, (dq_buffers, pipelines, mask_info, block_lists, tile_heads)),
                (_producer, (to_load,)),
            ],
            [4, 4, 1],
            [208, 72, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (arguments, 0, FUSED)),
                (_consumer, (arguments, 1, FUSED)),
                (_producer, (to_load,)),
            ],
            [4, 1],
            [240, 24],
        )


def backward(call: BackwardCall, delta: Tensor, dq_accum: Tensor | None, dk: Tensor, dv: Tensor) -> None:
    """Fills dk and dv, and adds dq to its fp32 accumulator if there is one."""
    operands, options = call.operands, call.options
    q, k, v, dout = map(tma_addressable, (operands.q, operands.k, operands.v, call.dout))
    head_dim = max(configs.padded_head_dim(q), configs.padded_head_dim(v))
    block, fused = 64 if head_dim == 256 else 128, dq_accum is not None
    by_head = any(x is not None and x.shape[1] > 1 and x.stride(1) != 0 for x in (operands.bias, operands.mask))
    tile_heads = 1 if by_head else configs.heads_per_tile(operands, ceil_div(k.shape[2], block))
    batch_heads = q.shape[0] * q.shape[1] // tile_heads
    tiles = batch_heads * ceil_div(k.shape[2], block)
    splits = configs.query_splits(operands, options, tiles, tile_heads)
    partials = [partial_buffer(x, q.shape[1] // tile_heads * splits) for x in (dk, dv)]
    launch(
        attention_backward_sm90_kernel, (min(tiles * splits, device_info(q).sm_count),),
        q.new_zeros(1, dtype=torch.int32), call.statistics, delta,
        None if dq_accum is None else make_descriptor(dq_accum, 64, 64),
        *(make_descriptor(partial, 64, min(head_dim, 128)) for partial in partials),
        *make_ragged_descriptor(dout, BLOCK_M.value, head_dim), *make_ragged_descriptor(q, BLOCK_M.value, head_dim),
        make_descriptor(k, block, head_dim), make_descriptor(v, block, head_dim),
        options.scale, options.softcap, operands.seed, options.dropout,
        *listed_mask(operands, True, tile_rows=block, step=BLOCK_M.value, tile_heads=tile_heads),
        batch_heads, configs.heads_in_l2(operands, q.shape[1] // tile_heads), tile_heads,
        splits if splits > 1 else None,
        *sizes(operands, options, transpose_spans(operands.spans, k.shape[2])),
        STAGES=4 if head_dim == 64 else 2 if fused or head_dim == 256 else 3, BIASED=operands.bias is not None,
        num_warps=4, maxnreg=128 if fused and head_dim == 64 else 168,
    )  # fmt: skip
    sum_partials(partials, (dk, dv))
