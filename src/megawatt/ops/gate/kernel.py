"""One elementwise kernel for activation(gate) * up and for its gradients."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.gate.op import GateOptions, gate_and_up
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import RowTile, load_tile, row_tile, rows_and_stride, store_tile, tile_rows


@triton.jit(do_not_specialize=["n_rows"])
def glu_kernel(
    gate_ptr, stride_gate, up_ptr, stride_up, dy_ptr, stride_dy, y_ptr, dgate_ptr, dup_ptr, stride_grad,
    n_rows: tl.int64, n_cols, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile [ROWS, COLS], and writes those of y, dgate and dup whose pointers are not None."""
    col_blocks = tl.cdiv(n_cols, COLS)
    rows = tile_rows(tl.program_id(0) // col_blocks, ROWS)
    cols = tl.cast(tl.program_id(0) % col_blocks, tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < n_cols)
    value, derivative = activate(load_tile(gate_ptr, stride_gate, rows, cols, mask), ACTIVATION, True)
    up = load_tile(up_ptr, stride_up, rows, cols, mask)
    if dy_ptr is not None:
        dy = load_tile(dy_ptr, stride_dy, rows, cols, mask)
        if dgate_ptr is not None:
            store_tile(dgate_ptr, stride_grad, rows, cols, mask, dy * up * derivative)
        if dup_ptr is not None:
            store_tile(dup_ptr, stride_grad, rows, cols, mask, dy * value)
    if y_ptr is not None:
        store_tile(y_ptr, n_cols, rows, cols, mask, value * up)


def _glu_tile(n_cols: int) -> RowTile:
    return row_tile(n_cols, max_cols=1024, elements=1024, per_thread=8)


def _launch_glu(
    gate: Tensor,
    up: Tensor,
    options: GateOptions,
    *,
    dy: Tensor | None = None,
    y: Tensor | None = None,
    dgate: Tensor | None = None,
    dup: Tensor | None = None,
) -> None:
    if options.gate_half is None and all(x is None or x.is_contiguous() for x in (gate, up, dy)):
        # One long row keeps the loads vectorised whatever the last dimension is.
        n_rows, n_cols, tile = 1, gate.numel(), _glu_tile(1 << 20)
        inputs = (gate, 0, up, 0, dy, 0)
    else:
        n_rows, n_cols, tile = gate.shape[:-1].numel(), gate.shape[-1], _glu_tile(gate.shape[-1])
        inputs = (*rows_and_stride(gate), *rows_and_stride(up), *rows_and_stride(dy))  # type: ignore[assignment]
    grid = (ceil_div(n_rows, tile.rows) * ceil_div(n_cols, tile.cols),)
    stride_grad = n_cols if options.gate_half is None else 2 * n_cols
    launch(
        glu_kernel, grid, *inputs, y, dgate, dup, stride_grad, n_rows, n_cols,
        ACTIVATION=options.activation, **tile.constants(),
    )  # fmt: skip


def gate_forward(x: Tensor, up: Tensor | None, options: GateOptions) -> tuple[Tensor]:
    gate, up = gate_and_up(x, up, options)
    y = gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
    _launch_glu(gate, up, options, y=y)
    return (y,)


def gate_backward(dy: Tensor, x: Tensor, up: Tensor | None, needs: Sequence[bool], options: GateOptions) -> Tensors:
    needs_dx, needs_dup = needs
    dx = x.new_empty(x.shape) if needs_dx else None
    dup = up.new_empty(up.shape) if up is not None and needs_dup else None
    grads = gate_and_up(dx, None, options) if up is None and dx is not None else (dx, dup)
    _launch_glu(*gate_and_up(x, up, options), options, dy=dy, dgate=grads[0], dup=grads[1])
    return dx, dup
