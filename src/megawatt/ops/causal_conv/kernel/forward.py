"""The forward of the causal convolution."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.causal_conv.kernel import chunks
from megawatt.ops.causal_conv.kernel.chunks import find_chunk
from megawatt.ops.causal_conv.kernel.window import (
    convolve,
    iterations_with_starts,
    load_parameters,
    load_tokens,
    load_window,
    next_reach,
    state_and_strides,
    state_pointers,
    token_pointers,
)
from megawatt.ops.causal_conv.op import CausalConvOptions
from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.gates import activate_gate
from megawatt.tiles.rows import aligned_stride, rows_and_stride, stride_multiple


@triton.jit
def _forward_tokens(y_ptr, n_cols, chunk, start, inputs, layer, window, starts_ptr, reach, ACTIVATION: tl.constexpr):
    """Stores the outputs of one iteration's tokens, and returns the window and the reach after them."""
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    weights, bias = layer
    y_pointers = token_pointers(y_ptr, n_cols, chunk, start)
    for i in tl.static_range(len(inputs)):
        if starts_ptr is not None:
            reach = next_reach(starts_ptr, chunk, start + i, reach)
        window += (inputs[i].to(tl.float32),)
        y = activate_gate(convolve(window, weights, bias, reach), ACTIVATION, DTYPE.is_fp32())[0]
        tl.store(y_pointers, y.to(DTYPE), chunk.col_mask & (start + i < chunk.end))
        y_pointers += n_cols
        window = window[1:]
    return window, reach


@triton.jit(do_not_specialize=["n_sequences", "n_tokens"])
def causal_conv_forward_kernel(
    y_ptr, final_ptr, final_strides, x_ptr, stride_x, weight_ptr, bias_ptr, initial_ptr, initial_strides, starts_ptr,
    cu_seqlens_ptr, n_sequences, n_tokens, n_cols,
    ACTIVATION: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr,
    STAGES: tl.constexpr, X_MULTIPLE: tl.constexpr,
):  # fmt: skip
    """A program owns COLS channels of a chunk of TOKENS tokens, and walks through the tokens in order.

    A thread keeps its channels' weights and last inputs in registers, so it loads and converts each input once.
    Only the iterations near a document's start mask their taps. A sequence's first chunk also writes the final state.
    """
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    chunk = find_chunk(cu_seqlens_ptr, n_sequences, n_tokens, n_cols, TOKENS, COLS)
    stride_x = aligned_stride(stride_x, X_MULTIPLE)
    layer = load_parameters(weight_ptr, bias_ptr, chunk.cols, chunk.read_mask, TAPS)
    window, reach = load_window(x_ptr, stride_x, initial_ptr, initial_strides, starts_ptr, chunk, chunk.first, TAPS)
    with_starts = iterations_with_starts(starts_ptr, chunk, TOKENS, UNROLL)
    for start in tl.range(chunk.first, chunk.end, UNROLL, num_stages=STAGES):
        inputs = load_tokens(x_ptr, stride_x, chunk, start, chunk.end, UNROLL)
        if starts_ptr is None or ((with_starts & 1 == 0) & (reach >= TAPS)):
            window = _forward_tokens(y_ptr, n_cols, chunk, start, inputs, layer, window, None, TAPS, ACTIVATION)[0]
        else:
            window, reach = _forward_tokens(
                y_ptr, n_cols, chunk, start, inputs, layer, window, starts_ptr, reach, ACTIVATION
            )
        with_starts >>= 1
    if final_ptr is not None:
        if chunk.first == 0:
            final, final_reach = load_window(
                x_ptr, stride_x, initial_ptr, initial_strides, starts_ptr, chunk, chunk.length, TAPS
            )
            for i in tl.static_range(TAPS - 1):
                pointers = state_pointers(final_ptr, final_strides, chunk.sequence, chunk.cols, i)
                tl.store(pointers, tl.where(TAPS - 2 - i <= final_reach, final[i], 0.0).to(DTYPE), chunk.read_mask)


def causal_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    starts: Tensor | None,
    options: CausalConvOptions,
) -> Tensors:
    n_cols, taps = weight.shape
    x_rows, stride_x = rows_and_stride(x)
    plan = chunks.schedule(x, taps, cu_seqlens, backward=False)
    y = x.new_empty(x.shape)
    final_state = x.new_empty((plan.sequences, n_cols, taps - 1)) if options.return_state else None
    launch(
        causal_conv_forward_kernel, plan.grid,
        y, *state_and_strides(final_state), x_rows, stride_x, weight.contiguous(), contiguous(bias),
        *state_and_strides(initial_state), contiguous(starts), *plan.arguments,
        ACTIVATION=options.activation, X_MULTIPLE=stride_multiple(stride_x), **plan.constants,
    )  # fmt: skip
    return y, final_state


def causal_conv_parts_forward(*arguments: Any) -> Tensors:
    y: Any = causal_conv_forward(*arguments)[0]
    return tuple(y.tensor_split((arguments[-1].second, arguments[-1].third), -1))
