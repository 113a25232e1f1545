"""The backward of the causal convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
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
    token_pointers,
)
from megawatt.ops.causal_conv.op import CausalConvOptions
from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.gates import activate_gate
from megawatt.tiles.rows import aligned_stride, load_tile, rows_and_stride, stride_multiple, tile_rows


class _Carry(NamedTuple):
    window: Any
    dwindow: Any  # the gradients so far of the inputs in `window`
    dweights: Any
    dbias: tl.tensor


@triton.jit
def _accumulate(totals, dpre, factors, reach):
    """Adds dpre * factors[tap] to totals[tap], for each tap within the reach."""
    sums = ()
    for tap in tl.static_range(len(factors)):
        is_seen = len(factors) - 1 - tap <= reach
        sums += (tl.where(is_seen, tl.fma(dpre, factors[tap], totals[tap]), totals[tap]),)  # type: ignore[assignment]
    return sums


@triton.jit
def _backward_tokens(
    dx_ptr, dfinal_ptr, dinitial_ptr, n_cols, chunk, start, inputs, dys, layer, carry, starts_ptr, reach,
    ACTIVATION: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Runs one iteration's tokens, and returns the carry and the reach."""
    DTYPE: tl.constexpr = inputs[0].dtype
    HISTORY: tl.constexpr = len(carry.window)
    weights, bias = layer
    window, dwindow, dweights, dbias = carry
    for i in tl.static_range(len(inputs)):
        token, at = start + i, start + i - HISTORY
        if starts_ptr is not None:
            reach = next_reach(starts_ptr, chunk, token, reach)
        window += (inputs[i].to(tl.float32),)
        derivative = activate_gate(convolve(window, weights, bias, reach), ACTIVATION, DTYPE.is_fp32())[1]
        dpre = dys[i].to(tl.float32) * derivative
        owned = tl.where(token < chunk.end, dpre, 0.0) if MASKED else dpre
        dweights, dbias = _accumulate(dweights, owned, window, reach), dbias + owned
        dwindow += (tl.zeros_like(dpre),)
        dwindow = _accumulate(dwindow, dpre, weights, reach)
        dx, dx_mask = dwindow[0], chunk.col_mask
        window, dwindow = window[1:], dwindow[1:]
        if MASKED:
            dx_mask &= (at >= chunk.first) & (at < chunk.end)
            state_offsets = (chunk.sequence * HISTORY + token) * n_cols + chunk.cols
            if dfinal_ptr is not None:
                in_state = (token >= chunk.length) & (at < chunk.length) & (reach >= HISTORY)
                pointers = dfinal_ptr + state_offsets - tl.cast(chunk.length, tl.int64) * n_cols
                dx += tl.load(pointers, chunk.read_mask & in_state, 0.0).to(tl.float32)
            if dinitial_ptr is not None:
                tl.store(dinitial_ptr + state_offsets, dx, chunk.read_mask & ((at < 0) & (chunk.first == 0)))
        if dx_ptr is not None:
            tl.store(token_pointers(dx_ptr, n_cols, chunk, at), dx.to(DTYPE), dx_mask)
    return _Carry(window, dwindow, dweights, dbias), reach


@triton.jit(do_not_specialize=["n_sequences", "n_tokens"])
def causal_conv_backward_kernel(
    dx_ptr, partials_ptr, dinitial_ptr, dy_ptr, stride_dy, dy_second_ptr, dy_third_ptr, second, third, dfinal_ptr,
    x_ptr, stride_x, weight_ptr, bias_ptr, initial_ptr, initial_strides, starts_ptr,
    cu_seqlens_ptr, n_sequences, n_tokens, n_cols,
    ACTIVATION: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr,
    STAGES: tl.constexpr, X_MULTIPLE: tl.constexpr,
):  # fmt: skip
    """A program owns COLS channels of a chunk of TOKENS tokens, and recomputes their pre-activations in order.

    A second window in registers accumulates the inputs' gradients. A token completes that of the input TAPS - 1 before
    it, so the program runs that many tokens past its chunk. The inputs before a sequence are its initial state.
    Only the iterations at the chunk's ends or near a document's start need masks. The states' gradients are
    [N, TAPS - 1, D]. The chunk's sums for the weight and the bias go to `partials` [chunks, TAPS + 1, D].

    dy may come in three contiguous parts, of which the later begin at the columns `second` and `third`.
    """
    chunk = find_chunk(cu_seqlens_ptr, n_sequences, n_tokens, n_cols, TOKENS, COLS)
    if dy_second_ptr is not None:
        first_col = tl.program_id(0) % tl.cdiv(n_cols, COLS) * COLS
        is_first, is_third = first_col < second, first_col >= third
        dy_ptr = tl.where(is_first, dy_ptr, tl.where(is_third, dy_third_ptr - third, dy_second_ptr - second))
        stride_dy = tl.where(is_first, second, tl.where(is_third, n_cols - third, third - second))
    stride_x = aligned_stride(stride_x, X_MULTIPLE)
    layer = load_parameters(weight_ptr, bias_ptr, chunk.cols, chunk.read_mask, TAPS)
    window, reach = load_window(x_ptr, stride_x, initial_ptr, initial_strides, starts_ptr, chunk, chunk.first, TAPS)
    zeros = tl.zeros([COLS], tl.float32)
    dwindow, dweights = (), (zeros,)
    for _ in tl.static_range(TAPS - 1):
        dwindow += (zeros,)  # type: ignore[assignment]
        dweights += (zeros,)  # type: ignore[assignment]
    halo_end = chunk.end + TAPS - 1
    read_end = tl.minimum(halo_end, chunk.length)
    carry = _Carry(window, dwindow, dweights, zeros)
    with_starts = iterations_with_starts(starts_ptr, chunk, TOKENS, UNROLL)
    for start in tl.range(chunk.first, halo_end, UNROLL, num_stages=STAGES):
        inputs = load_tokens(x_ptr, stride_x, chunk, start, read_end, UNROLL)
        dys = load_tokens(dy_ptr, stride_dy, chunk, start, read_end, UNROLL)
        is_inside = (start >= chunk.first + TAPS - 1) & (start + UNROLL <= chunk.end)
        if is_inside & (with_starts & 1 == 0) & (reach >= TAPS):
            carry = _backward_tokens(
                dx_ptr, None, None, n_cols, chunk, start, inputs, dys, layer, carry, None, TAPS, ACTIVATION, False
            )[0]
        else:
            carry, reach = _backward_tokens(
                dx_ptr, dfinal_ptr, dinitial_ptr, n_cols, chunk, start, inputs, dys, layer, carry, starts_ptr, reach,
                ACTIVATION, True,
            )  # fmt: skip
        with_starts >>= 1
    if partials_ptr is not None:
        partials = partials_ptr + chunk.index.to(tl.int64) * (TAPS + 1) * n_cols + chunk.cols
        for tap in tl.static_range(TAPS):
            tl.store(partials + tap * n_cols, carry.dweights[tap], chunk.col_mask)
        tl.store(partials + TAPS * n_cols, carry.dbias, chunk.col_mask)


@triton.jit(do_not_specialize=["n_chunks"])
def causal_conv_backward_params_kernel(
    partials_ptr, dweight_ptr, dbias_ptr, n_chunks, n_cols, TAPS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """A program owns COLS channels of one tap or of the bias, and sums the chunks in a fixed order."""
    cols, tap = tl.program_id(0) * COLS + tl.arange(0, COLS), tl.program_id(1)
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for block in range(tl.cdiv(n_chunks, ROWS)):
        rows = tile_rows(block, ROWS)
        mask = (rows < n_chunks) & (cols[None, :] < n_cols)
        sums += load_tile(partials_ptr + tap * n_cols, (TAPS + 1) * n_cols, rows, cols[None, :], mask)
    total = tl.sum(sums, 0)
    if dweight_ptr is not None:
        tl.store(
            dweight_ptr + cols * TAPS + tap, total.to(dweight_ptr.dtype.element_ty), (cols < n_cols) & (tap < TAPS)
        )
    if dbias_ptr is not None:
        tl.store(dbias_ptr + cols, total.to(dbias_ptr.dtype.element_ty), (cols < n_cols) & (tap == TAPS))


def _token_major(like: Tensor) -> Tensor:
    """Returns an empty state [N, D, W - 1] whose channels are contiguous, so that the main loop's accesses are wide."""
    _, n_cols, history = like.shape
    return like.new_empty_strided(like.shape, (history * n_cols, 1, n_cols))


def causal_conv_backward(
    dy: Tensor | None,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    starts: Tensor | None,
    needs: Sequence[bool],
    options: CausalConvOptions,
    later_dys: Tensors = (None, None),
) -> Tensors:
    needs_dx, needs_dweight, needs_dbias, needs_dinitial, *_ = needs
    n_cols, taps = weight.shape
    x_rows, stride_x = rows_and_stride(x)
    plan = chunks.schedule(x, taps, cu_seqlens, backward=True)
    dy = torch.zeros_like(x) if dy is None else dy
    dfinal = None if dfinal is None else _token_major(dfinal).copy_(dfinal)
    dx = x.new_empty(x.shape) if needs_dx else None
    dweight = weight.new_empty(weight.shape) if needs_dweight else None
    dbias = bias.new_empty(n_cols) if bias is not None and needs_dbias else None
    dinitial = _token_major(initial_state) if initial_state is not None and needs_dinitial else None
    has_params = dweight is not None or dbias is not None
    partials = x.new_empty((plan.chunks, taps + 1, n_cols), dtype=torch.float32) if has_params else None
    launch(
        causal_conv_backward_kernel, plan.grid,
        dx, partials, dinitial, *rows_and_stride(dy), *later_dys, options.second, options.third, dfinal,
        x_rows, stride_x, weight.contiguous(), contiguous(bias), *state_and_strides(initial_state),
        contiguous(starts), *plan.arguments,
        ACTIVATION=options.activation, X_MULTIPLE=stride_multiple(stride_x), **plan.constants,
    )  # fmt: skip
    if has_params:
        cols = 16 if device_info(x).sm_count > 16 else 1024  # narrow, to spread the channels over the SMs
        launch(
            causal_conv_backward_params_kernel, (ceil_div(n_cols, cols), taps + 1),
            partials, dweight, dbias, plan.chunks, n_cols, TAPS=taps, ROWS=4096 // cols, COLS=cols,
        )  # fmt: skip
    return dx, dweight, dbias, dinitial


def causal_conv_parts_backward(*arguments: Any) -> Tensors:
    """Runs `causal_conv_backward`, given the gradients of the three parts and then its arguments from x on."""
    x, weight, *_, options = rest = arguments[3:]
    parts = x.tensor_split((options.second, options.third), -1)
    dys = [x.new_zeros(part.shape) if dy is None else dy for dy, part in zip(arguments, parts, strict=False)]
    cols = chunks.schedule(x, weight.shape[1], None, backward=True).constants["COLS"]
    # A program reads from one part, and Triton's AMD backend cannot choose between pointers.
    if options.second % cols or options.third % cols or device_info(x).arch.startswith("gfx"):
        return causal_conv_backward(torch.cat(dys, -1), None, *rest)
    first, *later = (dy.contiguous() for dy in dys)
    return causal_conv_backward(first, None, *rest, later_dys=tuple(later))  # type: ignore[misc]
