"""Writes new keys and values into their pages, and can apply RoPE to the queries and keys in the same launch."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.engines.decode.append_inputs import NewRope, PageSlots
from megawatt.engines.decode.page_pool import PAGE_TOKENS
from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.ops.rope.kernel.heads import (
    empty_in_layout_of,
    head_arguments,
    locate,
    rows_at,
    table_arguments,
    with_dense_heads,
)
from megawatt.ops.rope.kernel.rotation import rotate_tile
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.launch import launch
from megawatt.tiles.pdl import pdl_options, pdl_wait

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


@triton.jit
def _page_rows(pages_ptr, slots, place, mask, seq_len, kv_heads, D: tl.constexpr):
    """Returns where a tile's rows go in the pages, and which of them are no padding."""
    positions_ptr, table_ptr, stride_table = slots
    batch, heads, tokens = place
    positions = tl.load(positions_ptr + batch * seq_len + tokens, mask, -1)
    is_token = positions >= 0
    page = tl.load(table_ptr + batch * stride_table + positions // _PAGE_TOKENS, is_token, 0).to(tl.int64)
    return pages_ptr + ((page * kv_heads + heads) * _PAGE_TOKENS + positions % _PAGE_TOKENS) * D, is_token


@triton.jit
def _copy_tile(source_ptrs, target_ptrs, row_mask, D: tl.constexpr):
    cols = tl.arange(0, triton.next_power_of_2(D))[None, :]
    mask = row_mask & (cols < D)
    tl.store(target_ptrs + cols, tl.load(source_ptrs + cols, mask), mask)


@triton.jit(do_not_specialize=["stride_table", "seq_len", "q_heads", "kv_heads"])
def page_append_kernel(
    k_pages_ptr, v_pages_ptr, positions_ptr, table_ptr, stride_table, k_ptr, k_strides, v_ptr, v_strides,
    q_ptr, q_strides, q_out_ptr, q_out_strides, cos_ptr, sin_ptr, stride_cos_batch, stride_cos_token,
    q_weight_ptr, k_weight_ptr, eps, offset, seq_len, q_heads, kv_heads,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, USE_PDL: tl.constexpr,
    HALF: tl.constexpr = 0, TABLES: tl.constexpr = None, AT_END: tl.constexpr = False,
    INTERLEAVED: tl.constexpr = False, INTERLEAVED_OUT: tl.constexpr = False,
):  # fmt: skip
    """A program owns TOKENS tokens of HEADS heads of k and v, or of q, and reads and writes them once.

    With a q, the heads of q and k go through RoPE in registers, after an RMSNorm if there is an `eps`.
    """
    pdl_wait(USE_PDL)
    kv_blocks = tl.cdiv(kv_heads, HEADS)
    head_blocks = kv_blocks + tl.cdiv(q_heads, HEADS)
    head_block, token_block = tl.program_id(0) % head_blocks, tl.program_id(0) // head_blocks
    if head_block < kv_blocks:
        place, mask = locate(token_block, head_block, seq_len, kv_heads, TOKENS, HEADS)
        slots = (positions_ptr, table_ptr, stride_table)
        v_rows, is_token = _page_rows(v_pages_ptr, slots, place, mask, seq_len, kv_heads, V_DIM)
        k_rows, _ = _page_rows(k_pages_ptr, slots, place, mask, seq_len, kv_heads, K_DIM)
        if q_ptr is None:
            _copy_tile(rows_at(k_ptr, k_strides, place), k_rows, is_token, K_DIM)
        else:
            rotate_tile(
                rows_at(k_ptr, k_strides, place), k_rows, k_weight_ptr,
                (cos_ptr, sin_ptr, stride_cos_batch, stride_cos_token), place, is_token, eps, offset, 0,
                K_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT,
            )  # fmt: skip
        _copy_tile(rows_at(v_ptr, v_strides, place), v_rows, is_token, V_DIM)
    elif q_ptr is not None:
        place, mask = locate(token_block, head_block - kv_blocks, seq_len, q_heads, TOKENS, HEADS)
        rotate_tile(
            rows_at(q_ptr, q_strides, place), rows_at(q_out_ptr, q_out_strides, place), q_weight_ptr,
            (cos_ptr, sin_ptr, stride_cos_batch, stride_cos_token), place, mask, eps, offset, 0,
            K_DIM, HALF, TABLES, AT_END, INTERLEAVED, INTERLEAVED_OUT,
        )  # fmt: skip


def append_to_pages(slots: PageSlots, k: Tensor, v: Tensor, rope: NewRope | None) -> Tensor | None:
    k, v = with_dense_heads(k), with_dense_heads(v)
    batch, kv_heads, seq_len, k_dim = k.shape
    rows = max(2048 // next_power_of_two(max(k_dim, v.shape[3])), 1)
    heads = min(next_power_of_two(kv_heads), 8, rows)
    tokens = rows // heads if seq_len > 1 else 1
    q = q_out = None
    rope_arguments: tuple[object, ...] = None, None, 0, 0, None, None, None, 0.0
    constants: dict[str, object] = {}
    if rope is not None:
        q, options = with_dense_heads(rope.q), rope.options
        q_out, weights = empty_in_layout_of(q, q.dtype), map(contiguous, (rope.q_weight, rope.k_weight))
        rope_arguments = *table_arguments(rope.cos, rope.sin), *weights, options.eps, options.offset
        constants = {"HALF": options.pair_count(rope.cos.shape[-1]), "TABLES": options.tables, "AT_END": options.at_end}
        constants |= {"INTERLEAVED": options.interleaved, "INTERLEAVED_OUT": options.interleaved_out}
    q_heads = 0 if q is None else q.shape[1]
    launch(
        page_append_kernel,
        (batch * ceil_div(seq_len, tokens) * (ceil_div(kv_heads, heads) + ceil_div(q_heads, heads)),),
        *slots, slots.table.stride(0), *(x for each in (k, v, q, q_out) for x in head_arguments(each)),
        *rope_arguments, seq_len, q_heads, kv_heads,
        K_DIM=k_dim, V_DIM=v.shape[3], TOKENS=tokens, HEADS=heads, **constants, **pdl_options(k),
        num_warps=4 if seq_len > 1 else 2,
    )  # fmt: skip
    return q_out
