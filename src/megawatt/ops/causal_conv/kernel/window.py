"""The sliding window: a tuple of fp32 vectors, one for each of the last tokens, oldest first.

With `starts`, a token's `reach` is the number of earlier tokens that it sees. Other taps are skipped by a select, and
not multiplied by zero, so that a NaN stays in its document. Without `starts`, the reach is a constant.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def load_parameters(weight_ptr, bias_ptr, cols, mask, TAPS: tl.constexpr):
    """Returns a tuple of each tap's weights, and the bias."""
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight_ptr + cols * TAPS + tap, mask, 0.0).to(tl.float32),)  # type: ignore[assignment]
    if bias_ptr is None:
        bias = tl.zeros(cols.shape, tl.float32)
    else:
        bias = tl.load(bias_ptr + cols, mask, 0.0).to(tl.float32)
    return weights, bias


@triton.jit
def token_pointers(ptr, stride, chunk, token):
    return ptr + (chunk.row + token) * stride + chunk.cols


@triton.jit
def load_tokens(ptr, stride, chunk, token, end, COUNT: tl.constexpr):
    """Returns a tuple of COUNT tokens, with zeros from `end` on. The compiler moves no load above a store."""
    tokens = ()
    pointers = token_pointers(ptr, stride, chunk, token)
    for i in tl.static_range(COUNT):
        tokens += (tl.load(pointers, chunk.read_mask & (token + i < end), 0.0),)  # type: ignore[assignment]
        pointers += stride
    return tokens


@triton.jit
def state_pointers(ptr, strides, sequence, cols, column):
    stride_sequence, stride_channel, stride_column = strides
    return (
        ptr
        + sequence * stride_sequence
        + cols.to(tl.int64) * stride_channel
        + tl.cast(column, tl.int64) * stride_column
    )


@triton.jit
def next_reach(starts_ptr, chunk, token, reach):
    """Returns the reach of `token`, given that of the token before it."""
    is_start = tl.load(starts_ptr + chunk.row + token, (token >= 0) & (token < chunk.length), 0)
    return tl.where(is_start, 0, reach + 1)


@triton.jit
def iterations_with_starts(starts_ptr, chunk, TOKENS: tl.constexpr, UNROLL: tl.constexpr):
    """Returns a bit for each iteration of the main loop, set if a document starts in it."""
    tl.static_assert(TOKENS // UNROLL <= 32)
    if starts_ptr is None:
        return 0
    else:
        iterations = tl.arange(0, TOKENS // UNROLL)
        tokens = chunk.first + iterations[:, None] * UNROLL + tl.arange(0, UNROLL)[None, :]
        is_start = tl.load(starts_ptr + chunk.row + tokens, tokens < chunk.length, 0).to(tl.int32)
        return tl.sum(tl.max(is_start, 1) << iterations)


@triton.jit
def load_window(x_ptr, stride_x, state_ptr, state_strides, starts_ptr, chunk, token, TAPS: tl.constexpr):
    """Returns the TAPS - 1 inputs before `token`, and the reach of the last of them."""
    window, reach = (), tl.full([], TAPS, tl.int32)
    for i in tl.static_range(TAPS - 1):
        at = token - (TAPS - 1) + i
        mask = chunk.read_mask & (at >= 0) & (at < chunk.length)
        x = tl.load(token_pointers(x_ptr, stride_x, chunk, at), mask, 0.0).to(tl.float32)
        if state_ptr is not None:
            pointers = state_pointers(state_ptr, state_strides, chunk.sequence, chunk.cols, token + i)
            x = tl.where(at < 0, tl.load(pointers, chunk.read_mask & (at < 0), 0.0).to(tl.float32), x)
        if starts_ptr is not None:
            reach = next_reach(starts_ptr, chunk, at, reach)
        window += (x,)  # type: ignore[assignment]
    return window, reach


@triton.jit
def convolve(window, weights, bias, reach):
    """Returns the pre-activation. Explicit FMAs in one order give a token the same bits wherever it lies."""
    total = bias
    for tap in tl.static_range(len(weights)):
        total = tl.where(len(weights) - 1 - tap <= reach, tl.fma(window[tap], weights[tap], total), total)
    return total


def state_and_strides(state: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    return state, (0, 0, 0) if state is None else state.stride()
