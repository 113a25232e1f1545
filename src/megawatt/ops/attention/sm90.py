"""Attention's backward on Hopper, in five products where the portable one takes seven. The forward is shared."""

from typing import Any

import torch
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

from megawatt.ops.attention import kernel as portable
from megawatt.ops.attention.spans import visible, visible_to_block
from megawatt.ops.attention.tiles import head_of, hide_edges, locate
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import ceil_div, launch, launches_skipped, power_of_two
from megawatt.tiles.activations import LOG2_E
from megawatt.tiles.hopper import (
    accumulator_layout,
    as_matrix,
    barrier,
    barriers,
    buffers,
    describe,
    for_tma,
    slot,
    tma_add,
    tma_load,
    wait_empty,
    wait_ready,
)

KEYS = gl.constexpr(128)  # of a program: 64 for each warpgroup

hopper_attention_forward = portable.attention_forward


@gluon.jit
def _walk(place, sight, BLOCK_M: gl.constexpr):
    """The last query block that sees any of the program's keys, and the number of blocks that do."""
    any_first, any_end, _, _ = visible_to_block(sight, place[2], KEYS)
    blocks = gl.where(any_first < any_end, gl.cdiv(any_end, BLOCK_M) - any_first // BLOCK_M, 0)
    return (any_end - 1) // BLOCK_M * BLOCK_M, blocks


@gluon.jit
def _load(sources, smem, bars, place, heads, sizes):
    group, queries, keys, behind, ahead = sizes
    q_desc, dout_desc, lse_desc, delta_desc, k_desc, v_desc = sources
    q_smem, dout_smem, lse_smem, delta_smem, k_smem, v_smem = smem
    kv_ready, q_ready, q_empty, _ = bars
    batch, kv_head, first_key = place
    BLOCK_M: gl.constexpr = q_desc.block_type.shape[2]
    mbarrier.expect(kv_ready.index(0), 2 * k_desc.block_type.nbytes)
    tma_load(k_desc, [batch, kv_head, first_key, 0], kv_ready.index(0), k_smem.index(0))
    tma_load(v_desc, [batch, kv_head, first_key, 0], kv_ready.index(0), v_smem.index(0))
    last, blocks = _walk(place, (None, keys, queries, 1 - ahead, 1 - behind), BLOCK_M)
    turn = 0
    for block in range(blocks):
        start = last - block * BLOCK_M
        for head in range(kv_head * group, (kv_head + 1) * group):
            ready, row = slot(q_ready, turn), (batch * heads + head) * (gl.cdiv(queries, 16) * 16) + start
            wait_empty(q_empty, turn)
            mbarrier.expect(ready, 2 * (q_desc.block_type.nbytes + lse_desc.block_type.nbytes))
            tma_load(q_desc, [batch, head, start, 0], ready, slot(q_smem, turn))
            tma_load(dout_desc, [batch, head, start, 0], ready, slot(dout_smem, turn))
            tma_load(lse_desc, [row], ready, slot(lse_smem, turn))
            tma_load(delta_desc, [row], ready, slot(delta_smem, turn))
            turn += 1


@gluon.jit
def _store_keys(tensor, place, keys, acc, D: gl.constexpr, HALF: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    ptr, stride_row = head_of(tensor, place[0], place[1], 8)
    rows = place[2] + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = gl.arange(0, acc.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(ptr + rows.to(gl.int64) * stride_row + cols, acc.to(ptr.dtype.element_ty), (rows < keys) & (cols < D))


@gluon.jit
def _compute(dq_desc, dk, dv, smem, exchange, bars, place, scale, sizes, D: gl.constexpr, HALF: gl.constexpr):
    dscores_smem, dq_smem = exchange
    group, queries, keys, behind, ahead = sizes
    q_smem, dout_smem, lse_smem, delta_smem, k_smem, v_smem = smem
    kv_ready, q_ready, q_empty, dscores_ready = bars
    batch, kv_head, first_key = place
    BLOCK_M: gl.constexpr = q_smem.shape[3]
    PADDED: gl.constexpr = q_smem.shape[4]
    SCORES: gl.constexpr = accumulator_layout(BLOCK_M)
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    GRADS: gl.constexpr = accumulator_layout(PADDED)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, GRADS, 2)
    # dq is [128, 64] or [64, 128], and each warpgroup makes a square of it.
    DQ_ROW: gl.constexpr = 64 * HALF if BLOCK_M == 128 else 0
    DQ_COL: gl.constexpr = 64 * HALF - DQ_ROW

    sight = (None, keys, queries, 1 - ahead, 1 - behind)
    last, blocks = _walk(place, sight, BLOCK_M)
    _, _, all_first, all_end = visible_to_block(sight, first_key + 64 * HALF, 64)
    if first_key + 64 * HALF + 64 > keys:
        all_end = 0  # keys past the edge must be hidden too: their weights would reach dq
    all_k = as_matrix(k_smem.index(0))
    k, v = all_k.slice(64 * HALF, 64), as_matrix(v_smem.index(0)).slice(64 * HALF, 64)
    dk_acc, dv_acc = gl.zeros([64, PADDED], gl.float32, GRADS), gl.zeros([64, PADDED], gl.float32, GRADS)
    unused = gl.zeros([64, BLOCK_M], gl.float32, SCORES)
    wait_ready(kv_ready, 0)

    dq_buffer = dq_smem.index(HALF)
    start, member = last, 0
    for turn in range(blocks * group):
        q, dout = as_matrix(slot(q_smem, turn)), as_matrix(slot(dout_smem, turn))
        wait_ready(q_ready, turn)
        products = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)  # [64, BLOCK_M]
        dweights = warpgroup_mma(v, dout.permute((1, 0)), unused, use_acc=False, is_async=True)  # [64, BLOCK_M]
        products = warpgroup_mma_wait(1, deps=[products])
        weights = gl.exp2(products * (scale * LOG2_E) - slot(lse_smem, turn).load(PER_QUERY)[None, :])
        if (start < all_first) | (start + BLOCK_M > all_end):
            own_keys = first_key + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
            first, end = visible(sight, own_keys)
            end = gl.where(own_keys < keys, end, 0)
            weights = hide_edges(weights, gl.arange(0, BLOCK_M, PER_QUERY), start, first, end, all_first, all_end, 0.0)
        dweights = warpgroup_mma_wait(0, deps=[dweights])
        dscores = (weights * (dweights - slot(delta_smem, turn).load(PER_QUERY)[None, :])).to(q.dtype)

        slot(dscores_smem, turn).slice(64 * HALF, 64).store(dscores)
        weights_in, dscores_in = gl.convert_layout(weights.to(q.dtype), OPERAND), gl.convert_layout(dscores, OPERAND)
        dv_flight = warpgroup_mma(weights_in, dout, dv_acc, is_async=True)
        dk_flight = warpgroup_mma(dscores_in, q, dk_acc, is_async=True)
        tma.store_wait(0)  # the last turn's dq has left its buffer
        fence_async_shared()  # wgmma reads what these threads stored
        barrier()
        mbarrier.arrive(slot(dscores_ready, turn))
        wait_ready(dscores_ready, turn)
        dq = warpgroup_mma(
            slot(dscores_smem, turn).slice(DQ_ROW, 64, dim=1).permute((1, 0)), all_k.slice(DQ_COL, 64, dim=1),
            gl.zeros([64, 64], gl.float32, accumulator_layout(64)), use_acc=False, is_async=True,
        )  # fmt: skip
        dq, dk_acc, dv_acc = warpgroup_mma_wait(0, deps=[dq, dk_flight, dv_flight, weights_in, dscores_in])[:3]
        as_matrix(dq_buffer).store(dq * scale)
        fence_async_shared()  # TMA reads what these threads stored
        barrier()
        mbarrier.arrive(slot(q_empty, turn))
        tma_add(dq_desc, [batch, kv_head * group + member, start + DQ_ROW, DQ_COL], dq_buffer)
        block_done = member + 1 == group
        start, member = gl.where(block_done, start - BLOCK_M, start), gl.where(block_done, 0, member + 1)

    _store_keys(dk, place, keys, dk_acc * scale, D, HALF)
    _store_keys(dv, place, keys, dv_acc, D, HALF)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=portable.SIZES[1:])
def _backward(
    q_desc, dout_desc, lse_desc, delta_desc, k_desc, v_desc, dq_desc, dk, dv, scale,
    matrices, section, heads, group, queries, keys, behind, ahead, D: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """A program owns KEYS keys of one head, in shared memory, and walks the queries that see them.

    One warp streams q, dout and their statistics through a ring. Each of two warpgroups keeps dk and dv of 64
    keys in registers. They meet once a turn, to swap dscores; each then makes half of dq and has TMA add it to an
    fp32 total. Between meetings they drift apart, so that one's exponentials hide behind the other's products.
    """
    BLOCK_M: gl.constexpr = q_desc.block_type.shape[2]
    matrix, block = locate(gl.program_id(0), matrices, gl.cdiv(keys, KEYS), section, False)
    place = (matrix // (heads // group), matrix % (heads // group), block * KEYS)
    smem = (
        buffers(q_desc, STAGES), buffers(dout_desc, STAGES), buffers(lse_desc, STAGES), buffers(delta_desc, STAGES),
        buffers(k_desc, 1), buffers(v_desc, 1),
    )  # fmt: skip
    # Two buffers need no "empty" barrier: a warpgroup that has arrived for one turn has read those of the last.
    dscores_smem = gl.allocate_shared_memory(q_desc.dtype, [2, KEYS, BLOCK_M], gl.NVMMASharedLayout(128, 16, 2))
    dq_smem = buffers(dq_desc, 2)
    bars = (barriers(1, 1), barriers(STAGES, 1), barriers(STAGES, 2), barriers(2, 2))
    sources, scale = (q_desc, dout_desc, lse_desc, delta_desc, k_desc, v_desc), scale.to(gl.float32)
    exchange, sizes = (dscores_smem, dq_smem), (group, queries, keys, behind, ahead)
    gl.warp_specialize(
        [
            (_compute, (dq_desc, dk, dv, smem, exchange, bars, place, scale, sizes, D, 0)),
            (_compute, (dq_desc, dk, dv, smem, exchange, bars, place, scale, sizes, D, 1)),
            (_load, (sources, smem, bars, place, heads, sizes)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


def hopper_attention_backward(dout: Tensor | None, dlse: Tensor | None, *rest: Any) -> Tensors:
    *tensors, needs, options = rest
    if dout is None or not all(needs[:3]):
        return portable.attention_backward(dout, dlse, *rest)  # which leaves out what is not needed
    kept, dout = portable.Kept(*map(for_tma, tensors[:3]), *tensors[3:]), for_tma(dout)
    q, k, v = kept[:3]
    delta = portable.backward_queries(dout, dlse, kept, options, None, None)
    dq, dk, dv = (portable.empty_in_layout_of(x, x.shape[3]) for x in (q, k, v))
    total = torch.zeros_like(dq, dtype=torch.float32)
    if not launches_skipped():
        (batch, kv_heads, keys, width), padded = k.shape, power_of_two(k.shape[3])
        rows = 8192 // padded  # the most that leaves four accumulators in 192 registers
        launch(
            _backward, (batch * kv_heads * ceil_div(keys, KEYS.value),),
            describe(q, rows, padded), describe(dout, rows, padded),
            describe(kept.statistics.view(-1), rows), describe(delta.view(-1), rows),
            describe(k, KEYS.value, padded), describe(v, KEYS.value, padded), describe(total, 64, 64),
            portable.head_strides(dk), portable.head_strides(dv), options.scale,
            *portable.sizes(q, k, kv_heads), *options.band(q.shape[2], keys),
            D=width, STAGES=2, num_warps=4, maxnreg=168,
        )  # fmt: skip
    return dq.copy_(total), dk, dv, portable.sink_gradient(kept, delta) if needs[3] else None, None, None, None, None
