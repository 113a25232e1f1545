"""FP8 attention in portable Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.fp8.kernel.launcher import quantize_and_attend
from megawatt.ops.attention.fp8.kernel.quantize import fragment_order, quantize, to_int8, value_offsets
from megawatt.ops.attention.fp8.problem import BLOCK, SCORE_UNIT, STEP, TOP_CODE, QuantizedHeads
from megawatt.ops.attention.kernel.arguments import by_head
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.softmax import LOWEST

_ROWS = 64


@triton.jit(do_not_specialize=["heads", "group_size", "seqlen_q", "seqlen_k"])
def fp8_attention_kernel(
    q_ptr, q_scales_ptr, k_ptr, v_ptr, terms_ptr, v_moments_ptr, key_ends_ptr, out,
    heads, group_size, seqlen_q, seqlen_k,
    D: tl.constexpr, DV: tl.constexpr, OUT_COLS: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, SCORE_UNIT: tl.constexpr, TOP_CODE: tl.constexpr,
):  # fmt: skip
    """One program owns ROWS queries of one head, and runs the online softmax over STEP keys at a time.

    Each step's PV starts from zero and is then added in fp32, since FP8 tensor cores keep too few bits of a long sum.
    """
    row_blocks, blocks = tl.cdiv(seqlen_q, ROWS), tl.cdiv(seqlen_k, STEP) * (STEP // BLOCK)
    index, first_row = (tl.program_id(0) // row_blocks).to(tl.int64), tl.program_id(0) % row_blocks * ROWS
    rows, keys, cols, v_cols = first_row + tl.arange(0, ROWS), tl.arange(0, STEP), tl.arange(0, D), tl.arange(0, DV)
    row_mask, kv_index = rows < seqlen_q, index // group_size
    q = tl.load(q_ptr + (index * seqlen_q + rows)[:, None] * D + cols[None, :], row_mask[:, None], other=0)
    q_scales = tl.load(q_scales_ptr + index * seqlen_q + rows, row_mask, other=0)
    k_ptr += kv_index * blocks * BLOCK * D
    v_ptr += kv_index * blocks * BLOCK * DV
    terms_ptr += index * blocks * (BLOCK + 4)
    acc, sums = tl.zeros([ROWS, DV], tl.float32), tl.zeros([ROWS], tl.float32)
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    end = tl.load(key_ends_ptr + index // heads)
    if CAUSAL:
        end = tl.minimum(first_row + ROWS + seqlen_k - seqlen_q, end)
    for first_key in range(0, end, STEP):
        k = tl.load(k_ptr + fragment_order(keys, 4)[None, :] * D + cols[:, None])  # [D, STEP]
        products = tl.dot(q, k, out_dtype=tl.int32).to(tl.float32)  # [ROWS, D] @ [D, STEP]
        block_ptrs = terms_ptr + keys[None, :] // BLOCK * (BLOCK + 4)
        k_scales, bias = tl.load(block_ptrs + BLOCK), tl.load(block_ptrs + keys[None, :] % BLOCK)
        scores = products * (q_scales[:, None] * k_scales) + bias
        scores = scores.to(tl.float16).to(tl.float32) * SCORE_UNIT
        if CAUSAL:
            scores = tl.where(first_key + keys[None, :] <= rows[:, None] + seqlen_k - seqlen_q, scores, float("-inf"))
        step_max = tl.maximum(tl.max(scores, 1), LOWEST)
        codes = 8 * (scores - step_max[:, None]) + TOP_CODE
        codes = tl.where(codes == codes, tl.maximum(codes, 0), TOP_CODE + 1)  # e4m3's NaN
        probs = to_int8(codes).to(tl.float8e4nv, bitcast=True)
        v = tl.load(v_ptr + value_offsets(DV, BLOCK, STEP))  # [STEP, DV]
        new_max = tl.maximum(row_max, step_max)
        decay, weight = tl.exp2(row_max - new_max), tl.exp2(step_max - new_max)
        partial = tl.dot(probs, v)  # [ROWS, STEP] @ [STEP, DV]
        acc = acc * decay[:, None] + partial * (weight * tl.load(terms_ptr + BLOCK + 1))[:, None]
        sums, row_max = sums * decay + tl.sum(probs.to(tl.float32), 1) * weight, new_max
        k_ptr, v_ptr, terms_ptr = k_ptr + STEP * D, v_ptr + STEP * DV, terms_ptr + STEP // BLOCK * (BLOCK + 4)
    result = acc / sums[:, None] + tl.load(v_moments_ptr + kv_index * 2 * DV + v_cols)[None, :]
    out_ptr, stride_batch, stride_head, stride_row = out
    out_ptr += index // heads * stride_batch + index % heads * stride_head + rows[:, None].to(tl.int64) * stride_row
    out_mask = row_mask[:, None] & (v_cols < OUT_COLS)[None, :]
    tl.store(out_ptr + v_cols[None, :], tl.where(sums[:, None] == 0, 0, result), out_mask)


def attend(heads: QuantizedHeads, out: Tensor, seqlen_k: int, causal: bool) -> None:
    count, seqlen_q, head_dim = heads.q.shape
    launch(
        fp8_attention_kernel, (count * ceil_div(seqlen_q, _ROWS),), *heads, by_head(out),
        out.shape[1], count // len(heads.k), seqlen_q, seqlen_k,
        D=head_dim, DV=heads.v.shape[2], OUT_COLS=out.shape[3], CAUSAL=causal, ROWS=_ROWS, BLOCK=BLOCK,
        STEP=STEP, SCORE_UNIT=SCORE_UNIT, TOP_CODE=TOP_CODE, num_warps=8, num_stages=1,
    )  # fmt: skip


def fp8_attention_forward(*arguments: Any) -> tuple[Tensor]:
    return quantize_and_attend(quantize, attend, *arguments)
