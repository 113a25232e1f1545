"""Attention's forward on Hopper."""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, AttentionResults, sizes
from megawatt.ops.attention.kernel.scores import to_base_2
from megawatt.ops.attention.kernel.spans import hide_edges, visible, visible_to_block
from megawatt.ops.attention.kernel.statistics import close_softmax
from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions, Operands
from megawatt.ops.attention.sm90.dropout import drop, dropout_of
from megawatt.ops.attention.sm90.loader import blocks_of, feed
from megawatt.ops.attention.sm90.schedule import Order, mailbox, receive
from megawatt.ops.attention.sm90.softcap import capped
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import kept_factor, row_keys
from megawatt.tiles.hopper.rings import (
    barrier,
    mark_empty,
    pass_turn,
    ring_of,
    slot,
    take_turn,
    wait_ready,
)
from megawatt.tiles.hopper.tma import (
    as_matrix,
    buffers,
    describe,
    describe_clipped,
    for_tma,
    store_tile,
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
def _parts(desc, rest_desc):
    """A head's columns lie in one tile or two, since a tile's width is a power of two."""
    if rest_desc is None:
        return (desc,)
    else:
        return desc, rest_desc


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
    k = [as_matrix(slot(part, turn)).permute((1, 0)) for part in k_ring.buffers]
    flight = start_product(q[0], k[0])
    if len(k) == 2:
        flight = warpgroup_mma(q[1], k[1], flight, is_async=True)
    return flight


@gluon.jit
def _start_values(pairs, v_ring, turn, acc):
    """The products, and then the operands that they keep in registers."""
    weights, flights = [as_operand(pairs, part.dtype, part.shape[-1]) for part in v_ring.buffers], ()
    for at in gl.static_range(len(acc)):
        v = as_matrix(slot(v_ring.buffers[at], turn))
        flights += (warpgroup_mma(weights[at], v, acc[at], is_async=True),)  # type: ignore[assignment]
    return flights + weights  # type: ignore[operator]


@gluon.jit
def _finish_values(flights):
    return warpgroup_mma_wait(0, deps=flights)[: len(flights) // 2]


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
def _pack_kept(weights, dropout, of_rows, turn, DTYPE: gl.constexpr):
    """The keys of dropout arrive with the values."""
    if len(dropout) > 0:
        of_cols = slot(dropout[2], turn).load(gl.SliceLayout(0, weights.type.layout))
        weights = drop(weights, of_rows[:, None], of_cols[None, :], dropout[1])
    return pack_pairs(weights, DTYPE)


@gluon.jit
def _attend(
    outputs, rings, sight, heads, scale, softcap, dropout,
    ROLE: gl.constexpr, WARPGROUPS: gl.constexpr, ROTATE: gl.constexpr,
):  # fmt: skip
    out_descs, out_smem, pointers = outputs
    mail, q_ring, k_ring, v_ring = rings
    DTYPE: gl.constexpr = out_smem[0].dtype
    BLOCK_N: gl.constexpr = k_ring.buffers[0].shape[-2]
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
        opening, closing, blocks = 0, blocks_of(tile, BLOCK_N), blocks_of(tile, BLOCK_N)
        if not ROTATE:
            opening = gl.minimum((any_first - tile.first) // BLOCK_N, blocks - 1)
            closing = gl.maximum(gl.where(row < sight[2], gl.cdiv(any_end - tile.first, BLOCK_N), 0), opening + 1)
            turn = _pass_over(k_ring, v_ring, turn, opening)

        wait_ready(q_ring, q_turn)
        q = [as_matrix(slot(part, q_turn)) for part in q_ring.buffers]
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
        totals, acc = thread_sums(weights), [accumulator(part.shape[-1]) for part in v_ring.buffers]
        of_rows = rows if len(dropout) == 0 else row_keys(dropout[0], matrix, rows)
        wait_ready(v_ring, turn)
        pairs = _pack_kept(weights, dropout, of_rows, turn, DTYPE)

        # `pairs` holds the weights of `turn`, whose values have arrived.
        for block in range(opening + 1, closing):
            if ROTATE:
                take_turn(ROLE)
                values_flight = _start_values(pairs, v_ring, turn, acc)
                wait_ready(k_ring, turn + 1)
                acc = _finish_values(values_flight)  # the scores need its registers
                scores_flight = _start_scores(q, k_ring, turn + 1)
                pass_turn(ROLE, WARPGROUPS)
                mark_empty(v_ring, turn)
                wait_ready(v_ring, turn + 1)
            else:
                wait_ready(k_ring, turn + 1)
                scores_flight = _start_scores(q, k_ring, turn + 1)
                values_flight = _start_values(pairs, v_ring, turn, acc)
            next_products = warpgroup_mma_wait(0 if ROTATE else len(v_ring.buffers), deps=[scores_flight])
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
                acc = _finish_values(values_flight)
                mark_empty(v_ring, turn)
            acc = [scale_rows(sums, decay) for sums in acc]
            pairs = _pack_kept(next_weights, dropout, of_rows, turn + 1, DTYPE)
            turn += 1

        closing_flight = _start_values(pairs, v_ring, turn, acc)
        mark_empty(q_ring, q_turn)
        acc = _finish_values(closing_flight)
        mark_empty(v_ring, turn)
        turn = _pass_over(k_ring, v_ring, turn + 1, blocks - closing)
        total = gl.convert_layout(gl.sum(totals, 1), ROWS, assert_trivial=True)
        factor = close_softmax(top, total, pointers, (matrix, tile.head, rows), sight[2], False)
        if len(dropout) > 0:
            factor *= kept_factor(dropout[1])
        for at in gl.static_range(len(acc)):
            store_tile(
                out_descs[at], tile.batch, tile.head, row, out_smem[at].index(ROLE),
                acc[at] * as_rows_of(acc[at], factor), at * acc[0].shape[1],
            )  # fmt: skip
        lap += 1
        tile = receive(mail, lap)
    if ROTATE and ROLE == 0:
        take_turn(ROLE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["k_per_batch", "v_per_batch", "matrices", "section", *SIZES])
def attention_forward_sm90_kernel(
    statistics_ptr, counter_ptr, lse_ptr, sinks_ptr, out_desc, out_rest, q_desc, q_rest, k_desc, k_rest, k_per_batch,
    v_desc, v_rest, v_per_batch, scale, softcap, seed_ptr, rate,
    matrices, section, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    WARPGROUPS: gl.constexpr, STAGES: gl.constexpr, ROTATE: gl.constexpr,
):  # fmt: skip
    """A tile is 64 queries for each of WARPGROUPS. One warp streams k and v through two rings.

    Each warpgroup keeps its output in registers. It makes one block's weights while the last block's multiply the
    values, and passes over blocks that it does not see. With ROTATE, where registers do not allow that, the
    warpgroups take turns at the tensor cores instead.
    """
    Q_SLOTS: gl.constexpr = WARPGROUPS * (2 if q_desc.block_type.shape[3] == 64 and q_rest is None else 1)
    out, q, k, v = _parts(out_desc, out_rest), _parts(q_desc, q_rest), _parts(k_desc, k_rest), _parts(v_desc, v_rest)
    dropout = dropout_of(seed_ptr, rate, STAGES, k_desc.block_type.shape[3])
    rings = (
        mailbox(WARPGROUPS),
        ring_of([buffers(part, Q_SLOTS) for part in q], Q_SLOTS, 1, 1),
        ring_of([buffers(part, STAGES) for part in k], STAGES, 1, WARPGROUPS),
        ring_of([buffers(part, STAGES) for part in v], STAGES, 1 if seed_ptr is None else 2, WARPGROUPS),
    )
    outputs = (out, [buffers(part, WARPGROUPS) for part in out], (statistics_ptr, lse_ptr, sinks_ptr))
    sight = (spans_ptr, stride_spans, queries, keys, behind, ahead)
    descs = (q, k, k_per_batch, v, v_per_batch)
    order = Order(counter_ptr, matrices, section, heads)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 0, 2, ROTATE)),
                (_attend, (outputs, rings, sight, heads, scale, softcap, dropout, 1, 2, ROTATE)),
                (feed, (descs, rings, order, sight, group, dropout, 2)),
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
                (feed, (descs, rings, order, sight, group, dropout, 3)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def _streamed(x: Tensor, rows: int, widths: tuple[int, int]) -> tuple[Any, Any, int]:
    first, per_batch = describe_clipped(x, rows, widths[0])
    return first, describe_clipped(x, rows, widths[1])[0] if widths[1] else None, per_batch


def forward(operands: Operands, options: AttentionOptions, results: AttentionResults) -> None:
    q, k, v = map(for_tma, operands[:3])
    batch, heads, queries, _ = q.shape
    config = configs.hopper_forward(operands, options)
    widths, value_widths = configs.part_widths(q), configs.part_widths(v)
    tiles = batch * heads * ceil_div(queries, 64 * config.warpgroups)
    # So few tiles that are all alike do not repay the launch that clears a counter.
    processors = device_info(q).sm_count
    in_turn = tiles <= 2 * processors and operands.spans is None and min(options.left, options.right) == UNBOUNDED
    launch(
        attention_forward_sm90_kernel, (min(tiles, processors),),
        results.statistics, None if in_turn else q.new_zeros(1, dtype=torch.int32), results.lse, operands.sinks,
        *(describe(results.out, 64, min(width, 128)) if width else None for width in value_widths),
        *(describe(q, 64, width) if width else None for width in widths),
        *_streamed(k, config.keys, widths), *_streamed(v, config.keys, value_widths),
        options.scale, options.softcap, operands.seed, options.dropout, batch * heads, configs.section(operands, heads),
        *sizes(operands, options, operands.spans),
        WARPGROUPS=config.warpgroups, STAGES=config.stages, ROTATE=config.rotate,
        num_warps=4, maxnreg=168 if config.warpgroups == 2 else 128,
    )  # fmt: skip
