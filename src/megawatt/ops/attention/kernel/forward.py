"""The forward: the walk over the keys, and the kernel that gives each head's queries their own tiles."""

import triton
import triton.language as tl

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, AttentionResults, by_head, constants, score_terms, sizes
from megawatt.ops.attention.kernel.masks import hide_masked, plan_walk, start_of, survey
from megawatt.ops.attention.kernel.scores import ScoreTerms, make_scores, score_factor
from megawatt.ops.attention.kernel.spans import hide_edges, visible, visible_to_block
from megawatt.ops.attention.kernel.statistics import close_softmax
from megawatt.ops.attention.kernel.tiles import (
    gather,
    head_of,
    load_rows,
    locate,
    padded,
    row_products,
    rows_of,
    scatter,
)
from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import dropout_factor


@triton.jit
def _load_keys(tensor, source, start, col_mask, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    batch, kv_head, pages_ptr, page_size = source
    if pages_ptr is None:
        return load_rows(head_of(tensor, batch, kv_head, ALIGN), start, col_mask, WIDTH)
    else:
        cols = (start + tl.arange(0, col_mask.shape[0])).to(tl.uint32)
        page = tl.load(pages_ptr + cols // page_size.to(tl.uint32), col_mask, 0)
        return gather(rows_of(tensor, page, kv_head, cols % page_size.to(tl.uint32), ALIGN), col_mask, WIDTH)


@triton.jit
def walk_keys(
    q_tile, k, v, source, terms, bits, place, sight, bounds, walk,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The online softmax of a tile's rows: their weighted values, base-2 maximum and sum of weights.

    `source` is (batch, kv_head, pages_ptr, page_size). `place` is (matrices, heads, rows), with an entry for each
    row. `walk` is (opening, first step, end step). Only the blocks at the edges of `bounds` are masked.
    """
    BLOCK_M: tl.constexpr = q_tile.shape[0]
    batch, queries = source[0], sight[2]
    matrices, heads, rows = place
    any_first, any_end, all_first, all_end = bounds
    first, end = visible(sight, batch, rows)
    factor = score_factor(terms)
    top, total = tl.full([BLOCK_M], -float("inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, padded(DV)], tl.float32)
    for step in range(walk[1], walk[2]):
        start = start_of(step, walk[0], BLOCK_N)
        cols = start + tl.arange(0, BLOCK_N)
        col_mask = (cols >= any_first) & (cols < any_end)
        products = row_products(q_tile, _load_keys(k, source, start, col_mask, D, ALIGN), PRECISION)
        scores, _ = make_scores(
            products, terms, (batch, heads[:, None], rows[:, None], cols[None, :]), (rows < queries)[:, None],
            q_tile.dtype == tl.float32,
        )  # fmt: skip
        scores = hide_masked(scores, bits, batch, heads, rows, rows < queries, start, -float("inf"))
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
        if terms.seed_ptr is not None:
            seed = tl.load(terms.seed_ptr)
            weights *= dropout_factor(seed, matrices[:, None], rows[:, None], cols[None, :], terms.dropout)
        v_tile = _load_keys(v, source, start, col_mask, DV, ALIGN)
        acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None], input_precision=PRECISION)
    return acc, top * factor, total


@triton.jit(do_not_specialize=["matrices", "section", *SIZES])
def attention_forward_kernel(
    statistics_ptr, lse_ptr, sinks_ptr, out, q, k, v, bits, lists,
    scale, softcap, bias, slopes, anchors, seed_ptr, dropout,
    matrices, section, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M queries of one head. Their output and running softmax stay in registers while it
    walks the keys that any of them sees.
    """
    matrix, block = locate(tl.program_id(0), matrices, tl.cdiv(queries, BLOCK_M), section, LAST_FIRST=True)
    batch, head = matrix // heads, matrix % heads
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    place = (tl.zeros_like(rows) + matrix, tl.zeros_like(rows) + head, rows)
    sight = (spans_ptr, stride_spans, queries, keys, behind, ahead)
    bounds = visible_to_block(sight, batch, block * BLOCK_M, BLOCK_M)
    opening, steps = plan_walk(lists, batch, head, block, bounds[0], bounds[1], BLOCK_N)
    acc, top, total = walk_keys(
        load_rows(head_of(q, batch, head, ALIGN), block * BLOCK_M, rows < queries, D), k, v,
        (batch, head // group, None, None), ScoreTerms(scale, softcap, bias, slopes, anchors, seed_ptr, dropout), bits,
        place, sight, bounds, (opening, 0, steps), D, DV, ALIGN, PRECISION, BLOCK_N,
    )  # fmt: skip
    acc *= close_softmax(top, total, (statistics_ptr, lse_ptr, sinks_ptr), place, queries, bias is not None)[:, None]
    scatter(rows_of(out, batch, head, rows, ALIGN), rows < queries, acc, DV)


def tiled_forward(operands: Operands, options: AttentionOptions, results: AttentionResults) -> None:
    batch, heads, queries, _ = operands.q.shape
    config = configs.tiles("forward", operands, options)
    launch(
        attention_forward_kernel, (batch * heads * ceil_div(queries, config.queries),),
        results.statistics, results.lse, operands.sinks, *map(by_head, (results.out, *operands[:3])),
        *survey(operands.mask, operands.keys, share=config.queries, step=config.keys), *score_terms(operands, options),
        batch * heads, configs.section(operands, heads), *sizes(operands, options, operands.spans),
        **constants(operands, results.out), **config.constants(),
    )  # fmt: skip
