"""One kernel for a token of either recurrence. Mamba-2 is the gated delta rule without its correction."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.options import NORM_EPS
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.launch import launch

_L2_EPS = tl.constexpr(NORM_EPS)
_TILE_ELEMENTS = 4096  # not timed


@triton.jit
def _load_scalar(ptr, strides, batch, head):
    stride_batch, stride_head = strides
    return tl.load(ptr + batch * stride_batch + head * stride_head).to(tl.float32)


@triton.jit
def _load_vector(ptr, strides, batch, head, index, mask):
    stride_batch, stride_head, stride_index = strides
    return tl.load(ptr + batch * stride_batch + head * stride_head + index * stride_index, mask, 0.0).to(tl.float32)


@triton.jit
def recurrence_step_kernel(
    y_ptr, state_ptr, state_strides, q_ptr, q_strides, k_ptr, k_strides, v_ptr, v_strides, g_ptr, g_strides,
    beta_ptr, beta_strides, d_ptr, stride_d, heads, heads_per_key, key_dim, value_dim, scale,
    DELTA: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_V columns of one head's state [K, V], which it reads once and writes once.

    Without DELTA this is Mamba-2, in which q, k, v and beta are c, b, x and dt, and the log of the decay is g * beta.
    """
    blocks = tl.cdiv(value_dim, BLOCK_V)
    batch_head = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = batch_head // heads, batch_head % heads
    rows = tl.arange(0, BLOCK_K).to(tl.int64)[:, None]  # [BLOCK_K, 1]
    cols = (tl.program_id(0) % blocks * BLOCK_V + tl.arange(0, BLOCK_V)).to(tl.int64)[None, :]  # [1, BLOCK_V]
    row_mask, col_mask = rows < key_dim, cols < value_dim
    stride_batch, stride_head, stride_key, stride_value = state_strides
    pointers = state_ptr + batch * stride_batch + head * stride_head + rows * stride_key + cols * stride_value
    state = tl.load(pointers, row_mask & col_mask, 0.0).to(tl.float32)
    q = _load_vector(q_ptr, q_strides, batch, head // heads_per_key, rows, row_mask)
    k = _load_vector(k_ptr, k_strides, batch, head // heads_per_key, rows, row_mask)
    v = _load_vector(v_ptr, v_strides, batch, head, cols, col_mask)
    g, beta = _load_scalar(g_ptr, g_strides, batch, head), _load_scalar(beta_ptr, beta_strides, batch, head)
    if NORMALIZE:
        q *= tl.rsqrt(tl.sum(q * q) + _L2_EPS)
        k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)
    state *= tl.exp(g if DELTA else g * beta)
    state += k * (beta * (v - tl.sum(state * k, 0, keep_dims=True) if DELTA else v))
    y = tl.sum(state * q, 0, keep_dims=True) * tl.cast(scale, tl.float32)
    if d_ptr is not None:
        y += tl.load(d_ptr + head * stride_d).to(tl.float32) * v
    tl.debug_barrier()  # in a small tile several threads read each element that one of them overwrites
    tl.store(pointers, state.to(state_ptr.dtype.element_ty), row_mask & col_mask)
    tl.store(y_ptr + batch_head * value_dim + cols, y.to(y_ptr.dtype.element_ty), col_mask)


def _step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    delta: bool, d: Tensor | None = None, scale: float = 1.0, normalize: bool = False,
) -> Tensor:  # fmt: skip
    batch, heads, key_dim, value_dim = state.shape
    y = v.new_empty(v.shape)
    block_k = next_power_of_two(key_dim)
    block_v = clamp(_TILE_ELEMENTS // block_k, 1, next_power_of_two(value_dim))
    launch(
        recurrence_step_kernel, (batch * heads * ceil_div(value_dim, block_v),),
        y, *(each for x in (state, q, k, v, g, beta) for each in (x, x.stride())), d, 0 if d is None else d.stride(0),
        heads, heads // k.shape[1], key_dim, value_dim, scale,
        DELTA=delta, NORMALIZE=normalize, BLOCK_K=block_k, BLOCK_V=block_v,
    )  # fmt: skip
    return y


def gated_delta_rule_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, normalize_qk: bool
) -> Tensor:
    return _step(state, q, k, v, g, beta, delta=True, scale=scale, normalize=normalize_qk)


def ssd_step(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None) -> Tensor:
    return _step(state.mT, c, b, x, a.expand(dt.shape), dt, delta=False, d=d)
