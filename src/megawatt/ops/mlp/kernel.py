"""A narrow MLP in two fused kernels: the whole forward, and the backward except for the weights' gradients."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import empty_matrix
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, device_info, dot_precision
from megawatt.runtime.launch import launch
from megawatt.runtime.observer import count_gemm_flops
from megawatt.runtime.targets import DeviceInfo
from megawatt.runtime.tuning import tuned
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import load_tile, rows_and_stride, store_tile, tile_rows


class MlpTiles(NamedTuple):
    rows: int
    hidden: int
    warps: int
    stages: int


@triton.jit
def _load_weight(ptr, stride_row, stride_col, rows, cols, height, width):
    mask = (rows < height)[:, None] & (cols < width)[None, :]
    return tl.load(ptr + rows[:, None] * stride_row + cols[None, :] * stride_col, mask, 0.0)


@triton.jit
def _first_layer(x, w1, b1_ptr, hidden_cols, hidden, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr):
    """Returns the activation of x @ w1 + b1, and its derivative."""
    z = tl.dot(x, w1, input_precision=PRECISION)  # [ROWS, WIDTH] @ [WIDTH, HIDDEN] -> [ROWS, HIDDEN]
    if b1_ptr is not None:
        z += tl.load(b1_ptr + hidden_cols, hidden_cols < hidden, 0.0).to(tl.float32)[None, :]
    return activate(z, ACTIVATION, x.dtype == tl.float32)


@triton.jit(do_not_specialize=["count"])
def narrow_mlp_forward_kernel(
    y_ptr, x_ptr, stride_x, residual_ptr, stride_residual, w1_ptr, w1_strides, b1_ptr, w2_ptr, w2_strides, b2_ptr,
    count: tl.int64, width, hidden, out_width, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS tokens, whose input and output accumulator stay on chip.

    It loops over blocks of the hidden dimension as FlashAttention loops over keys, with two back-to-back GEMMs in each
    step, so the hidden values never reach memory.
    """
    stride_w1_out, stride_w1_in = w1_strides
    stride_w2_out, stride_w2_in = w2_strides
    rows, cols, out_cols = tile_rows(tl.program_id(0), ROWS), tl.arange(0, WIDTH), tl.arange(0, OUT_WIDTH)
    x = tl.load(x_ptr + rows * stride_x + cols[None, :], (rows < count) & (cols < width)[None, :], 0.0)
    acc = tl.zeros([ROWS, OUT_WIDTH], tl.float32)
    for start in range(0, hidden, HIDDEN):
        hidden_cols = start + tl.arange(0, HIDDEN)
        w1 = _load_weight(w1_ptr, stride_w1_in, stride_w1_out, cols, hidden_cols, width, hidden)
        value = _first_layer(x, w1, b1_ptr, hidden_cols, hidden, ACTIVATION, PRECISION)[0]
        w2 = _load_weight(w2_ptr, stride_w2_in, stride_w2_out, hidden_cols, out_cols, hidden, out_width)
        # [ROWS, HIDDEN] @ [HIDDEN, OUT_WIDTH] -> [ROWS, OUT_WIDTH]
        acc = tl.dot(value.to(x.dtype), w2, acc, input_precision=PRECISION)
    out_cols = out_cols[None, :]
    mask = (rows < count) & (out_cols < out_width)
    if b2_ptr is not None:
        acc += tl.load(b2_ptr + out_cols, out_cols < out_width, 0.0).to(tl.float32)
    if residual_ptr is not None:
        acc += load_tile(residual_ptr, stride_residual, rows, out_cols, mask)
    store_tile(y_ptr, out_width, rows, out_cols, mask, acc)


@triton.jit(do_not_specialize=["count"])
def narrow_mlp_backward_kernel(
    dx_ptr, dz_ptr, hidden_ptr, stride_hidden, dy_ptr, stride_dy, x_ptr, stride_x,
    w1_ptr, w1_strides, b1_ptr, w2_ptr, w2_strides,
    count: tl.int64, width, hidden, out_width, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS tokens, whose x, dy and dx accumulator stay on chip.

    It repeats the forward's loop to recompute the hidden values. It stores those and dz, the pre-activation's gradient,
    for the GEMMs that compute the weights' gradients.
    """
    stride_w1_out, stride_w1_in = w1_strides
    stride_w2_out, stride_w2_in = w2_strides
    rows, cols, out_cols = tile_rows(tl.program_id(0), ROWS), tl.arange(0, WIDTH), tl.arange(0, OUT_WIDTH)
    mask = (rows < count) & (cols < width)[None, :]
    x = tl.load(x_ptr + rows * stride_x + cols[None, :], mask, 0.0)
    dy = tl.load(dy_ptr + rows * stride_dy + out_cols[None, :], (rows < count) & (out_cols < out_width)[None, :], 0.0)
    dx = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(0, tl.maximum(hidden, 1), HIDDEN):  # if it could be skipped, ptxas would serialise the MMAs
        hidden_cols = start + tl.arange(0, HIDDEN)
        w1 = _load_weight(w1_ptr, stride_w1_in, stride_w1_out, cols, hidden_cols, width, hidden)
        w2 = _load_weight(w2_ptr, stride_w2_out, stride_w2_in, out_cols, hidden_cols, out_width, hidden)
        value, derivative = _first_layer(x, w1, b1_ptr, hidden_cols, hidden, ACTIVATION, PRECISION)
        # [ROWS, OUT_WIDTH] @ [OUT_WIDTH, HIDDEN] -> [ROWS, HIDDEN]
        dz = (tl.dot(dy, w2, input_precision=PRECISION) * derivative).to(x.dtype)
        hidden_mask = (rows < count) & (hidden_cols < hidden)[None, :]
        if dz_ptr is not None:
            store_tile(dz_ptr, stride_hidden, rows, hidden_cols[None, :], hidden_mask, dz)
        if hidden_ptr is not None:
            store_tile(hidden_ptr, stride_hidden, rows, hidden_cols[None, :], hidden_mask, value)
        if dx_ptr is not None:
            # [ROWS, HIDDEN] @ [HIDDEN, WIDTH] -> [ROWS, WIDTH]
            dx = tl.dot(dz, tl.trans(w1), dx, input_precision=PRECISION)
    if dx_ptr is not None:
        store_tile(dx_ptr, width, rows, cols[None, :], mask, dx)


@functools.cache
def _candidates(device: DeviceInfo, width: int, resident: int) -> tuple[MlpTiles, ...]:
    """Returns the 16-bit tiles that fit with `resident` tiles of tokens on chip, with the default first."""
    others = (
        MlpTiles(rows, hidden, warps, stages)
        for (rows, warps), hidden, stages in itertools.product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3))
        if rows * (width + resident**2 * hidden) <= 6144 * warps
        and 2 * width * (resident * rows + 2 * hidden * stages) <= device.shared_bytes
    )
    return tuple(dict.fromkeys((MlpTiles(64, 32, 4, 2), *others)))


def _launch(kernel: triton.JITFunction, tensors: tuple[object, ...], x: Tensor, w2: Tensor, activation: str) -> None:
    device, count, (out_width, hidden) = device_info(x), x.shape[:-1].numel(), w2.shape
    widths = [max(next_power_of_two(size), 16) for size in (x.shape[-1], out_width)]
    if device == INTERPRETER or x.itemsize == 4:
        is_tight = device.has_little_shared_memory or device.tensor_columns
        tiles = MlpTiles(32 if is_tight else 64, 64 if device == INTERPRETER else 16, 4, 1)
    else:
        max_width, backward = max(*widths, 64), kernel is narrow_mlp_backward_kernel
        tiles = tuned(
            device, f"mlp/narrow{' backward' * backward}/{max_width}", _candidates(device, max_width, 1 + backward)
        )
    launch(
        kernel, (ceil_div(count, tiles.rows),), *tensors, count, x.shape[-1], hidden, out_width,
        ACTIVATION=activation, PRECISION=dot_precision(x.dtype), ROWS=tiles.rows, HIDDEN=tiles.hidden,
        WIDTH=widths[0], OUT_WIDTH=widths[1], num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _weight_args(w1: Tensor, b1: Tensor | None, w2: Tensor) -> tuple[object, ...]:
    return w1, w1.stride(), None if b1 is None else b1.contiguous(), w2, w2.stride()


def narrow_forward(
    x: Tensor, residual: Tensor | None, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, activation: str
) -> Tensor:
    y, b2 = x.new_empty((*x.shape[:-1], len(w2))), None if b2 is None else b2.contiguous()
    count_gemm_flops(2.0 * x.shape[:-1].numel() * (w1.numel() + w2.numel()), x.dtype)
    _launch(
        narrow_mlp_forward_kernel,
        (y, *rows_and_stride(x), *rows_and_stride(residual), *_weight_args(w1, b1, w2), b2),
        x,
        w2,
        activation,
    )
    return y


def narrow_backward(
    dy: Tensor, x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, activation: str, wanted: Sequence[bool]
) -> Tensors:
    """Returns dx, the pre-activation's gradient and the hidden values, with None for each that is not `wanted`."""
    count = x.shape[:-1].numel()
    needs_dx, needs_dz, needs_hidden = wanted
    dx = x.new_empty(x.shape) if needs_dx else None
    dz, hidden = (empty_matrix(x, count, len(w1)) if each else None for each in (needs_dz, needs_hidden))
    stride = next((each.stride(0) for each in (dz, hidden) if each is not None), 0)
    count_gemm_flops(2.0 * count * ((1 + needs_dx) * w1.numel() + w2.numel()), x.dtype)
    tensors = dx, dz, hidden, stride, *rows_and_stride(dy), *rows_and_stride(x), *_weight_args(w1, b1, w2)
    _launch(narrow_mlp_backward_kernel, tensors, x, w2, activation)
    return dx, dz, hidden
