"""The backward of the causal convolution."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.causal_conv.kernel import chunks
from megawatt.ops.causal_conv.kernel.chunks import find_chunk
from megawatt.ops.causal_conv.kernel.window import (
    convolve,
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
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.gates import activate_gate
from megawatt.tiles.rows import load_tile, rows_and_stride, tile_rows


@triton.jit
def _accumulate(totals, dpre, factors, reach):
    """Adds dpre * factors[tap] to totals[tap], for each tap within the reach."""
    sums = ()
    for tap in tl.static_range(len(factors)):
        is_seen = len(factors) - 1 - tap <= reach
        sums += (tl.where(is_seen, tl.fma(dpre, factors[tap], totals[tap]), totals[tap]),)  # type: ignore[assignment]
    return sums


@triton.jit(do_not_specialize=["n_sequences", "n_tokens"])
def causal_conv_backward_kernel(
    dx_ptr, partials_ptr, dinitial_ptr, dinitial_strides, dy_ptr, stride_dy, dfinal_ptr, dfinal_strides,
    x_ptr, stride_x, weight_ptr, bias_ptr, initial_ptr, initial_strides, starts_ptr,
    cu_seqlens_ptr, n_sequences, n_tokens, n_cols,
    ACTIVATION: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """A program owns COLS channels of a chunk of TOKENS tokens, and recomputes their pre-activations in order.

    A second window in registers accumulates the inputs' gradients. A token completes that of the input TAPS - 1 before
    it, so the program runs that many tokens past its chunk. The inputs before a sequence are its initial state.
    The chunk's sums for the weight and the bias go to `partials` [chunks, TAPS + 1, D].
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    chunk = find_chunk(cu_seqlens_ptr, n_sequences, n_tokens, n_cols, TOKENS, COLS)
    weights, bias = load_parameters(weight_ptr, bias_ptr, chunk.cols, chunk.read_mask, TAPS)
    window, reach = load_window(x_ptr, stride_x, initial_ptr, initial_strides, starts_ptr, chunk, chunk.first, TAPS)
    zeros = tl.zeros([COLS], tl.float32)
    dwindow, dweights, dbias = (), (zeros,), zeros
    for _ in tl.static_range(TAPS - 1):
        dwindow += (zeros,)  # type: ignore[assignment]
        dweights += (zeros,)  # type: ignore[assignment]
    halo_end = chunk.end + TAPS - 1
    read_end = tl.minimum(halo_end, chunk.length)
    for start in tl.range(chunk.first, halo_end, UNROLL, num_stages=STAGES):
        inputs = load_tokens(x_ptr, stride_x, chunk, start, read_end, UNROLL)
        dys = load_tokens(dy_ptr, stride_dy, chunk, start, read_end, UNROLL)
        for i in tl.static_range(UNROLL):
            token = start + i
            if starts_ptr is not None:
                reach = next_reach(starts_ptr, chunk, token, reach)
            window += (inputs[i].to(tl.float32),)
            derivative = activate_gate(convolve(window, weights, bias, reach), ACTIVATION, DTYPE == tl.float32)[1]
            dpre = dys[i].to(tl.float32) * derivative
            owned = tl.where(token < chunk.end, dpre, 0.0)
            dweights, dbias = _accumulate(dweights, owned, window, reach), dbias + owned
            dwindow = _accumulate(dwindow + (zeros,), dpre, weights, reach)  # type: ignore[assignment]  # noqa: RUF005
            dx, at = dwindow[0], token - (TAPS - 1)  # type: ignore[misc]
            window, dwindow = window[1:], dwindow[1:]
            if dfinal_ptr is not None:
                in_state = (token >= chunk.length) & (at < chunk.length) & (reach >= TAPS - 1)
                pointers = state_pointers(dfinal_ptr, dfinal_strides, chunk.sequence, chunk.cols, token - chunk.length)
                dx += tl.load(pointers, chunk.read_mask & in_state, 0.0).to(tl.float32)
            if dx_ptr is not None:
                mask = chunk.col_mask & ((at >= chunk.first) & (at < chunk.end))
                tl.store(token_pointers(dx_ptr, n_cols, chunk, at), dx.to(DTYPE), mask)
            if dinitial_ptr is not None:
                pointers = state_pointers(dinitial_ptr, dinitial_strides, chunk.sequence, chunk.cols, token)
                tl.store(pointers, dx.to(dinitial_ptr.dtype.element_ty), chunk.read_mask & ((at < 0) & (chunk.first == 0)))
    if partials_ptr is not None:
        partials = partials_ptr + chunk.index.to(tl.int64) * (TAPS + 1) * n_cols + chunk.cols
        for tap in tl.static_range(TAPS):
            tl.store(partials + tap * n_cols, dweights[tap], chunk.col_mask)
        tl.store(partials + TAPS * n_cols, dbias, chunk.col_mask)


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
        tl.store(dweight_ptr + cols * TAPS + tap, total.to(dweight_ptr.dtype.element_ty), (cols < n_cols) & (tap < TAPS))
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
) -> Tensors:
    needs_dx, needs_dweight, needs_dbias, needs_dinitial, *_ = needs
    n_cols, taps = weight.shape
    plan = chunks.schedule(x, taps, cu_seqlens, chunks.TILES.backward)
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
        dx, partials, *state_and_strides(dinitial), *rows_and_stride(dy), *state_and_strides(dfinal),
        *rows_and_stride(x), weight.contiguous(), contiguous(bias), *state_and_strides(initial_state),
        contiguous(starts), *plan.arguments, ACTIVATION=options.activation, **plan.constants,
    )  # fmt: skip
    if has_params:
        cols = 64 if device_info(x).sm_count > 16 else 1024  # narrow, to spread the channels over the SMs
        launch(
            causal_conv_backward_params_kernel, (ceil_div(n_cols, cols), taps + 1),
            partials, dweight, dbias, plan.chunks, n_cols, TAPS=taps, ROWS=4096 // cols, COLS=cols,
        )  # fmt: skip
    return dx, dweight, dbias, dinitial
