"""FlashAttention-3's forward, for Hopper."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, AttentionResults, sizes
from megawatt.ops.attention.kernel.block_masks import FULL
from megawatt.ops.attention.kernel.masks import keep_set_bits
from megawatt.ops.attention.kernel.scores import score_ptrs, to_base_2
from megawatt.ops.attention.kernel.spans import MaskInfo, apply_span_mask, block_bounds, row_bounds
from megawatt.ops.attention.kernel.statistics import finalize_softmax
from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions, Operands
from megawatt.ops.attention.sm90.dropout import drop, make_dropout
from megawatt.ops.attention.sm90.masks import ListedMask, list_of, listed_mask, load_words, slot_at, start_at
from megawatt.ops.attention.sm90.producer import num_kv_blocks, producer
from megawatt.ops.attention.sm90.schedule import TileScheduler, make_tile_queue, receive_tile
from megawatt.ops.attention.sm90.softcap import apply_softcap
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import hash_rows, keep_scale_of
from megawatt.tiles.hopper.pipeline import (
    barrier,
    make_pipeline,
    mark_empty,
    pingpong_signal,
    pingpong_wait,
    stage,
    wait_ready,
)
from megawatt.tiles.hopper.tma import (
    alloc_tiles,
    as_matrix,
    make_descriptor,
    make_ragged_descriptor,
    store_tile,
    tma_addressable,
)
from megawatt.tiles.hopper.wgmma import (
    accumulator,
    accumulator_layout,
    as_operand,
    as_rows_of,
    issue_wgmma,
    pack_pairs,
    scale_rows,
    thread_sums,
)
from megawatt.tiles.softmax import LOWEST

# Conditional rescaling: row_max may lag this far, in base 2, so that the output is seldom rescaled. 2^8 fits in fp16.
_RESCALE_THRESHOLD = gl.constexpr(8.0)


@gluon.jit
def _parts(desc, rest_desc):
    """Returns the one or two descriptors that cover head_dim, since a tile's width is a power of two."""
    if rest_desc is None:
        return (desc,)
    else:
        return desc, rest_desc


@gluon.jit
def _skip_blocks(k_pipe, v_pipe, iteration, count):
    """Releases `count` stages whose keys only the other warpgroups see, and returns the next iteration."""
    for skipped in range(iteration, iteration + count):
        wait_ready(k_pipe, skipped)
        wait_ready(v_pipe, skipped)
        barrier()  # a warp that came late would wait for a phase that is gone
        mark_empty(k_pipe, skipped)
        mark_empty(v_pipe, skipped)
    return iteration + count


@gluon.jit
def _issue_qk(q, k_pipe, iteration):
    """Issues q @ kᵀ, summed over the one or two parts of the head."""
    k = [as_matrix(stage(part, iteration)).permute((1, 0)) for part in k_pipe.buffers]
    mma = issue_wgmma(q[0], k[0])  # [64, D] @ [D, BLOCK_N] -> [64, BLOCK_N]
    if len(k) == 2:
        mma = warpgroup_mma(q[1], k[1], mma, is_async=True)  # the same, over the rest of D
    return mma


@gluon.jit
def _issue_pv(p_packed, v_pipe, iteration, acc):
    """Issues acc += p @ v for each part of the head. Returns the wgmmas, then the operands that must stay live."""
    p, mmas = [as_operand(p_packed, part.dtype, part.shape[-1]) for part in v_pipe.buffers], ()
    for i in gl.static_range(len(acc)):
        v = as_matrix(stage(v_pipe.buffers[i], iteration))
        # [64, BLOCK_N] @ [BLOCK_N, DV] -> [64, DV]
        mmas += (warpgroup_mma(p[i], v, acc[i], is_async=True),)  # type: ignore[assignment]
    return mmas + p  # type: ignore[operator]


@gluon.jit
def _wait_pv(mmas):
    return warpgroup_mma_wait(0, deps=mmas)[: len(mmas) // 2]


@gluon.jit
def _block_at(records, tile, block, BLOCK_N: gl.constexpr, WG: gl.constexpr):
    """Returns the first key and the slot of a tile's `block`-th block."""
    position = tile.first + block * BLOCK_N
    return start_at(records, position, tile, BLOCK_N), slot_at(records, position, tile, BLOCK_N, WG)


@gluon.jit
def _advance(listed, records, tile, block, ahead, rows, BLOCK_N: gl.constexpr, WG: gl.constexpr):
    """Returns a block's (start, slot, bits), and the next one's `_block_at`, which is loaded a step before its use."""
    start, slot = ahead
    words = load_words(listed.block_bits, slot, rows, start, BLOCK_N)
    return (start, slot, words), _block_at(records, tile, block + 1, BLOCK_N, WG)


@gluon.jit
def _softmax_step(qk, row_max, block, edges, key_bias, scale, softcap, DTYPE: gl.constexpr):
    """Runs one step of the online softmax. Returns log2 of the block's unnormalised p, and the base-2 row_max."""
    start, slot, words = block
    first, end, all_first, all_end = edges
    offsets = gl.arange(0, qk.shape[1], gl.SliceLayout(0, qk.type.layout))
    scores = apply_softcap(qk, scale, softcap, DTYPE)
    scores = apply_span_mask(scores, offsets, start, first, end, all_first, all_end, -float("inf"))
    factor = to_base_2(scale, softcap)
    if len(words) > 0:
        if slot != FULL:
            scores = keep_set_bits(scores, offsets, words, -float("inf"))
    if len(key_bias) > 0:
        if slot != FULL:  # the sum is rounded before row_max is taken from it, since a bias may be huge
            scores = scores * factor + gl.load(key_bias[0] + gl.multiple_of(start, 64) + offsets)[None, :]
            factor = gl.to_tensor(1.0)
    block_max = gl.max(scores, 1) * factor
    row_max = gl.where(block_max - row_max > _RESCALE_THRESHOLD, block_max, row_max)
    return scores * factor - row_max[:, None], row_max


@gluon.jit
def _dropout_and_pack(p, dropout, row_hashes, iteration, DTYPE: gl.constexpr):
    """Applies dropout and packs p into 16-bit pairs. The columns' hashes arrive in the same stage as v."""
    if len(dropout) > 0:
        col_hashes = stage(dropout.hashes, iteration).load(gl.SliceLayout(0, p.type.layout))
        p = drop(p, row_hashes[:, None], col_hashes[None, :], dropout.rate)
    return pack_pairs(p, DTYPE)


@gluon.jit
def _consumer(arguments, WG: gl.constexpr, WARPGROUPS: gl.constexpr, PINGPONG: gl.constexpr, BIASED: gl.constexpr):
    """Runs consumer warpgroup WG, which computes the output of 64 queries of each work tile."""
    outputs, pipelines, mask_info, listed, heads, scale, softcap, dropout = arguments
    out_descs, out_smem, pointers = outputs
    tile_queue, q_pipe, k_pipe, v_pipe = pipelines
    DTYPE: gl.constexpr = out_smem[0].dtype
    BLOCK_N: gl.constexpr = k_pipe.buffers[0].shape[-2]
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    if PINGPONG and WG == WARPGROUPS - 1:
        pingpong_signal(WG, WARPGROUPS)
    tile_iter, kv_iter = 0, 0
    tile = receive_tile(tile_queue, tile_iter)
    while tile.batch >= 0:
        row, q_iter = tile.start + 64 * WG, tile_iter * WARPGROUPS + WG
        batch_head, rows = tile.batch * heads + tile.head, row + gl.arange(0, 64, ROWS)
        first, end = row_bounds(mask_info, tile.batch, rows)
        any_first, any_end, all_first, all_end = block_bounds(mask_info, tile.batch, row, 64)
        edges = (first, end, all_first, all_end)
        first_block, end_block, blocks = 0, num_kv_blocks(tile, BLOCK_N), num_kv_blocks(tile, BLOCK_N)
        records = list_of(listed.block_lists, tile.batch, tile.head, tile.start // (64 * WARPGROUPS))
        key_bias = () if listed.key_bias is None else (score_ptrs(listed.key_bias, tile.batch, tile.head, 0, 0),)
        if not PINGPONG and len(records) == 0:
            first_block = gl.minimum((any_first - tile.first) // BLOCK_N, blocks - 1)
            end_block = gl.maximum(
                gl.where(row < mask_info.num_rows, gl.cdiv(any_end - tile.first, BLOCK_N), 0), first_block + 1
            )
            kv_iter = _skip_blocks(k_pipe, v_pipe, kv_iter, first_block)

        ahead = _block_at(records, tile, first_block, BLOCK_N, WG)
        wait_ready(q_pipe, q_iter)
        q = [as_matrix(stage(part, q_iter)) for part in q_pipe.buffers]
        wait_ready(k_pipe, kv_iter)
        if PINGPONG:
            pingpong_wait(WG)
        first_qk_mma = _issue_qk(q, k_pipe, kv_iter)
        if PINGPONG:
            pingpong_signal(WG, WARPGROUPS)
        keys, ahead = _advance(listed, records, tile, first_block, ahead, rows, BLOCK_N, WG)
        qk = warpgroup_mma_wait(0, deps=[first_qk_mma])
        mark_empty(k_pipe, kv_iter)
        row_max = gl.full([64], LOWEST, gl.float32, ROWS)
        log_p, row_max = _softmax_step(qk, row_max, keys, edges, key_bias, scale, softcap, DTYPE)
        acc = [accumulator(part.shape[-1]) for part in v_pipe.buffers]
        row_hashes = rows if len(dropout) == 0 else hash_rows(dropout.seed, batch_head, rows)

        p = gl.exp2(log_p)
        partial_sums = thread_sums(p)
        wait_ready(v_pipe, kv_iter)
        p_packed = _dropout_and_pack(p, dropout, row_hashes, kv_iter, DTYPE)

        # At the top of this loop, `p_packed` belongs to stage `kv_iter`, whose v has arrived.
        for block in range(first_block + 1, end_block):
            next_keys, ahead = _advance(listed, records, tile, block, ahead, rows, BLOCK_N, WG)
            if PINGPONG:
                pingpong_wait(WG)
                pv_mma = _issue_pv(p_packed, v_pipe, kv_iter, acc)
                wait_ready(k_pipe, kv_iter + 1)
                acc = _wait_pv(pv_mma)  # q @ kᵀ needs its registers
                qk_mma = _issue_qk(q, k_pipe, kv_iter + 1)
                pingpong_signal(WG, WARPGROUPS)
                mark_empty(v_pipe, kv_iter)
                wait_ready(v_pipe, kv_iter + 1)
            else:
                wait_ready(k_pipe, kv_iter + 1)
                qk_mma = _issue_qk(q, k_pipe, kv_iter + 1)
                pv_mma = _issue_pv(p_packed, v_pipe, kv_iter, acc)
            next_qk = warpgroup_mma_wait(0 if PINGPONG else len(v_pipe.buffers), deps=[qk_mma])
            mark_empty(k_pipe, kv_iter + 1)
            next_log, next_max = _softmax_step(next_qk, row_max, next_keys, edges, key_bias, scale, softcap, DTYPE)
            next_p = gl.exp2(next_log)
            row_max, rescale = next_max, gl.exp2(row_max - next_max)
            partial_sums = partial_sums * as_rows_of(partial_sums, rescale) + thread_sums(next_p)
            if not PINGPONG:
                # Without a barrier and a branch here, ptxas moves the softmax below the wait that it should hide.
                barrier()
                wait_ready(v_pipe, kv_iter + 1)
                acc = _wait_pv(pv_mma)
                mark_empty(v_pipe, kv_iter)
            acc = [scale_rows(part_acc, rescale) for part_acc in acc]
            p_packed = _dropout_and_pack(next_p, dropout, row_hashes, kv_iter + 1, DTYPE)
            kv_iter += 1

        last_pv_mma = _issue_pv(p_packed, v_pipe, kv_iter, acc)
        mark_empty(q_pipe, q_iter)
        acc = _wait_pv(last_pv_mma)
        mark_empty(v_pipe, kv_iter)
        kv_iter = _skip_blocks(k_pipe, v_pipe, kv_iter + 1, blocks - end_block)
        row_sum = gl.convert_layout(gl.sum(partial_sums, 1), ROWS, assert_trivial=True)
        factor = finalize_softmax(row_max, row_sum, pointers, (batch_head, tile.head, rows), mask_info.num_rows, BIASED)
        if len(dropout) > 0:
            factor *= keep_scale_of(dropout.rate)
        for i in gl.static_range(len(acc)):
            store_tile(
                out_descs[i], tile.batch, tile.head, row, out_smem[i].index(WG),
                acc[i] * as_rows_of(acc[i], factor), i * acc[0].shape[1],
            )  # fmt: skip
        tile_iter += 1
        tile = receive_tile(tile_queue, tile_iter)
    if PINGPONG and WG == 0:
        pingpong_wait(WG)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["k_per_batch", "v_per_batch", "batch_heads", "l2_heads", *SIZES])
def attention_forward_sm90_kernel(
    statistics_ptr, counter_ptr, lse_ptr, sinks_ptr, out_desc, out_rest, q_desc, q_rest, k_desc, k_rest, k_per_batch,
    v_desc, v_rest, v_per_batch, scale, softcap, seed_ptr, rate, block_lists, block_bits, key_bias,
    batch_heads, l2_heads,
    spans_ptr, heads, group_size, stride_spans, seqlen_q, seqlen_k, first_offset, end_offset,
    WARPGROUPS: gl.constexpr, STAGES: gl.constexpr, PINGPONG: gl.constexpr, SHARERS: gl.constexpr,
    BIASED: gl.constexpr,
):  # fmt: skip
    """FlashAttention-3's forward: persistent and warp-specialised. A work tile is 64 * WARPGROUPS queries of one head.

    One producer warp schedules the tiles, and loads q, k and v through TMA into pipelines in shared memory. Each
    consumer warpgroup owns 64 queries, whose output and online softmax stay in registers. It overlaps one block's
    softmax with the previous block's p @ v, and skips the blocks that it does not see. With PINGPONG, where the
    registers do not allow that overlap, ping-pong scheduling has the warpgroups take turns at the tensor cores instead.
    SHARERS programs run on each SM, and divide its registers.
    """
    Q_STAGES: gl.constexpr = WARPGROUPS * (2 if q_desc.block_type.shape[3] == 64 and q_rest is None else 1)
    out, q, k, v = _parts(out_desc, out_rest), _parts(q_desc, q_rest), _parts(k_desc, k_rest), _parts(v_desc, v_rest)
    dropout = make_dropout(seed_ptr, rate, STAGES, k_desc.block_type.shape[3])
    pipelines = (
        make_tile_queue(WARPGROUPS),
        make_pipeline([alloc_tiles(part, Q_STAGES) for part in q], Q_STAGES, 1, 1),
        make_pipeline([alloc_tiles(part, STAGES) for part in k], STAGES, 1, WARPGROUPS),
        make_pipeline([alloc_tiles(part, STAGES) for part in v], STAGES, 1 if seed_ptr is None else 2, WARPGROUPS),
    )
    outputs = (out, [alloc_tiles(part, WARPGROUPS) for part in out], (statistics_ptr, lse_ptr, sinks_ptr))
    mask_info = MaskInfo(spans_ptr, stride_spans, seqlen_q, seqlen_k, first_offset, end_offset)
    descs = (q, k, k_per_batch, v, v_per_batch)
    scheduler = TileScheduler(counter_ptr, batch_heads, l2_heads, heads, None)
    listed = ListedMask(block_lists, block_bits, key_bias)
    arguments = (outputs, pipelines, mask_info, listed, heads, scale, softcap, dropout)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_consumer, (arguments, 0, 2, PINGPONG, BIASED)),
                (_consumer, (arguments, 1, 2, PINGPONG, BIASED)),
                (producer, (descs, pipelines, scheduler, mask_info, listed, group_size, dropout, 2)),
            ],
            [4, 1],
            [240, 24] if SHARERS == 1 else [104, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (arguments, 0, 3, PINGPONG, BIASED)),
                (_consumer, (arguments, 1, 3, PINGPONG, BIASED)),
                (_consumer, (arguments, 2, 3, PINGPONG, BIASED)),
                (producer, (descs, pipelines, scheduler, mask_info, listed, group_size, dropout, 3)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def _kv_descriptors(
    x: Tensor, rows: int, dims: tuple[int, int]
) -> tuple[TensorDescriptor, TensorDescriptor | None, int]:
    first, per_batch = make_ragged_descriptor(x, rows, dims[0])
    return first, make_ragged_descriptor(x, rows, dims[1])[0] if dims[1] else None, per_batch


def forward(operands: Operands, options: AttentionOptions, results: AttentionResults) -> None:
    q, k, v = map(tma_addressable, (operands.q, operands.k, operands.v))
    batch, heads, seqlen_q, _ = q.shape
    config = configs.hopper_forward(operands, options)
    qk_dims, v_dims = configs.head_dim_parts(q), configs.head_dim_parts(v)
    tiles = batch * heads * ceil_div(seqlen_q, 64 * config.warpgroups)
    # For a few equal tiles, dynamic scheduling does not repay the launch that zeroes its counter.
    programs = device_info(q).sm_count * config.sharers
    is_dense = operands.spans is None and operands.block_slots is None
    static_schedule = tiles <= 2 * programs and is_dense and min(options.left, options.right) == UNBOUNDED
    launch(
        attention_forward_sm90_kernel, (min(tiles, programs),),
        results.statistics, None if static_schedule else q.new_zeros(1, dtype=torch.int32), results.lse, operands.sinks,
        *(make_descriptor(results.out, 64, min(part_dim, 128)) if part_dim else None for part_dim in v_dims),
        *(make_descriptor(q, 64, part_dim) if part_dim else None for part_dim in qk_dims),
        *_kv_descriptors(k, config.keys, qk_dims), *_kv_descriptors(v, config.keys, v_dims),
        options.scale, options.softcap, operands.seed, options.dropout,
        *listed_mask(operands, False, tile_rows=64 * config.warpgroups, step=config.keys),
        batch * heads, configs.heads_in_l2(operands, heads), *sizes(operands, options, operands.spans),
        WARPGROUPS=config.warpgroups, STAGES=config.stages, PINGPONG=config.rotate, SHARERS=config.sharers,
        BIASED=operands.bias is not None, num_warps=4, maxnreg=config.registers,
    )  # fmt: skip
