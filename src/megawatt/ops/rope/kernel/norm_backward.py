"""The backward of RMSNorm and RoPE together, for q and k in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.ops.norm.kernel.backward import sum_partials
from megawatt.ops.rope.kernel.heads import (
    empty_in_layout_of,
    head_arguments,
    head_mean,
    load_heads,
    load_scales,
    locate,
    normalize,
    rotate,
    rows_at,
    store_heads,
    table_arguments,
    tiling_of,
    with_dense_heads,
)
from megawatt.ops.rope.options import RopeOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch

_PROGRAMS_PER_SM = 4  # of 128 threads, which fit at up to 128 registers each


@triton.jit
def _differentiate_heads(
    dy_ptr, dy_strides, x_ptr, x_strides, dx_ptr, dx_strides, weight_ptr, partials_ptr, tables, token_blocks,
    head_block, seq_len, n_heads, eps, offset,
    SIDE: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, TABLES: tl.constexpr, AT_END: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Works through a range of token blocks of q (SIDE 0) or of k (SIDE 1)."""
    ROWS: tl.constexpr = TOKENS * HEADS
    dweight_a = tl.zeros([ROWS, triton.next_power_of_2(HALF)], tl.float32)
    dweight_b = tl.zeros([ROWS, triton.next_power_of_2(HALF)], tl.float32)
    dweight_rest = tl.zeros([ROWS, triton.next_power_of_2(D - 2 * HALF if D > 2 * HALF else 1)], tl.float32)
    first, end, step = token_blocks
    for token_block in range(first, end, step):
        place, mask = locate(token_block, head_block, seq_len, n_heads, TOKENS, HEADS)
        a, b, rest = load_heads(rows_at(x_ptr, x_strides, place), mask, D, HALF, AT_END, INTERLEAVED)
        da, db, drest = load_heads(rows_at(dy_ptr, dy_strides, place), mask, D, HALF, AT_END, INTERLEAVED_OUT)
        da, db = rotate(da, db, tables, place, mask, 1, HALF, TABLES, INTERLEAVED)
        a, b, rest, rstd = normalize(a, b, rest, eps, mask, D, HALF)
        dweight_a += da * a
        dweight_b += db * b
        dweight_rest += drest * rest
        if dx_ptr is not None:
            scale_a, scale_b, scale_rest = load_scales(weight_ptr, offset, ROWS, D, HALF, AT_END, INTERLEAVED)
            da, db, drest = da * scale_a, db * scale_b, drest * scale_rest
            dot = head_mean(da * a + db * b, drest * rest, D, HALF)
            da, db, drest = (da - a * dot) * rstd, (db - b * dot) * rstd, (drest - rest * dot) * rstd
            store_heads(rows_at(dx_ptr, dx_strides, place), mask, da, db, drest, D, HALF, AT_END, INTERLEAVED)
    if partials_ptr is not None:
        sides = tl.arange(0, 2)[:, None]  # [2, 1]
        own = sides == SIDE
        store_heads(
            partials_ptr + (2 * tl.program_id(0).to(tl.int64) + sides) * D, sides < 2,
            tl.where(own, tl.sum(dweight_a, 0, keep_dims=True), 0.0),
            tl.where(own, tl.sum(dweight_b, 0, keep_dims=True), 0.0),
            tl.where(own, tl.sum(dweight_rest, 0, keep_dims=True), 0.0),
            D, HALF, AT_END, INTERLEAVED,
        )  # fmt: skip


@triton.jit(do_not_specialize=["token_blocks", "seq_len", "q_heads", "k_heads"])
def norm_rope_backward_kernel(
    cos_ptr, sin_ptr, stride_table_batch, stride_table_token, dq_out_ptr, dq_out_strides, dk_out_ptr, dk_out_strides,
    q_ptr, q_strides, k_ptr, k_strides, dq_ptr, dq_strides, dk_ptr, dk_strides, q_weight_ptr, k_weight_ptr,
    partials_ptr, token_blocks, seq_len, q_heads, k_heads, eps, offset,
    Q_DIM: tl.constexpr, K_DIM: tl.constexpr, HALF: tl.constexpr, TABLES: tl.constexpr, AT_END: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A program owns HEADS heads of q or of k, and strides over the blocks of TOKENS tokens.

    It rotates the gradient back, recomputes rstd from the input, and applies RMSNorm's backward. The weight's gradient
    stays in registers, and becomes the program's two rows of `partials`, for q and for k, of which one is zero. So the
    reduction needs no atomics and is deterministic.
    """
    q_blocks = tl.cdiv(q_heads, HEADS)
    head_blocks = q_blocks + tl.cdiv(k_heads, HEADS)
    head_block = tl.program_id(0) % head_blocks
    own_blocks = (tl.program_id(0) // head_blocks, token_blocks, tl.num_programs(0) // head_blocks)
    tables = (cos_ptr, sin_ptr, stride_table_batch, stride_table_token)
    if head_block < q_blocks:
        _differentiate_heads(
            dq_out_ptr, dq_out_strides, q_ptr, q_strides, dq_ptr, dq_strides, q_weight_ptr, partials_ptr, tables,
            own_blocks, head_block, seq_len, q_heads, eps, offset,
            0, Q_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT, TOKENS, HEADS,
        )  # fmt: skip
    else:
        _differentiate_heads(
            dk_out_ptr, dk_out_strides, k_ptr, k_strides, dk_ptr, dk_strides, k_weight_ptr, partials_ptr, tables,
            own_blocks, head_block - q_blocks, seq_len, k_heads, eps, offset,
            1, K_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT, TOKENS, HEADS,
        )  # fmt: skip


def norm_rope_backward(
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor | None],
    needs: Sequence[bool],
    options: RopeOptions,
) -> Tensors:
    """Returns those of the gradients of q, k and their two weights that `needs` asks for."""
    (dq_out, dk_out), (q, k) = map(with_dense_heads, grads), map(with_dense_heads, inputs)
    dq, dk = (empty_in_layout_of(x, x.dtype) if needed else None for x, needed in zip((q, k), needs[:2], strict=True))
    dweights = [
        weight.new_empty(weight.shape) if weight is not None and needed else None
        for weight, needed in zip(weights, needs[2:], strict=True)
    ]
    tiling = tiling_of(dq_out, dk_out, cos, options)
    programs, partials = tiling.token_blocks * tiling.head_blocks, None
    if any(needs[2:]):  # a persistent grid keeps the partial sums few
        per_head_block = ceil_div(device_info(q).sm_count * _PROGRAMS_PER_SM, max(tiling.head_blocks, 1))
        programs = torch.sym_min(programs, per_head_block * tiling.head_blocks)
        partials = q.new_empty((programs, 2, q.shape[3]), dtype=torch.float32)
    launch(
        norm_rope_backward_kernel, (programs,), *table_arguments(cos, sin),
        *(argument for x in (dq_out, dk_out, q, k, dq, dk) for argument in head_arguments(x)),
        *map(contiguous, weights), partials, tiling.token_blocks, q.shape[2], dq_out.shape[1], dk_out.shape[1],
        options.eps, options.offset,
        INTERLEAVED=options.interleaved, INTERLEAVED_OUT=options.interleaved_out, **tiling.constants, num_warps=4,
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, *dweights)
    return dq, dk, *dweights
