"""Sums over a token's rows or an expert's. Each is gathered in a fixed order, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import Rows
from megawatt.ops.moe.kernel.routing import Routing
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import load_tile, row_sum, row_tile, store_tile, tile_rows


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    out_ptr, y_ptr, rows_ptr, scores_ptr, stride_y, tokens, width,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the output, and adds each token's TOP_K rows of y, times their scores if it has them."""
    col_blocks = tl.cdiv(width, COLS)
    own = tile_rows(tl.program_id(0) // col_blocks, ROWS)
    cols = tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)[None, :]
    total = tl.zeros([ROWS, COLS], tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        rows = tl.load(rows_ptr + own * TOP_K + choice, own < tokens, -1).to(tl.int64)
        y = load_tile(y_ptr, stride_y, rows, cols, (rows >= 0) & (cols < width))
        total += y if scores_ptr is None else y * tl.load(scores_ptr + rows, rows >= 0, 0.0)
    store_tile(out_ptr, width, own, cols, (own < tokens) & (cols < width), total)


def combine(y: Tensor, routing: Routing, leading: torch.Size, is_weighted: bool) -> Tensor:
    """Returns the sum of each token's rows of y, with the tokens in the shape `leading`."""
    (tokens, top_k), width = routing.rows.shape, y.shape[1]
    out, tile = y.new_empty((*leading, width)), row_tile(width, max_cols=1024, elements=1024, per_thread=8)
    if not top_k:
        return out.zero_()
    launch(
        combine_kernel, (ceil_div(tokens, tile.rows) * ceil_div(width, tile.cols),),
        out, y, routing.rows, routing.scores if is_weighted else None, y.stride(0), tokens, width,
        TOP_K=top_k, **tile.constants(),
    )  # fmt: skip
    return out


@triton.jit
def expert_sums_kernel(
    out_ptr, x_ptr, ends_ptr, index_ptr, scores_ptr, stride_x, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns COLS columns of one expert, and adds up that expert's rows."""
    col_blocks = tl.cdiv(width, COLS)
    expert, cols = tl.program_id(0) // col_blocks, tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)
    end, total = tl.load(ends_ptr + expert), tl.zeros([ROWS, COLS], tl.float32)
    for first in range(tl.load(ends_ptr + expert - 1, expert > 0, 0), end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        sources = rows if index_ptr is None else tl.load(index_ptr + rows, rows < end, 0)
        x = load_tile(x_ptr, stride_x, sources.to(tl.int64), cols[None, :], (rows < end) & (cols < width)[None, :])
        total += x if scores_ptr is None else x * tl.load(scores_ptr + rows, rows < end, 0.0)
    tl.store(out_ptr + tl.cast(expert, tl.int64) * width + cols, tl.sum(total, 0), cols < width)


def expert_sums(x: Rows, routing: Routing, is_weighted: bool) -> Tensor:
    """Returns the sum of each expert's rows, which is a bias's gradient."""
    ends, width = routing.ends, x.values.shape[1]
    out = x.values.new_empty((len(ends), width))
    launch(
        expert_sums_kernel, (len(ends) * ceil_div(width, 64),),
        out, x.values, ends, x.sources, routing.scores if is_weighted else None, x.values.stride(0), width,
        ROWS=128, COLS=64, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["pairs"])
def score_gradients_kernel(
    out_ptr, partials_ptr, rows_ptr, bias_terms, pairs, parts, top_k, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns ROWS pairs. It adds their partial gradients, and the dot of dy with their experts' last bias."""
    own = tile_rows(tl.program_id(0), ROWS)
    rows = tl.load(rows_ptr + own, own < pairs, -1)
    total = tl.zeros([ROWS, 1], tl.float32)
    for part in range(parts):
        total += tl.load(partials_ptr + tl.cast(part, tl.int64) * pairs + rows, rows >= 0, 0.0)
    if len(bias_terms) > 0:
        indices_ptr, dy_ptr, bias_ptr, stride_dy, stride_bias, width = bias_terms
        experts, products = tl.load(indices_ptr + own, rows >= 0, 0).to(tl.int64), tl.zeros([ROWS, COLS], tl.float32)
        for first in range(0, width, COLS):
            cols = first + tl.arange(0, COLS)[None, :]
            mask = (rows >= 0) & (cols < width)
            dy = load_tile(dy_ptr, stride_dy, own // top_k, cols, mask)
            products += dy * load_tile(bias_ptr, stride_bias, experts, cols, mask)
        total += row_sum(products)
    tl.store(out_ptr + own, total, own < pairs)


def score_gradients(
    partials: Tensor, routing: Routing, like: Tensor, indices: Tensor, dy: Tensor, bias: Tensor | None
) -> Tensor:
    """Returns the routing weights' gradient, from its partial sums [parts, rows]. A skipped pair's is zero."""
    out, rows = like.new_empty(like.shape), 128 if bias is None else 16
    bias_terms = () if bias is None else (indices.contiguous(), dy, bias, dy.stride(0), bias.stride(0), dy.shape[1])
    launch(
        score_gradients_kernel, (ceil_div(out.numel(), rows),),
        out, partials, routing.rows, bias_terms, out.numel(), len(partials), like.shape[-1], ROWS=rows, COLS=256,
    )  # fmt: skip
    return out
