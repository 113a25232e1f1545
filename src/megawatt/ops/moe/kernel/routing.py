"""Sorts the pairs of a token and one of its experts by expert, with a stable counting sort."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_BLOCK, _SMALL_BLOCK = 128, 32
_EXPERTS = tl.constexpr(128)


class Routing(NamedTuple):
    """The (token, expert) pairs, sorted by expert. Each that is not skipped has a row in the grouped GEMMs."""

    ends: Tensor  # int32 [experts]: the row after each expert's last
    tokens: Tensor  # int32 [pairs]: each row's token
    scores: Tensor  # fp32 [pairs]: each row's routing weight
    rows: Tensor  # int32 [tokens, top_k]: each pair's row, or -1


@triton.jit
def _load_experts(indices_ptr, own, pairs, experts):
    """Returns the experts of the pairs `own`, with -1 for those that are skipped."""
    indices = tl.load(indices_ptr + own, own < pairs, -1)
    return tl.where((indices >= 0) & (indices < experts), indices, -1).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"])
def count_pairs_kernel(indices_ptr, counts_ptr, pairs, experts, BLOCK: tl.constexpr):
    """A program owns BLOCK pairs, and stores how many chose each expert into its column of [experts, programs]."""
    chosen = _load_experts(indices_ptr, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), pairs, experts)
    for first in range(0, experts, BLOCK):
        each = first + tl.arange(0, BLOCK)
        counts = tl.sum((each[:, None] == chosen[None, :]).to(tl.int32), 1)
        tl.store(counts_ptr + each.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), counts, each < experts)


@triton.jit(do_not_specialize=["pairs"])
def place_pairs_kernel(
    indices_ptr, weights_ptr, running_ptr, ends_ptr, tokens_ptr, scores_ptr, rows_ptr, pairs, experts, top_k,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns the same BLOCK pairs. The running sum of the counts says where its pairs of each expert end.

    A lone program, as in decoding, is given no such sum and counts for itself. Skipped pairs take no row, so `tokens`
    and `scores` are zeroed from the last expert's end.
    """
    own, blocks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.cast(tl.num_programs(0), tl.int64)
    chosen = _load_experts(indices_ptr, own, pairs, experts)
    is_kept = chosen >= 0
    is_earlier = (chosen[:, None] == chosen[None, :]) & (own[None, :] < own[:, None])
    if running_ptr is None:
        rows = tl.sum((is_earlier | (is_kept[None, :] & (chosen[None, :] < chosen[:, None]))).to(tl.int32), 1)
        kept = tl.sum(is_kept.to(tl.int32))
    else:
        from_here = tl.sum(((chosen[:, None] == chosen[None, :]) & ~is_earlier).to(tl.int32), 1)
        rows = tl.load(running_ptr + chosen * blocks + tl.program_id(0), is_kept, 0) - from_here
        kept = tl.load(running_ptr + experts * blocks - 1)
    tl.store(rows_ptr + own, tl.where(is_kept, rows, -1), own < pairs)
    tl.store(tokens_ptr + rows, own // top_k, is_kept)
    tl.store(scores_ptr + rows, tl.load(weights_ptr + own, is_kept, 0.0).to(tl.float32), is_kept)
    tl.store(tokens_ptr + own, 0, (own >= kept) & (own < pairs))
    tl.store(scores_ptr + own, 0.0, (own >= kept) & (own < pairs))
    for first in range(tl.program_id(0) * _EXPERTS, experts, tl.num_programs(0) * _EXPERTS):
        each = first + tl.arange(0, _EXPERTS)
        if running_ptr is None:
            ends = tl.sum((is_kept[None, :] & (chosen[None, :] <= each[:, None])).to(tl.int32), 1)
        else:
            ends = tl.load(running_ptr + (each + 1) * blocks - 1, each < experts, 0)
        tl.store(ends_ptr + each, ends, each < experts)


def route(indices: Tensor, weights: Tensor, experts: int) -> Routing:
    indices, pairs, top_k = indices.contiguous(), indices.numel(), indices.shape[-1]
    blocks, running = max(ceil_div(pairs, _BLOCK), 1), None
    if blocks > 1:
        counts = indices.new_empty(experts * blocks, dtype=torch.int32)
        launch(count_pairs_kernel, (blocks,), indices, counts, pairs, experts, BLOCK=_BLOCK)
        running = counts.cumsum(0, dtype=torch.int32)
    ends, tokens = (indices.new_empty(size, dtype=torch.int32) for size in (experts, pairs))
    scores, rows = ends.new_empty(pairs, dtype=torch.float32), ends.new_empty((indices.shape[:-1].numel(), top_k))
    launch(
        place_pairs_kernel, (blocks,),
        indices, weights.contiguous(), running, ends, tokens, scores, rows, pairs, experts, top_k,
        BLOCK=_SMALL_BLOCK if isinstance(pairs, int) and pairs <= _SMALL_BLOCK else _BLOCK,
    )  # fmt: skip
    return Routing(ends, tokens, scores, rows)
