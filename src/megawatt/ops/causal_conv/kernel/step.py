"""One token of the causal convolution."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.causal_conv.kernel.window import convolve, load_parameters, state_and_strides, state_pointers
from megawatt.ops.norm.kernel.affine import contiguous
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.gates import activate_gate
from megawatt.tiles.rows import rows_and_stride

_COLS = 128


@triton.jit
def causal_conv_step_kernel(
    y_ptr, state_ptr, state_strides, x_ptr, stride_x, weight_ptr, bias_ptr, n_cols,
    ACTIVATION: tl.constexpr, TAPS: tl.constexpr, KEPT: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns COLS channels of one row. It reads the state's KEPT columns, and writes them back shifted."""
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    col_blocks = tl.cdiv(n_cols, COLS)
    row = (tl.program_id(0) // col_blocks).to(tl.int64)
    cols = tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)
    mask = cols < n_cols
    weights, bias = load_parameters(weight_ptr, bias_ptr, cols, mask, TAPS)
    window = ()
    for i in tl.static_range(KEPT):
        column = tl.load(state_pointers(state_ptr, state_strides, row, cols, i), mask)
        window += (column.to(tl.float32),)  # type: ignore[assignment]
    window += (tl.load(x_ptr + row * stride_x + cols, mask).to(tl.float32),)  # type: ignore[assignment]
    y = activate_gate(convolve(window[KEPT + 1 - TAPS :], weights, bias, TAPS), ACTIVATION, DTYPE.is_fp32())[0]
    tl.store(y_ptr + row * n_cols + cols, y.to(DTYPE), mask)
    tl.debug_barrier()  # another thread may still have to read what this one overwrites
    for i in tl.static_range(KEPT):
        tl.store(state_pointers(state_ptr, state_strides, row, cols, i), window[i + 1], mask)


def causal_conv1d_step(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    batch, n_cols, kept = state.shape
    y = x.new_empty(x.shape)
    launch(
        causal_conv_step_kernel, (batch * ceil_div(n_cols, _COLS),),
        y, *state_and_strides(state), *rows_and_stride(x), weight.contiguous(), contiguous(bias), n_cols,
        ACTIVATION=activation or "identity", TAPS=weight.shape[1], KEPT=kept, COLS=_COLS,
    )  # fmt: skip
    return y
