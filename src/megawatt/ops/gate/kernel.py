"""activation(gate) * up."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.gate.op import GateOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import RowTile, load_tile, row_tile, rows_and_stride, store_tile, tile_rows


@triton.jit(do_not_specialize=["count"])
def glu_kernel(
    gate_ptr, stride_gate, up_ptr, stride_up, dy_ptr, stride_dy, y_ptr, dgate_ptr, dup_ptr, count: tl.int64, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, and writes whichever of y, dgate and dup it is given."""
    col_blocks = tl.cdiv(width, COLS)
    rows = tile_rows(tl.program_id(0) // col_blocks, ROWS)
    cols = tl.cast(tl.program_id(0) % col_blocks, tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    mask = (rows < count) & (cols < width)
    value, slope = activate(load_tile(gate_ptr, stride_gate, rows, cols, mask), ACTIVATION, True)
    up = load_tile(up_ptr, stride_up, rows, cols, mask)
    if dy_ptr is not None:
        dy = load_tile(dy_ptr, stride_dy, rows, cols, mask)
        if dgate_ptr is not None:
            store_tile(dgate_ptr, width, rows, cols, mask, dy * up * slope)
        if dup_ptr is not None:
            store_tile(dup_ptr, width, rows, cols, mask, dy * value)
    if y_ptr is not None:
        store_tile(y_ptr, width, rows, cols, mask, value * up)


def gate_tile(width: int) -> RowTile:
    return row_tile(width, widest=1024, elements=1024, per_thread=8)


def _launch_gate(
    gate: Tensor,
    up: Tensor,
    options: GateOptions,
    *,
    dy: Tensor | None = None,
    y: Tensor | None = None,
    dgate: Tensor | None = None,
    dup: Tensor | None = None,
) -> None:
    if gate.is_contiguous() and up.is_contiguous() and (dy is None or dy.is_contiguous()):
        # One long row keeps its loads wide whatever the width.
        count, width, tile = 1, gate.numel(), gate_tile(1 << 20)
        inputs = (gate, 0, up, 0, dy, 0)
    else:
        count, width, tile = gate.shape[:-1].numel(), gate.shape[-1], gate_tile(gate.shape[-1])
        inputs = (*rows_and_stride(gate), *rows_and_stride(up), *rows_and_stride(dy))  # type: ignore[assignment]
    grid = (ceil_div(count, tile.rows) * ceil_div(width, tile.cols),)
    launch(glu_kernel, grid, *inputs, y, dgate, dup, count, width, ACTIVATION=options.activation, **tile.constants())


def gate_forward(gate: Tensor, up: Tensor, options: GateOptions) -> tuple[Tensor]:
    y = gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
    _launch_gate(gate, up, options, y=y)
    return (y,)


def gate_backward(dy: Tensor, gate: Tensor, up: Tensor, needs: Sequence[bool], options: GateOptions) -> Tensors:
    dgate = gate.new_empty(gate.shape) if needs[0] else None
    dup = up.new_empty(up.shape) if needs[1] else None
    _launch_gate(gate, up, options, dy=dy, dgate=dgate, dup=dup)
    return dgate, dup
