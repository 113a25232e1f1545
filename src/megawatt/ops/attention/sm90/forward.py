"""Attention's forward on Hopper."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, Results, sizes
from megawatt.ops.attention.kernel.scores import to_base_2
from megawatt.ops.attention.kernel.spans import hide_edges, visible, visible_to_block
from megawatt.ops.attention.kernel.statistics import close_softmax
from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.ops.attention.sm90.schedule import Order, draw, mailbox, receive
from megawatt.ops.attention.sm90.softcap import capped
from megawatt.runtime.device import card_of
from megawatt.runtime.launch import ceil_div, launch
from megawatt.tiles.dropout import dropout_factor
from megawatt.tiles.hopper.rings import (
    barrier,
    mark_empty,
    pass_turn,
    ring_of,
    slot,
    take_turn,
    wait_empty,
    wait_ready,
)
from megawatt.tiles.hopper.tma import (
    as_matrix,
    buffers,
    describe,
    describe_clipped,
    for_tma,
    load_clipped,
    store_tile,
    tma_load,
)
from megawatt.tiles.hopper.wgmma import (
    accumulator,
    accumulator_layout,
    as_operand,
    as_rows_of,
    pack_pairs,
    scale_rows,
    start_product,
    thread_sums,
)
from megawatt.tiles.softmax import LOWEST

# A row's maximum may lag this far behind, in base 2, so that its output is seldom rescaled. fp16 holds 2^8 with ease.
_LAG = gl.constexpr(8.0)


@gluon.jit
def _blocks_of(tile, BLOCK_N: gl.constexpr):
    """A tile that sees nothing gets one block, all hidden, and so needs no path of its own."""
    return gl.maximum(gl.cdiv(tile.end - tile.first, BLOCK_N), 1)


@gluon.jit
def _load_keys(desc, ring, turn, matrix, start, end):
    wait_empty(ring, turn)
    mbarrier.expect(slot(ring.ready, turn), desc.block_type.nbytes)
    load_clipped(desc, matrix, start, end, slot(ring.ready, turn), slot(ring.buffers, turn))


@gluon.jit
def _load(descs, rings, order, sight, group, WARPGROUPS: gl.constexpr):
    q_desc, k_desc, k_per_batch, v_desc, v_per_batch = descs
    mail, q_ring, k_ring, v_ring = rings
    BLOCK_N: gl.constexpr = k_desc.block_type.shape[3]
    lap, turn = 0, 0
    tile = draw(mail, lap, order, sight, 64 * WARPGROUPS, True)
    while tile.batch >= 0:
        k_matrix, v_matrix = (
            tile.batch * k_per_batch + tile.head // group,
            tile.batch * v_per_batch + tile.head // group,
        )
        for block in range(_blocks_of(tile, BLOCK_N)):
            _load_keys(k_desc, k_ring, turn, k_matrix, tile.first + block * BLOCK_N, tile.end)
            if block == 0:
                for role in gl.static_range(WARPGROUPS):
                    q_turn, place = lap * WARPGROUPS + role, [tile.batch, tile.head, tile.start + 64 * role, 0]
                    wait_empty(q_ring, q_turn)
                    mbarrier.expect(slot(q_ring.ready, q_turn), q_desc.block_type.nbytes)
                    tma_load(q_desc, place, slot(q_ring.ready, q_turn), slot(q_ring.buffers, q_turn))
            _load_keys(v_desc, v_ring, turn, v_matrix, tile.first + block * BLOCK_N, tile.end)
            turn += 1
        lap += 1
        tile = draw(mail, lap, order, sight, 64 * WARPGROUPS, True)


@gluon.jit
def _pass_over(k_ring, v_ring, turn, count):
    """Frees blocks that only the other warpgroups see."""
    for skipped in range(turn, turn + count):
        wait_ready(k_ring, skipped)
        wait_ready(v_ring, skipped)
        barrier()  # a warp that came late would wait for a phase that is gone
        mark_empty(k_ring, skipped)
        mark_empty(v_ring, skipped)
    return turn + count


@gluon.jit
def _start_scores(q, k_ring, turn):
    return start_product(q, as_matrix(slot(k_ring.buffers, turn)).permute((1, 0)))


@gluon.jit
def _start_values(weights, v_ring, turn, acc):
    return warpgroup_mma(weights, as_matrix(slot(v_ring.buffers, turn)), acc, is_async=True)


@gluon.jit
def _weigh(products, top, start, edges, scale, softcap, DTYPE: gl.constexpr):
    """A block's weights, and the base-2 maximum to which they are relative."""
    lanes = gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
    scores = capped(products, scale, softcap, DTYPE)
    scores = hide_edges(scores, lanes, start, edges[0], edges[1], edges[2], edges[3], -float("inf"))
    factor = to_base_2(scale, softcap)
    peak = gl.max(scores, 1) * factor
    top = gl.where(peak > top + _LAG, peak, top)
    return gl.exp2(scores * factor - top[:, None]), top


@gluon.jit
def _pack_kept(weights, dropout, matrix, rows, start, DTYPE: gl.constexpr):
    if len(dropout) > 0:
        cols = start + gl.arange(0, weights.shape[1], gl.SliceLayout(0, weights.type.layout))
        weights *= dropout_factor(dropout[0], matrix, rows[:, None], cols[None, :], dropout[1])
    return pack_pairs(weights, DTYPE)


@gluon.jit
def _attend(
    outputs, rings, sight, heads, scale, softcap, dropout,
    ROLE: gl.constexpr, WARPGROUPS: gl.constexpr, ROTATE: gl.constexpr,
):  # fmt: skip
    out_desc, out_smem, pointers = outputs
    mail, q_ring, k_ring, v_ring = rings
    DTYPE: gl.constexpr = out_smem.dtype
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[-2]
    DV: gl.constexpr = v_ring.buffers.shape[-1]
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BLOCK_N))
    if ROTATE and ROLE == WARPGROUPS - 1:
        pass_turn(ROLE, WARPGROUPS)
    lap, turn = 0, 0
    tile = receive(mail, lap)
    while tile.batch >= 0:
        row, q_turn = tile.start + 64 * ROLE, lap * WARPGROUPS + ROLE
        matrix, rows = tile.batch * heads + tile.head, row + gl.arange(0, 64, ROWS)
        first, end = visible(sight, tile.batch, rows)
        any_first, any_end, all_first, all_end = visible_to_block(sight, tile.batch, row, 64)
        edges = (first, end, all_first, all_end)
        opening, closing, blocks = 0, _blocks_of(tile, BLOCK_N), _blocks_of(tile, BLOCK_N)
        if not ROTATE:
            opening = gl.minimum((any_first - tile.first) // BLOCK_N, blocks - 1)
            closing = gl.maximum(gl.where(row < sight[2], gl.cdiv(any_end - tile.first, BLOCK_N), 0), opening + 1)
            turn = _pass_over(k_ring, v_ring, turn, opening)

        wait_ready(q_ring, q_turn)
        q = as_matrix(slot(q_ring.buffers, q_turn))
        wait_ready(k_ring, turn)
        if ROTATE:
            take_turn(ROLE)
        opening_flight = _start_scores(q, k_ring, turn)
        if ROTATE:
            pass_turn(ROLE, WARPGROUPS)
        products = warpgroup_mma_wait(0, deps=[opening_flight])
        mark_empty(k_ring, turn)
        top = gl.full([64], LOWEST, gl.float32, ROWS)
        weights, top = _weigh(products, top, tile.first + opening * BLOCK_N, edges, scale, softcap, DTYPE)
        totals, acc = thread_sums(weights), accumulator(DV)
        pairs = _pack_kept(weights, dropout, matrix, rows, tile.first + opening * BLOCK_N, DTYPE)
        wait_ready(v_ring, turn)

        # `pairs` holds the weights of `turn`, whose values have arrived.
        for block in range(opening + 1, closing):
            pending = as_operand(pairs, DTYPE, DV)
            if ROTATE:
                take_turn(ROLE)
                values_flight = _start_values(pending, v_ring, turn, acc)
                wait_ready(k_ring, turn + 1)
                acc = warpgroup_mma_wait(0, deps=[values_flight, pending])[0]  # the scores need its registers
                scores_flight = _start_scores(q, k_ring, turn + 1)
                pass_turn(ROLE, WARPGROUPS)
                mark_empty(v_ring, turn)
                wait_ready(v_ring, turn + 1)
            else:
                wait_ready(k_ring, turn + 1)
                scores_flight = _start_scores(q, k_ring, turn + 1)
                values_flight = _start_values(pending, v_ring, turn, acc)
            next_products = warpgroup_mma_wait(0 if ROTATE else 1, deps=[scores_flight])
            mark_empty(k_ring, turn + 1)
            next_weights, next_top = _weigh(
                next_products, top, tile.first + block * BLOCK_N, edges, scale, softcap, DTYPE
            )
            top, decay = next_top, gl.exp2(top - next_top)
            totals = totals * as_rows_of(totals, decay) + thread_sums(next_weights)
            if not ROTATE:
                # Without a barrier and a branch here, ptxas moves the softmax below the wait that it should hide.
                barrier()
                wait_ready(v_ring, turn + 1)
                acc = warpgroup_mma_wait(0, deps=[values_flight, pending])[0]
                mark_empty(v_ring, turn)
            acc = scale_rows(acc, decay)
            pairs = _pack_kept(next_weights, dropout, matrix, rows, tile.first + block * BLOCK_N, DTYPE)
            turn += 1

        last = as_operand(pairs, DTYPE, DV)
        closing_flight = _start_values(last, v_ring, turn, acc)
        mark_empty(q_ring, q_turn)
        acc = warpgroup_mma_wait(0, deps=[closing_flight, last])[0]
        mark_empty(v_ring, turn)
        turn = _pass_over(k_ring, v_ring, turn + 1, blocks - closing)
        total = gl.convert_layout(gl.sum(totals, 1), ROWS, assert_trivial=True)
        acc *= as_rows_of(acc, close_softmax(top, total, pointers, (matrix, tile.head, rows), sight[2], False))
        store_tile(out_desc, tile.batch, tile.head, row, out_smem.index(ROLE), acc)
        lap += 1
        tile = receive(mail, lap)
    if ROTATE and ROLE == 0:
        take_turn(ROLE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["k_per_batch", "v_per_batch", "matrices", "section", *SIZES])
def _forward(
    counter_ptr, statistics_ptr, lse_ptr, sinks_ptr, out_desc, q_desc, k_desc, k_per_batch,
    v_desc, v_per_batch, scale, softcap, seed_ptr, rate,
    matrices, section, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    WARPGROUPS: gl.constexpr, STAGES: gl.constexpr, ROTATE: gl.constexpr,
):  # fmt: skip
    """A tile is 64 queries for each of WARPGROUPS. One warp streams k and v through two rings.

    Each warpgroup keeps its output in registers. It makes one block's weights while the last block's multiply the
    values, and passes over blocks that it does not see. With ROTATE, where registers do not allow that, the
    warpgroups take turns at the tensor cores instead.
    """
    Q_SLOTS: gl.constexpr = WARPGROUPS * (2 if q_desc.block_type.shape[3] == 64 else 1)
    rings = (
        mailbox(WARPGROUPS),
        ring_of(buffers(q_desc, Q_SLOTS), Q_SLOTS, 1, 1),
        ring_of(buffers(k_desc, STAGES), STAGES, 1, WARPGROUPS),
        ring_of(buffers(v_desc, STAGES), STAGES, 1, WARPGROUPS),
    )
    outputs = (out_desc, buffers(out_desc, WARPGROUPS), (statistics_ptr, lse_ptr, sinks_ptr))
    sight = (spans_ptr, stride_spans, queries, keys, behind, ahead)
    descs = (q_desc, k_desc, k_per_batch, v_desc, v_per_batch)
    order = Order(counter_ptr, matrices, section, heads)
    dropout = () if seed_ptr is None else (gl.load(seed_ptr), rate)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 0, 2, ROTATE)),
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 1, 2, ROTATE)),
                (_load, (descs, rings, order, sight, group, 2)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 0, 3, ROTATE)),
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 1, 3, ROTATE)),
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 2, 3, ROTATE)),
                (_load, (descs, rings, order, sight, group, 3)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def forward(operands: Operands, options: AttentionOptions, results: Results) -> None:
    q, k, v = map(for_tma, operands[:3])
    batch, heads, queries, _ = q.shape
    config = configs.hopper_forward(operands, options)
    width, value_width = configs.tile_width(q), configs.tile_width(v)
    tiles = batch * heads * ceil_div(queries, 64 * config.warpgroups)
    launch(
        _forward, (min(tiles, card_of(q).processors),),
        q.new_zeros(1, dtype=torch.int32), results.statistics, results.lse, operands.sinks,
        describe(results.out, 64, min(value_width, 128)), describe(q, 64, width),
        *describe_clipped(k, config.keys, width), *describe_clipped(v, config.keys, value_width),
        options.scale, options.softcap, operands.seed, options.dropout, batch * heads, configs.section(operands, heads),
        *sizes(operands, options, operands.spans),
        WARPGROUPS=config.warpgroups, STAGES=config.stages, ROTATE=config.rotate,
        num_warps=4, maxnreg=168 if config.warpgroups == 2 else 128,
    )  # fmt: skip
