"""FlashAttention in portable Triton: a forward, and a backward of two kernels that needs no atomics."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention import configs
from megawatt.ops.attention.problem import AttentionOptions
from megawatt.ops.attention.spans import transposed, visible, visible_to_block
from megawatt.ops.attention.tiles import (
    LN_2,
    head_of,
    hide_edges,
    load_per_query,
    load_rows,
    locate,
    make_scores,
    padded,
    row_products,
    score_factor,
    score_ptrs,
    store_per_query,
    store_rows,
)
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import tf32_allowed
from megawatt.runtime.launch import ceil_div, launch
from megawatt.tiles.activations import LOG2_E
from megawatt.tiles.dropout import dropout_factor

SIZES = ["stride_spans", "matrices", "section", "heads", "group", "queries", "keys", "behind", "ahead"]


@triton.jit(do_not_specialize=SIZES)
def _forward(
    statistics_ptr, lse_ptr, sinks_ptr, out, q, k, v,
    scale, softcap, bias, mask, seed_ptr, dropout,
    spans_ptr, stride_spans, matrices, section, heads, group, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M queries of one head. Their output and running softmax stay in registers while it
    walks the keys that any of them sees. Only the blocks at the edges of that walk are masked.
    """
    PRECISE: tl.constexpr = q[0].dtype.element_ty == tl.float32
    factor = score_factor(scale, softcap, bias)
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(queries, BLOCK_M), section, LAST_FIRST=True)
    batch, head = matrix // heads, matrix % heads
    if spans_ptr is not None:
        spans_ptr += batch.to(tl.int64) * stride_spans
    sight = (spans_ptr, queries, keys, behind, ahead)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    first, end = visible(sight, rows)
    any_first, any_end, all_first, all_end = visible_to_block(sight, block * BLOCK_M, BLOCK_M)
    k_head, v_head = head_of(k, batch, head // group, ALIGN), head_of(v, batch, head // group, ALIGN)
    q_tile = load_rows(head_of(q, batch, head, ALIGN), block * BLOCK_M, rows < queries, D)

    top, total = tl.full([BLOCK_M], -float("inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks_ptr is not None:
        top = tl.zeros([BLOCK_M], tl.float32) + tl.load(sinks_ptr + head).to(tl.float32) * (LOG2_E / factor)
        total += 1.0
    acc = tl.zeros([BLOCK_M, padded(DV)], tl.float32)
    for start in range(any_first // 16 * 16, any_end, BLOCK_N):
        start = tl.multiple_of(start, 16)
        cols = start + tl.arange(0, BLOCK_N)
        col_mask = (cols >= any_first) & (cols < any_end)
        products = row_products(q_tile, load_rows(k_head, start, col_mask, D), PRECISION)
        inside = (rows < queries)[:, None] & col_mask[None, :]
        scores, _ = make_scores(
            products, scale, softcap, bias, mask, (batch, head, rows[:, None], cols[None, :]), inside, PRECISE
        )
        scores = hide_edges(scores, tl.arange(0, BLOCK_N), start, first, end, all_first, all_end, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        if q_tile.dtype == tl.bfloat16:
            # One multiply-add. Its rounding of the shift is far below what bfloat16 keeps of a weight.
            weights = tl.exp2(scores * factor - (shift * factor)[:, None])
        else:
            weights = tl.exp2((scores - shift[:, None]) * factor)
        decay = tl.exp2((top - shift) * factor)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        if seed_ptr is not None:
            weights *= dropout_factor(tl.load(seed_ptr), matrix, rows[:, None], cols[None, :], dropout)
        v_tile = load_rows(v_head, start, col_mask, DV)
        acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None], input_precision=PRECISION)

    top *= factor
    blind = (total == 0.0) | (top == -float("inf"))
    acc *= tl.where(blind, 0.0, 1.0 / total)[:, None]
    store_rows(head_of(out, batch, head, ALIGN), block * BLOCK_M, rows < queries, acc, DV)
    if lse_ptr is not None:
        lse = tl.where(blind, -float("inf"), (top + tl.log2(total)) * LN_2)
        tl.store(lse_ptr + matrix.to(tl.int64) * queries + rows, lse, rows < queries)
    # +inf makes a blind query's weights zero in the backward.
    top, log_total = tl.where(blind, float("inf"), top), tl.where(blind, 0.0, tl.log2(total))
    if bias is None:
        store_per_query(statistics_ptr, matrix, block * BLOCK_M, queries, top + log_total)
    else:
        # A bias may be large enough to swallow log_total.
        store_per_query(statistics_ptr, 2 * matrix, block * BLOCK_M, queries, top)
        store_per_query(statistics_ptr, 2 * matrix + 1, block * BLOCK_M, queries, log_total)


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    options: AttentionOptions,
) -> Tensors:
    q, k, v = _addressable(q), _addressable(k), _addressable(v)
    batch, heads, queries, _ = q.shape
    out = empty_in_layout_of(q, v.shape[3])
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if options.return_lse else None
    statistics = q.new_empty((batch, heads, 1 if bias is None else 2, ceil_div(queries, 16) * 16), dtype=torch.float32)
    config = configs.choose("forward", q, v, bias, mask)
    launch(
        _forward, (batch * heads * ceil_div(queries, config.queries),),
        statistics, lse, None if sinks is None else sinks.contiguous(), *map(head_strides, (out, q, k, v)),
        *_terms(bias, mask, options), seed, options.dropout,
        *_sight(spans), *sizes(q, k, heads), *options.band(queries, k.shape[2]),
        **_constants(q, k, v, out), **config.constants(),
    )  # fmt: skip
    return out, lse, statistics


@triton.jit
def _load_statistics(ptr, matrix, start, queries, BLOCK: tl.constexpr, AXIS: tl.constexpr, BIASED: tl.constexpr):
    """Two terms whose sum is the base-2 log-sum-exp, laid along AXIS."""
    if BIASED:
        top = load_per_query(ptr, 2 * matrix, start, queries, BLOCK, AXIS)
        return top, load_per_query(ptr, 2 * matrix + 1, start, queries, BLOCK, AXIS)
    else:
        return load_per_query(ptr, matrix, start, queries, BLOCK, AXIS), 0.0


@triton.jit(do_not_specialize=SIZES)
def _backward_queries(
    statistics_ptr, delta_ptr, dlse_ptr, out, dout, dq, dbias, q, k, v,
    scale, softcap, bias, mask, seed_ptr, dropout,
    spans_ptr, stride_spans, matrices, section, heads, group, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M queries of one head, and walks the keys as the forward does, for dq and dbias.

    It first leaves delta = sum(out * dout) - dlse for the other kernel.
    """
    PRECISE: tl.constexpr = q[0].dtype.element_ty == tl.float32
    factor = score_factor(scale, softcap, bias)
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(queries, BLOCK_M), section, LAST_FIRST=True)
    batch, head = matrix // heads, matrix % heads
    if spans_ptr is not None:
        spans_ptr += batch.to(tl.int64) * stride_spans
    sight = (spans_ptr, queries, keys, behind, ahead)
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    first, end = visible(sight, rows)
    row_mask = (rows < queries) & (first < end)
    dout_tile = load_rows(head_of(dout, batch, head, ALIGN), block * BLOCK_M, row_mask, DV)
    out_tile = load_rows(head_of(out, batch, head, ALIGN), block * BLOCK_M, row_mask, DV)
    delta = tl.sum(out_tile.to(tl.float32) * dout_tile.to(tl.float32), 1)
    if dlse_ptr is not None:
        delta -= tl.load(dlse_ptr + matrix.to(tl.int64) * queries + rows, rows < queries, 0.0)
    store_per_query(delta_ptr, matrix, block * BLOCK_M, queries, delta)

    if dq is not None:
        any_first, any_end, all_first, all_end = visible_to_block(sight, block * BLOCK_M, BLOCK_M)
        k_head, v_head = head_of(k, batch, head // group, ALIGN), head_of(v, batch, head // group, ALIGN)
        q_tile = load_rows(head_of(q, batch, head, ALIGN), block * BLOCK_M, row_mask, D)
        top, rest = _load_statistics(statistics_ptr, matrix, block * BLOCK_M, queries, BLOCK_M, 0, bias is not None)
        acc = tl.zeros([BLOCK_M, padded(D)], tl.float32)
        for start in range(any_first // 16 * 16, any_end, BLOCK_N):
            start = tl.multiple_of(start, 16)
            cols = start + tl.arange(0, BLOCK_N)
            col_mask = (cols >= any_first) & (cols < any_end)
            k_tile = load_rows(k_head, start, col_mask, D)
            products = row_products(q_tile, k_tile, PRECISION)
            dweights = row_products(dout_tile, load_rows(v_head, start, col_mask, DV), PRECISION)
            inside = (rows < queries)[:, None] & col_mask[None, :]
            scores, slope = make_scores(
                products, scale, softcap, bias, mask, (batch, head, rows[:, None], cols[None, :]), inside, PRECISE
            )
            weights = tl.exp2(scores * factor - top - rest)
            weights = hide_edges(weights, tl.arange(0, BLOCK_N), start, first, end, all_first, all_end, 0.0)
            if seed_ptr is not None:
                dweights *= dropout_factor(tl.load(seed_ptr), matrix, rows[:, None], cols[None, :], dropout)
            dscores = weights * (dweights - delta[:, None])
            if dbias is not None:
                ptrs = score_ptrs(dbias, (batch, head, rows[:, None], cols[None, :]))
                tl.atomic_add(ptrs, dscores, inside, sem="relaxed")
            acc = tl.dot((dscores * slope).to(k_tile.dtype), k_tile, acc, input_precision=PRECISION)
        acc *= tl.cast(scale, tl.float32)
        store_rows(head_of(dq, batch, head, ALIGN), block * BLOCK_M, rows < queries, acc, D)


@triton.jit(do_not_specialize=SIZES)
def _backward_keys(
    statistics_ptr, delta_ptr, dout, dk, dv, q, k, v,
    scale, softcap, bias, mask, seed_ptr, dropout,
    spans_ptr, stride_spans, matrices, section, heads, group, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_N keys of one head, whose dk and dv stay in registers while it walks the queries that
    see them, in every head of the group. Scores are made transposed, so that they feed both products as they are.
    """
    PRECISE: tl.constexpr = q[0].dtype.element_ty == tl.float32
    factor = score_factor(scale, softcap, bias)
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(keys, BLOCK_N), section, LAST_FIRST=False)
    batch, kv_head = matrix // (heads // group), matrix % (heads // group)
    if spans_ptr is not None:
        spans_ptr += batch.to(tl.int64) * stride_spans
    sight = (spans_ptr, keys, queries, 1 - ahead, 1 - behind)
    cols = block * BLOCK_N + tl.arange(0, BLOCK_N)
    first, end = visible(sight, cols)
    any_first, any_end, all_first, all_end = visible_to_block(sight, block * BLOCK_N, BLOCK_N)
    # A key that nobody sees may hold anything, NaN too.
    col_mask = (cols < keys) & (first < end)
    k_tile = load_rows(head_of(k, batch, kv_head, ALIGN), block * BLOCK_N, col_mask, D)
    v_tile = load_rows(head_of(v, batch, kv_head, ALIGN), block * BLOCK_N, col_mask, DV)

    dk_acc, dv_acc = tl.zeros([BLOCK_N, padded(D)], tl.float32), tl.zeros([BLOCK_N, padded(DV)], tl.float32)
    opening = any_first // 16 * 16
    steps = tl.cdiv(any_end - opening, BLOCK_M)
    head, start = kv_head * group, opening
    # One loop over heads and blocks, so that the pipeline fills once.
    for _ in range(group * steps):
        aligned = tl.multiple_of(start // 16 * 16, 16)
        rows = aligned + tl.arange(0, BLOCK_M)
        row_mask = (rows >= any_first) & (rows < any_end)
        q_matrix = batch * heads + head
        q_tile = load_rows(head_of(q, batch, head, ALIGN), aligned, row_mask, D)
        dout_tile = load_rows(head_of(dout, batch, head, ALIGN), aligned, row_mask, DV)
        top, rest = _load_statistics(statistics_ptr, q_matrix, aligned, queries, BLOCK_M, 1, bias is not None)
        delta = load_per_query(delta_ptr, q_matrix, aligned, queries, BLOCK_M, 1)
        products = row_products(k_tile, q_tile, PRECISION)  # [BLOCK_N, BLOCK_M]
        dweights = row_products(v_tile, dout_tile, PRECISION)  # [BLOCK_N, BLOCK_M]
        inside = (cols < keys)[:, None] & row_mask[None, :]
        scores, slope = make_scores(
            products, scale, softcap, bias, mask, (batch, head, rows[None, :], cols[:, None]), inside, PRECISE
        )
        weights = tl.exp2(scores * factor - top - rest)
        weights = hide_edges(weights, tl.arange(0, BLOCK_M), start, first, end, all_first, all_end, 0.0)
        kept = weights
        if seed_ptr is not None:
            keep = dropout_factor(tl.load(seed_ptr), q_matrix, rows[None, :], cols[:, None], dropout)
            kept, dweights = weights * keep, dweights * keep
        dscores = weights * (dweights - delta) * slope
        dv_acc = tl.dot(kept.to(dout_tile.dtype), dout_tile, dv_acc, input_precision=PRECISION)
        dk_acc = tl.dot(dscores.to(q_tile.dtype), q_tile, dk_acc, input_precision=PRECISION)
        head_done = start + BLOCK_M >= any_end
        head, start = head + head_done.to(tl.int32), tl.where(head_done, opening, start + BLOCK_M)

    if dk is not None:
        dk_acc *= tl.cast(scale, tl.float32)
        store_rows(head_of(dk, batch, kv_head, ALIGN), block * BLOCK_N, cols < keys, dk_acc, D)
    if dv is not None:
        store_rows(head_of(dv, batch, kv_head, ALIGN), block * BLOCK_N, cols < keys, dv_acc, DV)


class Kept(NamedTuple):
    """What the forward leaves for the backward."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    mask: Tensor | None
    spans: Tensor | None
    seed: Tensor | None
    out: Tensor
    statistics: Tensor


def attention_backward(dout: Tensor | None, dlse: Tensor | None, *rest: Any) -> Tensors:
    *tensors, needs, options = rest
    kept = Kept(*map(_addressable, tensors[:3]), *tensors[3:])
    q, k, v, _, bias = kept[:5]
    dout = torch.zeros_like(kept.out) if dout is None else _addressable(dout)
    dq = empty_in_layout_of(q, q.shape[3]) if needs[0] or needs[4] else None
    dk = empty_in_layout_of(k, k.shape[3]) if needs[1] else None
    dv = empty_in_layout_of(v, v.shape[3]) if needs[2] else None
    dbias = None
    if bias is not None and needs[4]:
        # With an element for each score, no two programs add to the same one.
        whole = torch.are_deterministic_algorithms_enabled()
        dbias = kept.statistics.new_zeros((*q.shape[:3], k.shape[2]) if whole else bias.shape)
    delta = backward_queries(dout, dlse, kept, options, dq, dbias)
    if dk is not None or dv is not None:
        backward_keys(dout, delta, kept, options, dk, dv)
    if dbias is not None and bias is not None:
        dbias = dbias.sum_to_size(bias.shape).to(bias.dtype)
    return dq if needs[0] else None, dk, dv, sink_gradient(kept, delta) if needs[3] else None, dbias, None, None, None


def backward_queries(
    dout: Tensor, dlse: Tensor | None, kept: Kept, options: AttentionOptions, dq: Tensor | None, dbias: Tensor | None
) -> Tensor:
    """Fills dq and adds to dbias, where they are given, and returns delta."""
    q, k, v, _, bias, mask, spans, seed, out, statistics = kept
    batch, heads, queries, _ = q.shape
    delta = statistics.new_empty((batch, heads, statistics.shape[3]))
    config = configs.choose("queries", q, v, bias, mask)
    launch(
        _backward_queries, (batch * heads * ceil_div(queries, config.queries),),
        statistics, delta, None if dlse is None else dlse.contiguous(), *map(head_strides, (out, dout, dq)),
        _over_scores(dbias), *map(head_strides, (q, k, v)), *_terms(bias, mask, options), seed, options.dropout,
        *_sight(spans), *sizes(q, k, heads), *options.band(queries, k.shape[2]),
        **_constants(q, k, v, out, dout), **config.constants(),
    )  # fmt: skip
    return delta


def backward_keys(
    dout: Tensor, delta: Tensor, kept: Kept, options: AttentionOptions, dk: Tensor | None, dv: Tensor | None
) -> None:
    q, k, v, _, bias, mask, spans, seed, _, statistics = kept
    batch, kv_heads, keys, _ = k.shape
    config = configs.choose("keys", q, v, bias, mask)
    launch(
        _backward_keys, (batch * kv_heads * ceil_div(keys, config.keys),),
        statistics, delta, *map(head_strides, (dout, dk, dv, q, k, v)), *_terms(bias, mask, options),
        seed, options.dropout, *_sight(None if spans is None else transposed(spans, keys)), *sizes(q, k, kv_heads),
        *options.band(q.shape[2], keys), **_constants(q, k, v, dout), **config.constants(),
    )  # fmt: skip


def sink_gradient(kept: Kept, delta: Tensor) -> Tensor:
    assert kept.sinks is not None
    share = torch.exp2(kept.sinks[:, None].float() * LOG2_E.value - kept.statistics.sum(2))
    return -(share * delta)[..., : kept.q.shape[2]].sum((0, 2)).to(kept.sinks.dtype)


def empty_in_layout_of(x: Tensor, width: int) -> Tensor:
    """[B, H, S, width], with the heads of a token together if they are in `x`."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        strides = (length * heads * width, width, heads * width, 1)
        return x.new_empty_strided((batch, heads, length, width), strides)
    return x.new_empty((batch, heads, length, width))


def _addressable(x: Tensor) -> Tensor:
    """Kernels take contiguous rows, and offsets within one tile in 32 bits."""
    return x if (x.stride(3) == 1 or x.shape[3] == 1) and x.stride(2) < 1 << 22 else x.contiguous()


def head_strides(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride()[:3])


def _over_scores(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *(x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(4)))


def _terms(bias: Tensor | None, mask: Tensor | None, options: AttentionOptions) -> tuple[Any, ...]:
    return options.scale, options.softcap, _over_scores(bias), _over_scores(mask)


def _sight(spans: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if spans is None else (spans.contiguous(), 2 * spans.shape[2] if spans.shape[0] > 1 else 0)


def sizes(q: Tensor, k: Tensor, owned_heads: int) -> tuple[int, ...]:
    batch, heads, queries, _ = q.shape
    group = heads // max(k.shape[1], 1)
    return batch * owned_heads, configs.section(q, k, owned_heads), heads, group, queries, k.shape[2]


def _constants(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> dict[str, Any]:
    strides = (stride for x in (q, k, v, *others) for stride in (*x.stride()[:3], x.shape[3]))
    return {
        "D": int(q.shape[3]),
        "DV": int(v.shape[3]),
        "ALIGN": 1 if any(stride % 8 for stride in strides) else 8,
        "PRECISION": "ieee" if q.dtype == torch.float32 and not tf32_allowed() else None,
    }
