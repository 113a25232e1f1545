"""The backward: one kernel for the queries and one for the keys, so that neither needs atomics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import (
    SIZES,
    addressable,
    broadcast,
    by_head,
    constants,
    empty_in_layout_of,
    score_terms,
    sizes,
)
from megawatt.ops.attention.kernel.masks import hide_masked, plan_walk, start_of, survey
from megawatt.ops.attention.kernel.scores import ScoreTerms, alibi_distances, make_scores, score_factor, score_ptrs
from megawatt.ops.attention.kernel.spans import hide_edges, transposed, visible, visible_to_block
from megawatt.ops.attention.kernel.statistics import load_per_query, load_statistics, per_query
from megawatt.ops.attention.kernel.tiles import head_of, load_rows, locate, padded, row_products, rows_of, scatter
from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime import private
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.activations import LOG2_E
from megawatt.tiles.dropout import dropout_factor


class Backward(NamedTuple):
    """One call of the backward."""

    dout: Tensor
    dlse: Tensor | None
    operands: Operands
    out: Tensor
    statistics: Tensor
    needs: Sequence[bool]
    options: AttentionOptions

    @classmethod
    def of(cls, dout: Tensor | None, dlse: Tensor | None, *rest: Any) -> "Backward":
        q, k, v, *others, out, statistics, needs, options = rest
        dout = torch.zeros_like(out) if dout is None else addressable(dout)
        operands = Operands(addressable(q), addressable(k), addressable(v), *others)
        return cls(dout, None if dlse is None else dlse.contiguous(), operands, out, statistics, needs, options)

    @property
    def deterministic(self) -> bool:
        return self.options.deterministic or torch.are_deterministic_algorithms_enabled()

    def empty_gradients(self) -> list[Any]:
        """Returns a tensor for each operand whose gradient is needed, and None for the others."""
        return [
            None if x is None or not needed else empty_in_layout_of(x, x.shape[3]) if at < 3 else x.new_empty(x.shape)
            for at, (x, needed) in enumerate(zip(self.operands, self.needs, strict=True))
        ]


@triton.jit
def _add_to_bias(dbias, dscores, place, block, row_mask, col_mask, SUM_ROWS: tl.constexpr):
    batch, head, rows, cols = place
    if SUM_ROWS:
        total = tl.sum(tl.where(row_mask, dscores, 0.0), 0, keep_dims=True)
        tl.atomic_add(score_ptrs(dbias, batch, head, block, cols), total, col_mask, sem="relaxed")
    else:
        tl.atomic_add(score_ptrs(dbias, batch, head, rows, cols), dscores, row_mask & col_mask, sem="relaxed")


@triton.jit(do_not_specialize=["matrices", "section", *SIZES])
def attention_backward_dq_kernel(
    statistics_ptr, delta_ptr, dlse_ptr, dslopes_ptr, out, dout, dq, dbias, q, k, v, bits, lists,
    scale, softcap, bias, slopes, anchors, seed_ptr, dropout,
    matrices, section, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, SUM_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M queries of one head, and walks the keys as the forward does, for dq and dbias.

    It first leaves delta = sum(out * dout) - dlse for the other kernel. `dslopes_ptr` gets each query's share of the
    ALiBi slopes' gradient.
    """
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(queries, BLOCK_M), section, LAST_FIRST=True)
    batch, head = matrix // heads, matrix % heads
    sight = (spans_ptr, stride_spans, queries, keys, behind, ahead)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    first, end = visible(sight, batch, rows)
    row_mask = (rows < queries) & (first < end)
    dout_tile = load_rows(head_of(dout, batch, head, ALIGN), block * BLOCK_M, row_mask, DV)
    out_tile = load_rows(head_of(out, batch, head, ALIGN), block * BLOCK_M, row_mask, DV)
    delta = tl.sum(out_tile.to(tl.float32) * dout_tile.to(tl.float32), 1)
    if dlse_ptr is not None:
        delta -= tl.load(dlse_ptr + matrix.to(tl.int64) * queries + rows, rows < queries, 0.0)
    tl.store(per_query(delta_ptr, matrix, queries) + rows, delta, rows < tl.cdiv(queries, 16) * 16)

    if dq is not None:
        terms = ScoreTerms(scale, softcap, bias, slopes, anchors, seed_ptr, dropout)
        any_first, any_end, all_first, all_end = visible_to_block(sight, batch, block * BLOCK_M, BLOCK_M)
        k_head, v_head = head_of(k, batch, head // group, ALIGN), head_of(v, batch, head // group, ALIGN)
        q_tile = load_rows(head_of(q, batch, head, ALIGN), block * BLOCK_M, row_mask, D)
        top, rest = load_statistics(statistics_ptr, matrix, block * BLOCK_M, queries, BLOCK_M, 0, bias is not None)
        acc, dslopes = tl.zeros([BLOCK_M, padded(D)], tl.float32), tl.zeros([BLOCK_M], tl.float32)
        opening, steps = plan_walk(lists, batch, head, block, any_first, any_end, BLOCK_N)
        for step in range(steps):
            start = start_of(step, opening, BLOCK_N)
            cols = start + tl.arange(0, BLOCK_N)
            col_mask = (cols >= any_first) & (cols < any_end)
            k_tile = load_rows(k_head, start, col_mask, D)
            products = row_products(q_tile, k_tile, PRECISION)
            dweights = row_products(dout_tile, load_rows(v_head, start, col_mask, DV), PRECISION)
            place = (batch, head, rows[:, None], cols[None, :])
            scores, slope = make_scores(products, terms, place, row_mask[:, None], k_tile.dtype == tl.float32)
            weights = tl.exp2(scores * score_factor(terms) - top - rest)
            weights = hide_masked(weights, bits, batch, head, rows, rows < queries, start, 0.0)
            weights = hide_edges(weights, tl.arange(0, BLOCK_N), start, first, end, all_first, all_end, 0.0)
            if seed_ptr is not None:
                dweights *= dropout_factor(tl.load(seed_ptr), matrix, rows[:, None], cols[None, :], dropout)
            dscores = weights * (dweights - delta[:, None])
            if dbias is not None:
                _add_to_bias(dbias, dscores, place, block, row_mask[:, None], place[3] < bias[5], SUM_ROWS)
            if dslopes_ptr is not None:
                dslopes -= tl.sum(dscores * alibi_distances(terms, place, row_mask[:, None]), 1)
            acc = tl.dot((dscores * slope).to(k_tile.dtype), k_tile, acc, input_precision=PRECISION)
        scatter(rows_of(dq, batch, head, rows, ALIGN), rows < queries, acc * tl.cast(scale, tl.float32), D)
        if dslopes_ptr is not None:
            tl.store(dslopes_ptr + matrix.to(tl.int64) * queries + rows, dslopes, rows < queries)


def backward_queries(
    call: Backward, dq: Tensor | None, dbias: Tensor | None = None, dslopes: Tensor | None = None
) -> Tensor:
    """Fills dq, dbias and dslopes, where they are given, and returns delta."""
    operands, options, statistics = call.operands, call.options, call.statistics
    batch, heads, queries, _ = operands.q.shape
    delta = statistics.new_empty((batch, heads, statistics.shape[3]))
    config = configs.DELTA_ALONE if dq is None else configs.tiles("queries", operands, options)
    blocks, sum_rows, totals = ceil_div(queries, config.queries), dbias is not None and dbias.shape[2] == 1, None
    if dbias is not None:
        # With elements of its own for each program, the order of the additions is fixed.
        apart = batch, heads, blocks if sum_rows else queries, operands.keys
        totals = statistics.new_zeros(apart if call.deterministic else dbias.shape)
    slope_shares = None if dslopes is None else statistics.new_empty((batch, heads, queries, 1))
    launch(
        attention_backward_dq_kernel, (batch * heads * blocks,),
        statistics, delta, call.dlse, slope_shares, *map(by_head, (call.out, call.dout, dq)), broadcast(totals),
        *map(by_head, operands[:3]),
        *survey(None if dq is None else operands.mask, operands.keys, share=config.queries, step=config.keys),
        *score_terms(operands, options), batch * heads, configs.section(operands, heads),
        *sizes(operands, options, operands.spans),
        SUM_ROWS=sum_rows, **constants(operands, call.out, call.dout), **config.constants(),
    )  # fmt: skip
    for grad, parts in ((dbias, totals), (dslopes, slope_shares)):
        if grad is not None and parts is not None:
            grad.copy_(parts.sum_to_size(grad.shape))
    return delta


@triton.jit(do_not_specialize=["matrices", "section", "members", *SIZES])
def attention_backward_dkdv_kernel(
    statistics_ptr, delta_ptr, dout, dk, dv, q, k, v, bits, lists,
    scale, softcap, bias, slopes, anchors, seed_ptr, dropout,
    matrices, section, members, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_N keys, whose dk and dv stay in registers while it walks the queries that see them, in a
    team of `members` heads. Scores are made transposed, so that they feed both products as they are.
    """
    terms = ScoreTerms(scale, softcap, bias, slopes, anchors, seed_ptr, dropout)
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(keys, BLOCK_N), section, LAST_FIRST=False)
    batch, team = matrix // (heads // members), matrix % (heads // members)
    sight = (spans_ptr, stride_spans, keys, queries, 1 - ahead, 1 - behind)
    cols = block * BLOCK_N + tl.arange(0, BLOCK_N)
    first, end = visible(sight, batch, cols)
    any_first, any_end, all_first, all_end = visible_to_block(sight, batch, block * BLOCK_N, BLOCK_N)
    # A key that nobody sees may hold anything, NaN too.
    col_mask = (cols < keys) & (first < end)
    k_tile = load_rows(head_of(k, batch, team * members // group, ALIGN), block * BLOCK_N, col_mask, D)
    v_tile = load_rows(head_of(v, batch, team * members // group, ALIGN), block * BLOCK_N, col_mask, DV)

    dk_acc, dv_acc = tl.zeros([BLOCK_N, padded(D)], tl.float32), tl.zeros([BLOCK_N, padded(DV)], tl.float32)
    opening, steps = plan_walk(lists, batch, team, block, any_first, any_end, BLOCK_M)
    head, step = team * members, 0
    # One loop over heads and blocks, so that the pipeline fills once.
    for _ in range(members * steps):
        start, q_matrix = start_of(step, opening, BLOCK_M), batch * heads + head
        rows = start + tl.arange(0, BLOCK_M)
        row_mask = (rows >= any_first) & (rows < any_end)
        q_tile = load_rows(head_of(q, batch, head, ALIGN), start, row_mask, D)
        dout_tile = load_rows(head_of(dout, batch, head, ALIGN), start, row_mask, DV)
        top, rest = load_statistics(statistics_ptr, q_matrix, start, queries, BLOCK_M, 1, bias is not None)
        delta = load_per_query(delta_ptr, q_matrix, start, queries, BLOCK_M, 1)
        products = row_products(k_tile, q_tile, PRECISION)  # [BLOCK_N, BLOCK_M]
        dweights = row_products(v_tile, dout_tile, PRECISION)  # [BLOCK_N, BLOCK_M]
        place = (batch, head, rows[None, :], cols[:, None])
        scores, slope = make_scores(products, terms, place, (rows < queries)[None, :], k_tile.dtype == tl.float32)
        weights = tl.exp2(scores * score_factor(terms) - top - rest)
        weights = hide_masked(weights, bits, batch, head, cols, cols < keys, start, 0.0)
        weights = hide_edges(weights, tl.arange(0, BLOCK_M), start, first, end, all_first, all_end, 0.0)
        kept = weights
        if seed_ptr is not None:
            keep = dropout_factor(tl.load(seed_ptr), q_matrix, rows[None, :], cols[:, None], dropout)
            kept, dweights = weights * keep, dweights * keep
        dscores = weights * (dweights - delta) * slope
        dv_acc = tl.dot(kept.to(dout_tile.dtype), dout_tile, dv_acc, input_precision=PRECISION)
        dk_acc = tl.dot(dscores.to(q_tile.dtype), q_tile, dk_acc, input_precision=PRECISION)
        head_done = step + 1 == steps
        head, step = head + head_done.to(tl.int32), tl.where(head_done, 0, step + 1)

    if dk is not None:
        scatter(rows_of(dk, batch, team, cols, ALIGN), cols < keys, dk_acc * tl.cast(scale, tl.float32), D)
    if dv is not None:
        scatter(rows_of(dv, batch, team, cols, ALIGN), cols < keys, dv_acc, DV)


def backward_keys(call: Backward, delta: Tensor, dk: Tensor | None, dv: Tensor | None) -> None:
    operands, options = call.operands, call.options
    (batch, heads, queries, _), keys = operands.q.shape, operands.keys
    if 0 in (batch, heads, queries, keys):
        private.foreach_zero_([grad for grad in (dk, dv) if grad is not None])
        return
    config = configs.tiles("keys", operands, options)
    members = configs.team_size(operands, ceil_div(keys, config.keys))
    mask = None if operands.mask is None else operands.mask.mT
    shares = [share_out(grad, heads // members) for grad in (dk, dv)]
    launch(
        attention_backward_dkdv_kernel, (batch * heads // members * ceil_div(keys, config.keys),),
        call.statistics, delta, *map(by_head, (call.dout, *shares, *operands[:3])),
        *survey(mask, queries, share=config.keys, step=config.queries, merged=members), *score_terms(operands, options),
        batch * heads // members, configs.section(operands, heads // members), members,
        *sizes(operands, options, transposed(operands.spans, keys)),
        **constants(operands, call.dout), **config.constants(),
    )  # fmt: skip
    sum_shares(shares, (dk, dv))


def share_out(grad: Tensor | None, teams: int) -> Any:
    """Where each team of query heads writes its part of a gradient of k or v."""
    return grad if grad is None or teams == grad.shape[1] else grad.new_empty((len(grad), teams, *grad.shape[2:]))


def sum_shares(shares: Sequence[Any], grads: Sequence[Any]) -> None:
    for share, grad in zip(shares, grads, strict=True):
        if share is not grad:
            torch.sum(share.unflatten(1, (grad.shape[1], -1)), 2, out=grad)


def fill_sink_gradient(call: Backward, delta: Tensor, dsinks: Tensor | None) -> None:
    if dsinks is not None and (sinks := call.operands.sinks) is not None:
        weight = torch.exp2(sinks[:, None].float() * LOG2_E.value - call.statistics.sum(2))
        dsinks.copy_(-(weight * delta)[..., : call.out.shape[2]].sum((0, 2)))


def attention_backward(*arguments: Any) -> Tensors:
    call = Backward.of(*arguments)
    dq, dk, dv, dsinks, dbias, _, _, dslopes, *_ = grads = call.empty_gradients()
    if not launches_skipped():
        call.operands.note_flops(call.options, backward=True)
        if dq is None and (dbias is not None or dslopes is not None):  # which are made on the way to dq
            dq = torch.empty_like(call.operands.q)
        delta = backward_queries(call, dq, dbias, dslopes)
        if dk is not None or dv is not None:
            backward_keys(call, delta, dk, dv)
        fill_sink_gradient(call, delta, dsinks)
    return tuple(grads)
