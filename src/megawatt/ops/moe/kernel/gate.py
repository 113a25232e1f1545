"""An expert's gate as a kernel of its own, for the forms that no GEMM's epilogue takes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.moe.kernel.routing import Routing
from megawatt.ops.moe.options import ExpertGate
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import load_tile, row_sum, row_tile, store_tile, tile_rows


@triton.jit
def _gated(g, up, limit, alpha, up_offset, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    """Returns the hidden values, and their derivatives by the gate and by the up projection."""
    # A comparison keeps NaN, as torch.clamp does.
    is_g_clamped, is_up_clamped = g > limit, tl.abs(up) > limit
    g, up = tl.where(is_g_clamped, limit, g), tl.where(is_up_clamped, tl.where(up > 0, limit, -limit), up) + up_offset
    value, derivative = activate(alpha * g, ACTIVATION, PRECISE)
    value /= alpha
    return value * up, tl.where(is_g_clamped, 0.0, derivative * up), tl.where(is_up_clamped, 0.0, value)


@triton.jit(do_not_specialize=["pairs"])
def expert_gate_kernel(
    z_ptr, hidden_ptr, ends_ptr, backward, stride_z, stride_hidden, pairs, experts, width, limit, alpha, up_offset,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the hidden values. With `backward`, it does what the epilogue `scored_gate_grad` does.

    The backward reads the hidden values' gradient where it then stores them, so the two share a buffer.
    """
    col_blocks = tl.cdiv(width, COLS)
    rows, col_block = tile_rows(tl.program_id(0) // col_blocks, ROWS), tl.program_id(0) % col_blocks
    cols, both = col_block * COLS + tl.arange(0, COLS)[None, :], 2 * col_block * COLS + tl.arange(0, 2 * COLS)[None, :]
    row_mask = rows < tl.load(ends_ptr + experts - 1)
    mask, both_mask = row_mask & (cols < width), row_mask & (both < 2 * width)
    limit, alpha, up_offset = tl.cast(limit, tl.float32), tl.cast(alpha, tl.float32), tl.cast(up_offset, tl.float32)
    if LAYOUT == "interleaved":
        g, up = tl.split(load_tile(z_ptr, stride_z, rows, both, both_mask).reshape(ROWS, COLS, 2))
    elif LAYOUT == "halves":
        g, up = load_tile(z_ptr, stride_z, rows, cols, mask), load_tile(z_ptr + width, stride_z, rows, cols, mask)
    else:
        g, up, up_offset = load_tile(z_ptr, stride_z, rows, cols, mask), tl.zeros([ROWS, COLS], tl.float32), 1.0
    hidden, by_g, by_up = _gated(g, up, limit, alpha, up_offset, ACTIVATION, z_ptr.dtype.element_ty == tl.float32)
    if len(backward) > 0:
        dz_ptr, scores_ptr, partials_ptr = backward
        dhidden = load_tile(hidden_ptr, stride_hidden, rows, cols, mask)
        scores = tl.load(scores_ptr + rows, row_mask, 0.0)
        tl.store(partials_ptr + tl.cast(col_block, tl.int64) * pairs + rows, row_sum(dhidden * hidden), row_mask)
        hidden, dg, dup = hidden * scores, dhidden * scores * by_g, dhidden * scores * by_up
        if LAYOUT == "interleaved":
            store_tile(dz_ptr, stride_z, rows, both, both_mask, tl.join(dg, dup).reshape(ROWS, 2 * COLS))
        else:
            store_tile(dz_ptr, stride_z, rows, cols, mask, dg)
            if LAYOUT == "halves":
                store_tile(dz_ptr + width, stride_z, rows, cols, mask, dup)
        tl.debug_barrier()  # another thread may yet have to read the gradient that this one overwrites
    store_tile(hidden_ptr, stride_hidden, rows, cols, mask, hidden)


def run_gate(z: Tensor, hidden: Tensor, routing: Routing, gate: ExpertGate, dz: Tensor | None = None) -> Tensor | None:
    """Fills `hidden`. Given `dz`, which has the strides of z, it is the backward, and returns the partial sums."""
    (pairs, width), ends = hidden.shape, routing.ends
    tile = row_tile(width, max_cols=256, elements=2048, per_thread=8)
    col_blocks, limit = ceil_div(width, tile.cols), float("inf") if gate.limit is None else gate.limit
    partials = None if dz is None else z.new_empty((col_blocks, pairs), dtype=torch.float32)
    backward: Sequence[Tensor | None] = () if dz is None else (dz, routing.scores, partials)
    launch(
        expert_gate_kernel, (ceil_div(pairs, tile.rows) * col_blocks,),
        z, hidden, ends, backward, z.stride(0), hidden.stride(0), pairs, len(ends), width,
        limit, gate.alpha, gate.up_offset, ACTIVATION=gate.activation, LAYOUT=gate.layout, **tile.constants(),
    )  # fmt: skip
    return partials
