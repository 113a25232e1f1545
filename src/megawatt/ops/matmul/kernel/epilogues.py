"""What becomes of a tile's sums, as `product.Epilogue` describes. Matrices are (ptr, stride_batch, stride_row)."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate, tanh
from megawatt.tiles.dropout import dropout_factor


def matrices(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple((x, x.stride(0) if x.ndim == 3 else 0, x.stride(-2)) for x in tensors)


def arguments(epilogue: Epilogue) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """(inputs, dropout), and the constants, for `results_of`."""
    dropout = (epilogue.seed, epilogue.dropout) if epilogue.dropout else ()
    return (matrices(epilogue.inputs), dropout), {"KIND": epilogue.kind, "ACTIVATION": epilogue.activation}


@triton.jit
def at(matrix, place):
    """`place` is (batch, rows, cols, mask)."""
    ptr, stride_batch, stride_row = matrix
    return ptr + tl.cast(place[0], tl.int64) * stride_batch + place[1].to(tl.int64) * stride_row + place[2]


@triton.jit
def read(matrix, place):
    return tl.load(at(matrix, place), place[3], 0.0).to(tl.float32)


@triton.jit
def results_of(sums, inputs, dropout, place, KIND: tl.constexpr, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    """All the outputs that an epilogue can have. `sums` holds z, or a gate's two terms."""
    z, kept = sums[0], 1.0
    if len(dropout) > 0:
        kept = dropout_factor(tl.load(dropout[0]), 0, place[1], place[2], dropout[1])
    if KIND == "activate":
        y = activate(z, ACTIVATION, PRECISE)[0] * kept
        if len(inputs) > 0:
            y += read(inputs[0], place)
        return y, z
    elif KIND == "slope":
        value, slope = activate(read(inputs[0], place), ACTIVATION, PRECISE)
        return z * slope * kept, value * kept
    elif KIND == "gate":
        return activate(z, ACTIVATION, PRECISE)[0] * sums[1], z, sums[1]
    elif KIND == "gate_slope":
        value, slope = activate(read(inputs[0], place), ACTIVATION, PRECISE)
        up = read(inputs[1], place)
        return z * up * slope, z * value, value * up
    else:
        return sums


@triton.jit
def finish(
    sums, outputs, inputs, dropout, place, KIND: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr
):
    results = results_of(sums, inputs, dropout, place, KIND, ACTIVATION, outputs[0][0].dtype.element_ty == tl.float32)
    if ACCUMULATE:
        results = (results[0] + read(outputs[0], place),)
    for index in tl.static_range(len(outputs)):
        tl.store(at(outputs[index], place), results[index], place[3])


@triton.jit
def exponentiate(z, softmax, place, tile, size, PRECISE: tl.constexpr):
    """`softmax` is (labels, levels, partials, scale), and then any cap."""
    rows, cols, slope = place[1], place[2], 1.0
    logits = z * tl.cast(softmax[3], tl.float32)
    if len(softmax) > 4:
        squashed = tanh(logits, PRECISE)
        logits, slope = squashed * tl.cast(softmax[4], tl.float32), 1.0 - squashed * squashed
    others = (cols < size[1]) & (cols != tl.load(softmax[0] + rows, rows < size[0], 0))
    above = tl.where(others, logits - tl.load(softmax[1] + rows, rows < size[0], 0.0), -float("inf"))
    powers = tl.exp2(above)
    ptrs = softmax[2] + 2 * (tl.cast(tile, tl.int64) * size[0] + rows)
    tl.store(ptrs, tl.max(above, 1, keep_dims=True), rows < size[0])
    tl.store(ptrs + 1, tl.sum(powers, 1, keep_dims=True), rows < size[0])
    return powers * slope


@triton.jit(do_not_specialize=["stride_split", "splits", "height"])
def gemm_epilogue_kernel(
    first_ptr, sources, outputs, inputs, dropout, stride_split: tl.int64, splits, height, width,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of sums that are already in memory. It adds up their splits in a fixed order."""
    across, down = tl.cdiv(width, COLS), tl.cdiv(height, ROWS)
    rows = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    place = (tl.program_id(0) // across // down, rows, cols, (rows < height) & (cols < width))
    z = read(sources[0], place)
    for split in range(1, splits):
        z += tl.load(at(sources[0], place) + split * (stride_split // 16 * 16), place[3], 0.0)
    sums = (z, read(sources[-1], place)) if KIND == "gate" else (z,)
    finish(sums, outputs, inputs, dropout, place, KIND, ACTIVATION, ACCUMULATE)


def finish_apart(sources: Sequence[Tensor], epilogue: Epilogue, splits: Tensor | None = None) -> None:
    """The epilogue as a kernel of its own. `splits` is the stack of which the source is the first."""
    first, (tensors, constants) = sources[0], arguments(epilogue)
    *batch, height, width = first.shape
    rows, cols = (128, 256) if device_info(first) == INTERPRETER else (64, 32) if width <= 32 else (8, 256)
    launch(
        gemm_epilogue_kernel, ((batch[0] if batch else 1) * ceil_div(height, rows) * ceil_div(width, cols),),
        first, matrices(sources), matrices(epilogue.outputs), *tensors,
        *((0, 1) if splits is None else (splits.stride(0), len(splits))), height, width,
        **constants, ACCUMULATE=epilogue.accumulate, ROWS=rows, COLS=cols, num_warps=8,
    )  # fmt: skip
