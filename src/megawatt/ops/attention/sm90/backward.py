"""Attention's backward on Hopper, in five products where the portable one takes seven."""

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
from megawatt.ops.attention.kernel.backward import Backward, share_out, sum_shares
from megawatt.ops.attention.kernel.scores import to_base_2
from megawatt.ops.attention.kernel.spans import hide_edges, transposed, visible, visible_to_block
from megawatt.ops.attention.kernel.statistics import per_query
from megawatt.ops.attention.sm90.dropout import drop, dropout_of
from megawatt.ops.attention.sm90.schedule import Order, draw, mailbox, receive
from megawatt.ops.attention.sm90.softcap import capped
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import col_keys, kept_factor, row_keys
from megawatt.tiles.hopper.rings import FLAT, barrier, mark_empty, mark_ready, ring_of, slot, wait_empty, wait_ready
from megawatt.tiles.hopper.tma import (
    add_tile,
    as_matrix,
    buffers,
    describe,
    describe_clipped,
    for_tma,
    load_clipped,
    store_tile,
    tma_load,
)
from megawatt.tiles.hopper.wgmma import accumulator, accumulator_layout, operand_layout, start_product

BLOCK_M = gl.constexpr(64)
# Worth an eighth of the time at a head of 64. In some variants, ptxas 12.8 to 13.0 overwrites an operand that a loop
# keeps in registers, so this is only for those whose machine code the compile tier has read.
_KEYS_IN_REGISTERS = gl.constexpr(triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9.")))


@gluon.jit
def _blocks_of(tile):
    return gl.cdiv(tile.end - tile.first, BLOCK_M)


@gluon.jit
def _open_walk(tile, sight):
    """The first (start, member) of a walk, which goes down the blocks of queries, each in all the team's heads.

    Neighbouring tiles should be at the same queries at the same time, or their dq falls out of L2. Causal tiles share
    their last query, and begin there. Those of a window begin at a multiple of their length, and wrap around.
    """
    blocks = gl.maximum(_blocks_of(tile), 1)
    slides = visible(sight, tile.batch, tile.start)[1] < tile.end
    back = gl.where(slides, (tile.first // BLOCK_M) % blocks, 0)
    return tile.first + (blocks - 1 - back) * BLOCK_M, 0


@gluon.jit
def _advance(tile, start, member, members):
    below = gl.where(start == tile.first, start + (_blocks_of(tile) - 1) * BLOCK_M, start - BLOCK_M)
    return gl.where(member + 1 == members, below, start), gl.where(member + 1 == members, 0, member + 1)


@gluon.jit
def _load_queries(sources, q_ring, turn, tile, head, start, heads, queries):
    q_desc, q_per_batch, dout_desc, dout_per_batch, statistics_ptr, delta_ptr, dropout = sources
    q_smem, dout_smem, lse_smem, delta_smem = q_ring.buffers
    # Not through TMA, which would need `start` to be aligned.
    rows, matrix = start + gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [1], [0])), tile.batch * heads + head
    lse = gl.load(per_query(statistics_ptr, matrix, queries) + rows, rows < tile.end, float("inf"))
    delta = gl.load(per_query(delta_ptr, matrix, queries) + rows, rows < tile.end, 0.0)
    wait_empty(q_ring, turn)
    ready = slot(q_ring.ready, turn)
    mbarrier.expect(ready, 2 * q_desc.block_type.nbytes)
    load_clipped(q_desc, tile.batch * q_per_batch + head, start, tile.end, ready, slot(q_smem, turn))
    load_clipped(dout_desc, tile.batch * dout_per_batch + head, start, tile.end, ready, slot(dout_smem, turn))
    slot(lse_smem, turn).store(lse)
    slot(delta_smem, turn).store(delta)
    if len(dropout) > 0:
        slot(dropout[2], turn).store(row_keys(dropout[0], matrix, rows))
    mark_ready(q_ring, turn)


@gluon.jit
def _load(sources, k_desc, v_desc, rings, order, sight, members, heads, group):
    mail, kv_ring, q_ring = rings
    KEYS: gl.constexpr = k_desc.block_type.shape[2]
    lap, turn = 0, 0
    tile = draw(mail, lap, order, sight, KEYS, False)
    while tile.batch >= 0:
        start, member = _open_walk(tile, sight)
        for step in range(gl.maximum(_blocks_of(tile) * members, 1)):
            if tile.first < tile.end:
                _load_queries(sources, q_ring, turn, tile, tile.head * members + member, start, heads, sight[3])
                start, member = _advance(tile, start, member, members)
                turn += 1
            if step == 0:  # after the first queries, whose slot is free sooner
                place, ready = [tile.batch, tile.head * members // group, tile.start, 0], kv_ring.ready.index(0)
                wait_empty(kv_ring, lap)
                mbarrier.expect(ready, 2 * k_desc.block_type.nbytes)
                tma_load(k_desc, place, ready, kv_ring.buffers.index(0))
                tma_load(v_desc, place, ready, kv_ring.buffers.index(1))
        lap += 1
        tile = draw(mail, lap, order, sight, KEYS, False)


@gluon.jit
def _start_dq(dscores_ring, turn, kv_ring, COL: gl.constexpr):
    """64 columns of dq, from the dscores of both warpgroups."""
    wait_ready(dscores_ring, turn)
    k = as_matrix(kv_ring.buffers.index(0))
    return start_product(slot(dscores_ring.buffers, turn).permute((1, 0)), k.slice(COL, 64, dim=1))


@gluon.jit
def _sum_dq(exchange, rings, sight, members, scale):
    """With heads of 64, the registers suffice for a third warpgroup, and the other two never wait for dq."""
    dscores_ring, dq_desc, dq_smem = exchange
    mail, kv_ring = rings[0], rings[1]
    lap, turn = 0, 0
    tile = receive(mail, lap)
    while tile.batch >= 0:
        start, member = _open_walk(tile, sight)
        wait_ready(kv_ring, lap)
        for _ in range(_blocks_of(tile) * members):
            dq = warpgroup_mma_wait(0, deps=[_start_dq(dscores_ring, turn, kv_ring, 0)])
            mark_empty(dscores_ring, turn)
            add_tile(dq_desc, [tile.batch, tile.head * members + member, start, 0], slot(dq_smem, turn), dq * scale, 1)
            start, member = _advance(tile, start, member, members)
            turn += 1
        barrier()
        mark_empty(kv_ring, lap)
        lap += 1
        tile = receive(mail, lap)
    tma.store_wait(0)


@gluon.jit
def _clear_unseen(buffer, sight, batch, key):
    """A key that no query sees may hold NaN, which a weight of zero would not stop."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    first, end = visible(sight, batch, key + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))
    buffer.store(gl.where((first < end)[:, None], buffer.load(LAYOUT), 0.0).to(buffer.dtype))
    fence_async_shared()  # wgmma reads what these threads stored
    barrier()


@gluon.jit
def _differentiate(
    outputs, exchange, rings, sight, members, scale, softcap, dropout, ROLE: gl.constexpr, FUSED: gl.constexpr
):
    dk_desc, dv_desc, out_smem = outputs
    mail, kv_ring, q_ring = rings
    q_smem, dout_smem, lse_smem, delta_smem = q_ring.buffers
    DTYPE: gl.constexpr = q_smem.dtype
    D: gl.constexpr = q_smem.shape[-1]
    PER_KEY: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_M))
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator_layout(BLOCK_M))
    # At 256, one gradient of 64 keys fills a warpgroup's registers, so the two share their keys.
    ROW: gl.constexpr = 0 if D == 256 else 64 * ROLE
    MAKES_DV: gl.constexpr = D < 256 or ROLE == 0
    MAKES_DK: gl.constexpr = D < 256 or ROLE == 1
    lap, turn = 0, 0
    tile = receive(mail, lap)
    while tile.batch >= 0:
        key, keys = tile.start + ROW, sight[2]
        any_first, any_end, all_first, all_end = visible_to_block(sight, tile.batch, key, 64)
        start, member = _open_walk(tile, sight)
        k = as_matrix(kv_ring.buffers.index(0)).slice(ROW, 64)
        v = as_matrix(kv_ring.buffers.index(1)).slice(ROW, 64)
        wait_ready(kv_ring, lap)
        if (any_first >= all_end) | (all_first >= any_end):  # the first or the last key is unseen
            _clear_unseen(k, sight, tile.batch, key)
            _clear_unseen(v, sight, tile.batch, key)
        if _KEYS_IN_REGISTERS and FUSED and D == 64 and softcap is None and len(dropout) == 0:
            k, v = k.load(operand_layout(BLOCK_M)), v.load(operand_layout(BLOCK_M))
        own_keys = key + gl.arange(0, 64, PER_KEY)
        first, end = visible(sight, tile.batch, own_keys)
        # Keys past the edge must be hidden too: their weights would reach dq.
        end, all_end = gl.where(own_keys < keys, end, 0), gl.where(key + 64 <= keys, all_end, 0)
        dk, dv = accumulator(D), accumulator(D)
        if len(dropout) > 0:
            of_keys = col_keys(dropout[0], own_keys)[:, None]

        for _ in range(_blocks_of(tile) * members):
            q, dout = as_matrix(slot(q_smem, turn)), as_matrix(slot(dout_smem, turn))
            wait_ready(q_ring, turn)
            products = start_product(k, q.permute((1, 0)))  # [64, BLOCK_M]
            if MAKES_DK:
                dweights = start_product(v, dout.permute((1, 0)))  # [64, BLOCK_M]
            scores = capped(warpgroup_mma_wait(1 if MAKES_DK else 0, deps=[products]), scale, softcap, DTYPE)
            weights = gl.exp2(scores * to_base_2(scale, softcap) - slot(lse_smem, turn).load(PER_QUERY)[None, :])
            slopes = weights if softcap is None else weights * (1.0 - scores * scores)
            lanes = gl.arange(0, BLOCK_M, PER_QUERY)
            weights = hide_edges(weights, lanes, start, first, end, all_first, all_end, 0.0)
            slopes = weights if softcap is None else gl.where(weights == 0.0, 0.0, slopes)
            kept = 1.0
            if len(dropout) > 0:
                of_queries = slot(dropout[2], turn).load(PER_QUERY)[None, :]
                kept = drop(kept_factor(dropout[1]), of_queries, of_keys, dropout[1])
            weights = gl.convert_layout((weights * kept).to(DTYPE), operand_layout(D))
            if MAKES_DK:
                dweights = warpgroup_mma_wait(0, deps=[dweights]) * kept
                dscores = (slopes * (dweights - slot(delta_smem, turn).load(PER_QUERY)[None, :])).to(DTYPE)
                if FUSED:
                    wait_empty(exchange[0], turn)
                    slot(exchange[0].buffers, turn).slice(ROW, 64).store(dscores)
                dscores = gl.convert_layout(dscores, operand_layout(D))
            if MAKES_DV:
                dv_flight = warpgroup_mma(weights, dout, dv, is_async=True)
            if MAKES_DK:
                dk_flight = warpgroup_mma(dscores, q, dk, is_async=True)
            if FUSED:
                fence_async_shared()  # another warpgroup's wgmma reads the dscores
                mark_ready(exchange[0], turn)
            if FUSED and D == 128:
                dq_flight = _start_dq(exchange[0], turn, kv_ring, ROW)
            if MAKES_DV:
                dv = warpgroup_mma_wait(0, deps=[dv_flight, weights])[0]
            if MAKES_DK:
                dk = warpgroup_mma_wait(0, deps=[dk_flight, dscores])[0]
            mark_empty(q_ring, turn)
            if FUSED and D == 128:
                dq = warpgroup_mma_wait(0, deps=[dq_flight])
                mark_empty(exchange[0], turn)
                place = [tile.batch, tile.head * members + member, start, ROW]
                add_tile(exchange[1], place, exchange[2].index(ROLE), dq * scale, 0)
            start, member = _advance(tile, start, member, members)
            turn += 1

        barrier()
        mark_empty(kv_ring, lap)
        if MAKES_DK:
            store_tile(dk_desc, tile.batch, tile.head, key, out_smem.index(ROLE), dk * scale)
        if MAKES_DV:
            store_tile(dv_desc, tile.batch, tile.head, key, out_smem.index(ROLE), dv)
        lap += 1
        tile = receive(mail, lap)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["dout_per_batch", "q_per_batch", "matrices", "section", "members", *SIZES])
def attention_backward_sm90_kernel(
    counter_ptr, statistics_ptr, delta_ptr, dq_desc, dk_desc, dv_desc, dout_desc, dout_per_batch, q_desc, q_per_batch,
    k_desc, v_desc, scale, softcap, seed_ptr, rate,
    matrices, section, members, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    STAGES: gl.constexpr,
):  # fmt: skip
    """A tile is a block of keys, which stays in shared memory, and a team of `members` query heads.

    One warp streams q, dout and their statistics through a ring. Two warpgroups keep dk and dv in registers, and make
    the scores transposed, so that they feed both products as they are. Given `dq_desc`, they also pass the dscores on
    through shared memory, and TMA adds the dq made from them to an fp32 total, in no fixed order.
    """
    FUSED: gl.constexpr = dq_desc is not None
    THIRD: gl.constexpr = FUSED and k_desc.block_type.shape[3] == 64
    per_query_smem = (
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], FLAT),
    )
    rings = (
        mailbox(2 + THIRD),
        ring_of(buffers(k_desc, 2), 1, 1, 2 + THIRD),
        ring_of((buffers(q_desc, STAGES), buffers(dout_desc, STAGES)) + per_query_smem, STAGES, 2, 2),  # noqa: RUF005
    )
    if FUSED:
        dscores_smem = gl.allocate_shared_memory(q_desc.dtype, [2, 128, BLOCK_M], gl.NVMMASharedLayout(128, 16, 2))
        exchange = (ring_of(dscores_smem, 2, 2, 1 if THIRD else 2), dq_desc, buffers(dq_desc, 2))
    else:
        exchange = ()  # type: ignore[assignment]
    dropout = dropout_of(seed_ptr, rate, STAGES, BLOCK_M)
    sources = (q_desc, q_per_batch, dout_desc, dout_per_batch, statistics_ptr, delta_ptr, dropout)
    outputs = (dk_desc, dv_desc, buffers(dk_desc, 2))
    sight = (spans_ptr, stride_spans, keys, queries, 1 - ahead, 1 - behind)
    order, scale = Order(counter_ptr, matrices, section, heads // members), scale.to(gl.float32)
    if THIRD:
        gl.warp_specialize(
            [
                (_differentiate, (outputs, exchange, rings, sight, members, scale, softcap, dropout, 0, FUSED)),
                (_differentiate, (outputs, exchange, rings, sight, members, scale, softcap, dropout, 1, FUSED)),
                (_sum_dq, (exchange, rings, sight, members, scale)),
                (_load, (sources, k_desc, v_desc, rings, order, sight, members, heads, group)),
            ],
            [4, 4, 1],
            [208, 72, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_differentiate, (outputs, exchange, rings, sight, members, scale, softcap, dropout, 0, FUSED)),
                (_differentiate, (outputs, exchange, rings, sight, members, scale, softcap, dropout, 1, FUSED)),
                (_load, (sources, k_desc, v_desc, rings, order, sight, members, heads, group)),
            ],
            [4, 1],
            [240, 24],
        )


def backward(call: Backward, delta: Tensor, dq_total: Tensor | None, dk: Tensor, dv: Tensor) -> None:
    """Fills dk and dv, and adds dq to its fp32 total if there is one."""
    operands, options = call.operands, call.options
    q, k, v, dout = map(for_tma, (*operands[:3], call.dout))
    width = max(configs.tile_width(q), configs.tile_width(v))
    block, fused = 64 if width == 256 else 128, dq_total is not None
    members = configs.team_size(operands, ceil_div(k.shape[2], block))
    matrices, shares = q.shape[0] * q.shape[1] // members, [share_out(x, q.shape[1] // members) for x in (dk, dv)]
    launch(
        attention_backward_sm90_kernel, (min(matrices * ceil_div(k.shape[2], block), device_info(q).sm_count),),
        q.new_zeros(1, dtype=torch.int32), call.statistics, delta,
        None if dq_total is None else describe(dq_total, 64, 64),
        *(describe(share, 64, min(width, 128)) for share in shares),
        *describe_clipped(dout, BLOCK_M.value, width), *describe_clipped(q, BLOCK_M.value, width),
        describe(k, block, width), describe(v, block, width),
        options.scale, options.softcap, operands.seed, options.dropout,
        matrices, configs.section(operands, q.shape[1] // members), members,
        *sizes(operands, options, transposed(operands.spans, k.shape[2])),
        STAGES=4 if width == 64 else 2 if fused or width == 256 else 3,
        num_warps=4, maxnreg=128 if fused and width == 64 else 168,
    )  # fmt: skip
    sum_shares(shares, (dk, dv))
