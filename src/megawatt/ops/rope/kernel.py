"""Rotary position embedding (RoPE) of q and k in one launch. The backward applies the transposed rotation."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.rope.op import RopeOptions
from megawatt.ops.rope.reference import rotate_half
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch


@triton.jit
def _load_pairs(row_ptrs, mask, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Returns the first and the second elements of the pairs in each row, each [rows, PAIRS]."""
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(row_ptrs + cols, mask & (cols < 2 * HALF), 0.0).to(tl.float32)
        return tl.split(tl.reshape(both, [both.shape[0], PAIRS, 2]))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        first = tl.load(row_ptrs + cols, mask & (cols < HALF), 0.0)
        second = tl.load(row_ptrs + HALF + cols, mask & (cols < HALF), 0.0)
        return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(row_ptrs, mask, first, second, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(row_ptrs + cols, tl.interleave(first, second), mask & (cols < 2 * HALF))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        tl.store(row_ptrs + cols, first, mask & (cols < HALF))
        tl.store(row_ptrs + HALF + cols, second, mask & (cols < HALF))


@triton.jit
def _rotate(
    x_ptr, x_strides, y_ptr, y_strides, head_block, n_heads, tables, batch, first_token, seq_len, transposed,
    D: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Rotates one tile of q or k, whose rows are (token, head) pairs. Columns past 2 * HALF are copied."""
    cos_ptr, sin_ptr, table_strides = tables
    stride_table_batch, stride_table_token = table_strides
    stride_x_batch, stride_x_head, stride_x_token = x_strides
    stride_y_batch, stride_y_head, stride_y_token = y_strides
    rows = tl.arange(0, TOKENS * HEADS)[:, None]
    heads, tokens = head_block * HEADS + rows % HEADS, first_token + rows // HEADS
    mask = (tokens < seq_len) & (heads < n_heads)
    heads, tokens = heads.to(tl.int64), tokens.to(tl.int64)
    x_rows = x_ptr + batch * stride_x_batch + heads * stride_x_head + tokens * stride_x_token
    y_rows = y_ptr + batch * stride_y_batch + heads * stride_y_head + tokens * stride_y_token
    a, b = _load_pairs(x_rows, mask, HALF, PAIRS, INTERLEAVED)
    # Each head reads the tables for itself: L1 is cheaper than sharing them through a barrier.
    table_rows = batch * stride_table_batch + tokens * stride_table_token
    cos_a, cos_b = _load_pairs(cos_ptr + table_rows, mask, HALF, PAIRS, INTERLEAVED)
    sin_a, sin_b = _load_pairs(sin_ptr + table_rows, mask, HALF, PAIRS, INTERLEAVED)
    b_into_a, a_into_b = tl.where(transposed != 0, sin_b, -sin_a), tl.where(transposed != 0, -sin_a, sin_b)
    _store_pairs(y_rows, mask, a * cos_a + b * b_into_a, b * cos_b + a * a_into_b, HALF, PAIRS, INTERLEAVED)
    if D > 2 * HALF:
        cols = 2 * HALF + tl.arange(0, REST)[None, :]
        tl.store(y_rows + cols, tl.load(x_rows + cols, mask & (cols < D)), mask & (cols < D))


@triton.jit(do_not_specialize=["seq_len", "q_heads", "k_heads", "transposed"])
def rope_kernel(
    cos_ptr, sin_ptr, table_strides, q_ptr, q_strides, q_out_ptr, q_out_strides, k_ptr, k_strides,
    k_out_ptr, k_out_strides, seq_len, q_heads, k_heads, transposed,
    D: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A program owns TOKENS tokens of HEADS heads of q or of k, so its loads are contiguous runs in both
    [B, H, S, D] and [B, S, H, D].

    HALF is half the rotary dimension. PAIRS and REST are HALF and the unrotated rest of a head, padded to powers of
    two. INTERLEAVED pairs neighbours (GPT-J style); otherwise pairs are HALF apart (GPT-NeoX style).
    """
    q_blocks = tl.cdiv(q_heads, HEADS)
    head_blocks = q_blocks + tl.cdiv(k_heads, HEADS)
    head_block, token_block = tl.program_id(0) % head_blocks, tl.program_id(0) // head_blocks
    batch = (token_block // tl.cdiv(seq_len, TOKENS)).to(tl.int64)
    first_token = token_block % tl.cdiv(seq_len, TOKENS) * TOKENS
    tables = (cos_ptr, sin_ptr, table_strides)
    if head_block < q_blocks:
        _rotate(
            q_ptr, q_strides, q_out_ptr, q_out_strides, head_block, q_heads, tables, batch, first_token, seq_len,
            transposed, D, HALF, PAIRS, REST, INTERLEAVED, TOKENS, HEADS,
        )  # fmt: skip
    else:
        _rotate(
            k_ptr, k_strides, k_out_ptr, k_out_strides, head_block - q_blocks, k_heads, tables, batch, first_token,
            seq_len, transposed, D, HALF, PAIRS, REST, INTERLEAVED, TOKENS, HEADS,
        )  # fmt: skip


def _rope_tile(head_dim: int, heads: int) -> tuple[int, int, int]:
    """Returns the tokens, heads and warps of a program."""
    rows = max(2048 // next_power_of_two(head_dim), 1)
    heads = min(next_power_of_two(heads), 8, rows)
    return rows // heads, heads, 4


def _launch_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, options: RopeOptions, *, transposed: bool
) -> tuple[Tensor, Tensor]:
    q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    q_out, k_out = _empty_in_layout_of(q), _empty_in_layout_of(k)
    if cos.stride() != sin.stride() or cos.stride(-1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    batch, q_heads, seq_len, head_dim = q.shape
    half = int(cos.shape[-1]) // 2
    tokens, heads, warps = _rope_tile(head_dim, k.shape[1])
    launch(
        rope_kernel, (batch * ceil_div(seq_len, tokens) * (ceil_div(q_heads, heads) + ceil_div(k.shape[1], heads)),),
        cos, sin, (cos.stride(0) if cos.ndim == 3 and cos.shape[0] > 1 else 0, cos.stride(-2)),
        q, q.stride()[:3], q_out, q_out.stride()[:3], k, k.stride()[:3], k_out, k_out.stride()[:3],
        seq_len, q_heads, k.shape[1], int(transposed),
        D=head_dim, HALF=half, PAIRS=next_power_of_two(half), REST=next_power_of_two(head_dim - 2 * half),
        INTERLEAVED=options.interleaved, TOKENS=tokens, HEADS=heads, num_warps=warps,
    )  # fmt: skip
    return q_out, k_out


def _empty_in_layout_of(x: Tensor) -> Tensor:
    like = torch.empty_like(x)
    return like if like.stride(3) == 1 else x.new_empty(x.shape)


def rope_forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, options: RopeOptions) -> Tensors:
    return _launch_rope(q, k, cos, sin, options, transposed=False)


def rope_backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    needs: Sequence[bool],
    options: RopeOptions,
) -> Tensors:
    needs_dq, needs_dk, needs_dcos, needs_dsin = needs
    pairs = [(grad, x) for grad, x in ((dq_out, q), (dk_out, k)) if grad is not None]
    any_grad, _ = pairs[0]
    no_heads = any_grad[:, :0]  # stands in for q or k, and launches no programs
    dq_out = dq_out if dq_out is not None and needs_dq else no_heads
    dk_out = dk_out if dk_out is not None and needs_dk else no_heads
    dq, dk = _launch_rope(dq_out, dk_out, cos, sin, options, transposed=True)

    def table_gradient(table: Tensor, rotated: bool) -> Tensor:
        rotary_dim = table.shape[-1]
        total = torch.zeros_like(table, dtype=torch.float32)
        for grad, x in pairs:
            assert x is not None
            part = rotate_half(x[..., :rotary_dim], options.interleaved) if rotated else x[..., :rotary_dim]
            total += (grad[..., :rotary_dim].float() * part).sum(1).sum_to_size(table.shape)
        return total.to(table.dtype)

    return (
        None if dq_out is no_heads else dq,
        None if dk_out is no_heads else dk,
        table_gradient(cos, rotated=False) if needs_dcos else None,
        table_gradient(sin, rotated=True) if needs_dsin else None,
    )
