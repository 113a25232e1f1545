"""The forward of few queries: the heads of a group share a tile, and programs share out its keys."""

import torch
import triton
import triton.language as tl

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import SIZES, AttentionResults, by_head, constants, score_terms, sizes
from megawatt.ops.attention.kernel.forward import walk_keys
from megawatt.ops.attention.kernel.masks import plan_walk, survey
from megawatt.ops.attention.kernel.scores import ScoreTerms
from megawatt.ops.attention.kernel.spans import visible
from megawatt.ops.attention.kernel.statistics import close_softmax
from megawatt.ops.attention.kernel.tiles import gather, padded, rows_of, scatter
from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.softmax import LOWEST

_TAIL = tl.constexpr(16)  # of a partial result, after its values: the maximum, the sum, and room to stay aligned


@triton.jit
def _partial(partials_ptr, matrix, row, split, queries, splits, DV: tl.constexpr):
    return partials_ptr + ((tl.cast(matrix, tl.int64) * queries + row) * splits + split) * (padded(DV) + _TAIL)


@triton.jit(do_not_specialize=["stride_pages", "page_size", "splits", *SIZES])
def attention_split_kv_kernel(
    statistics_ptr, lse_ptr, sinks_ptr, partials_ptr, out, q, k, v, bits, lists,
    scale, softcap, bias, slopes, anchors, seed_ptr, dropout,
    pages_ptr, stride_pages, page_size, splits, spans_ptr, heads, group, stride_spans, queries, keys, behind, ahead,
    D: tl.constexpr, DV: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M pairs of a query and a head, all of one group, so that each key is read once. It walks
    an even share of the keys that they see, which it finds on the device.
    """
    blocks = tl.cdiv(queries * group, BLOCK_M)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    batch, kv_head, block = tile // blocks // (heads // group), tile // blocks % (heads // group), tile % blocks
    pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, head = pairs // group, kv_head * group + pairs % group
    place = (batch * heads + head, head, rows)
    sight = (spans_ptr, stride_spans, queries, keys, behind, ahead)
    any_first, all_end = visible(sight, batch, block * BLOCK_M // group)
    all_first, any_end = visible(sight, batch, ((block + 1) * BLOCK_M - 1) // group)
    opening, steps = plan_walk(lists, batch, kv_head, 0, any_first, any_end, BLOCK_N)
    share = tl.cdiv(steps, splits)
    if pages_ptr is not None:
        pages_ptr += batch.to(tl.int64) * stride_pages
    acc, top, total = walk_keys(
        gather(rows_of(q, batch, head, rows, ALIGN), rows < queries, D), k, v, (batch, kv_head, pages_ptr, page_size),
        ScoreTerms(scale, softcap, bias, slopes, anchors, seed_ptr, dropout), bits, place, sight,
        (any_first, any_end, all_first, all_end), (opening, split * share, tl.minimum((split + 1) * share, steps)),
        D, DV, ALIGN, PRECISION, BLOCK_N,
    )  # fmt: skip
    if partials_ptr is None:
        pointers = (statistics_ptr, lse_ptr, sinks_ptr)
        acc *= close_softmax(top, total, pointers, place, queries, bias is not None)[:, None]
        scatter(rows_of(out, batch, head, rows, ALIGN), rows < queries, acc, DV)
    else:
        ptrs = _partial(partials_ptr, place[0], rows, split, queries, splits, DV)
        scatter(ptrs, rows < queries, acc, padded(DV))
        tl.store(ptrs + padded(DV), top, rows < queries)
        tl.store(ptrs + padded(DV) + 1, total, rows < queries)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def attention_combine_kernel(
    statistics_ptr, lse_ptr, sinks_ptr, partials_ptr, out, heads, queries, splits,
    DV: tl.constexpr, BIASED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program joins the splits of one query and head, in a fixed order."""
    matrix, row = tl.program_id(0) // queries, tl.program_id(0) % queries
    top, total = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
    acc = tl.zeros([1, padded(DV)], tl.float32)
    for opening in range(0, splits, BLOCK):
        split = opening + tl.arange(0, BLOCK)
        ptrs = _partial(partials_ptr, matrix, row, split, queries, splits, DV)
        values = gather(ptrs, split < splits, padded(DV))
        tops = tl.load(ptrs + padded(DV), split < splits, -float("inf"))
        totals = tl.load(ptrs + padded(DV) + 1, split < splits, 0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        decay, weights = tl.exp2(top - new_top), tl.exp2(tops - new_top)
        top, total = new_top, total * decay + tl.sum(totals * weights, 0)
        acc = acc * decay[:, None] + tl.sum(values * weights[:, None], 0)[None, :]
    rows = row + tl.arange(0, 1)
    pointers = (statistics_ptr, lse_ptr, sinks_ptr)
    acc *= close_softmax(top, total, pointers, (matrix, matrix % heads, rows), queries, BIASED)[:, None]
    scatter(rows_of(out, matrix // heads, matrix % heads, rows, 1), rows < queries, acc, DV)


def split_forward(operands: Operands, options: AttentionOptions, results: AttentionResults) -> None:
    q, k, v, pages = *operands[:3], operands.pages
    (batch, heads, queries, _), group, width = q.shape, q.shape[1] // k.shape[1], padded(v.shape[3])
    config, splits = configs.split_tiles(operands, options)
    partials = None
    if splits > 1:
        partials = q.new_empty((batch, heads, queries, splits, width + _TAIL.value), dtype=torch.float32)
    outputs = results.statistics, results.lse, operands.sinks, partials, by_head(results.out)
    launch(
        attention_split_kv_kernel, (batch * k.shape[1] * ceil_div(queries * group, config.queries) * splits,),
        *outputs, *map(by_head, (q, k, v)),
        *survey(operands.mask, operands.keys, share=queries, step=config.keys, merged=group),
        *score_terms(operands, options), pages, 0 if pages is None else pages.stride(0), k.shape[2], splits,
        *sizes(operands, options, operands.spans), **constants(operands, results.out), **config.constants(),
    )  # fmt: skip
    if partials is not None:
        launch(
            attention_combine_kernel, (batch * heads * queries,), *outputs, heads, queries, splits,
            DV=v.shape[3], BIASED=operands.bias is not None, BLOCK=min(64, 8192 // width),
        )  # fmt: skip
