"""The kernel that rotates q and k in one launch. Without a norm, its transposed rotation is also the backward."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.ops.rope.kernel.heads import (
    empty_in_layout_of,
    head_arguments,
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
from megawatt.runtime.launch import launch


@triton.jit
def rotate_tile(
    x_rows, y_rows, weight_ptr, tables, place, mask, eps, offset, transposed,
    D: tl.constexpr, HALF: tl.constexpr, TABLES: tl.constexpr, AT_END: tl.constexpr, INTERLEAVED: tl.constexpr,
    INTERLEAVED_OUT: tl.constexpr,
):  # fmt: skip
    a, b, rest = load_heads(x_rows, mask, D, HALF, AT_END, INTERLEAVED)
    if eps is not None:
        scale_a, scale_b, scale_rest = load_scales(weight_ptr, offset, a.shape[0], D, HALF, AT_END, INTERLEAVED)
        a, b, rest, _ = normalize(a, b, rest, eps, mask, D, HALF)
        a, b, rest = a * scale_a, b * scale_b, rest * scale_rest
    a, b = rotate(a, b, tables, place, mask, transposed, HALF, TABLES, INTERLEAVED)
    store_heads(y_rows, mask, a, b, rest, D, HALF, AT_END, INTERLEAVED_OUT)


@triton.jit(do_not_specialize=["seq_len", "q_heads", "k_heads", "transposed"])
def rope_kernel(
    cos_ptr, sin_ptr, stride_table_batch, stride_table_token, q_ptr, q_strides, k_ptr, k_strides,
    q_out_ptr, q_out_strides, k_out_ptr, k_out_strides, q_weight_ptr, k_weight_ptr, seq_len, q_heads, k_heads,
    eps, offset, transposed,
    Q_DIM: tl.constexpr, K_DIM: tl.constexpr, HALF: tl.constexpr, TABLES: tl.constexpr, AT_END: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A program owns TOKENS tokens of HEADS heads of q or of k, and reads and writes them once.

    Given an `eps`, it first applies RMSNorm to each head, in registers. HALF is half the rotary dimension.
    """
    q_blocks = tl.cdiv(q_heads, HEADS)
    head_blocks = q_blocks + tl.cdiv(k_heads, HEADS)
    head_block, token_block = tl.program_id(0) % head_blocks, tl.program_id(0) // head_blocks
    tables = (cos_ptr, sin_ptr, stride_table_batch, stride_table_token)
    if head_block < q_blocks:
        place, mask = locate(token_block, head_block, seq_len, q_heads, TOKENS, HEADS)
        rotate_tile(
            rows_at(q_ptr, q_strides, place), rows_at(q_out_ptr, q_out_strides, place), q_weight_ptr,
            tables, place, mask, eps, offset, transposed,
            Q_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT,
        )  # fmt: skip
    else:
        place, mask = locate(token_block, head_block - q_blocks, seq_len, k_heads, TOKENS, HEADS)
        rotate_tile(
            rows_at(k_ptr, k_strides, place), rows_at(k_out_ptr, k_out_strides, place), k_weight_ptr,
            tables, place, mask, eps, offset, transposed,
            K_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT,
        )  # fmt: skip


def launch_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor | None],
    options: RopeOptions,
    *,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    q, k = with_dense_heads(q), with_dense_heads(k)
    q_out = empty_in_layout_of(q, torch.float32 if options.q_in_fp32 else q.dtype)
    k_out = empty_in_layout_of(k, torch.float32 if options.k_in_fp32 else k.dtype)
    tiling, layouts = tiling_of(q, k, cos, options), (options.interleaved, options.interleaved_out)
    launch(
        rope_kernel, (tiling.token_blocks * tiling.head_blocks,), *table_arguments(cos, sin),
        *head_arguments(q), *head_arguments(k), *head_arguments(q_out), *head_arguments(k_out),
        *map(contiguous, weights), q.shape[2], q.shape[1], k.shape[1], options.eps, options.offset, int(transposed),
        INTERLEAVED=layouts[transposed], INTERLEAVED_OUT=layouts[not transposed], **tiling.constants, num_warps=4,
    )  # fmt: skip
    return q_out, k_out
