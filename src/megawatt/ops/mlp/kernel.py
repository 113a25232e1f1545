"""The forward of a narrow MLP as one kernel."""

import functools
import itertools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.device import INTERPRETER, Card, card_of, product_precision
from megawatt.runtime.launch import ceil_div, launch, power_of_two
from megawatt.runtime.observer import note_products
from megawatt.runtime.tuning import tuned
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import load_tile, rows_and_stride, store_tile, tile_rows


class Tiles(NamedTuple):
    rows: int
    hidden: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["count"])
def _narrow_mlp(
    y_ptr, x_ptr, stride_x, residual_ptr, stride_residual, w1_ptr, w1_strides, b1_ptr, w2_ptr, w2_strides, b2_ptr,
    count: tl.int64, width, hidden, out_width, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS tokens. Their inputs and outputs stay on the chip while it walks the hidden units, as
    attention walks its keys.
    """
    rows, cols, out_cols = tile_rows(tl.program_id(0), ROWS), tl.arange(0, WIDTH), tl.arange(0, OUT_WIDTH)[None, :]
    x = tl.load(x_ptr + rows * stride_x + cols[None, :], (rows < count) & (cols < width)[None, :], 0.0)
    acc = tl.zeros([ROWS, OUT_WIDTH], tl.float32)
    for start in range(0, hidden, HIDDEN):
        units = start + tl.arange(0, HIDDEN)
        w1_ptrs = w1_ptr + units[None, :] * w1_strides[0] + cols[:, None] * w1_strides[1]
        w1 = tl.load(w1_ptrs, (units < hidden)[None, :] & (cols < width)[:, None], 0.0)  # [WIDTH, HIDDEN]
        z = tl.dot(x, w1, input_precision=PRECISION)
        if b1_ptr is not None:
            z += tl.load(b1_ptr + units, units < hidden, 0.0).to(tl.float32)[None, :]
        w2_ptrs = w2_ptr + out_cols * w2_strides[0] + units[:, None] * w2_strides[1]
        w2 = tl.load(w2_ptrs, (units < hidden)[:, None] & (out_cols < out_width), 0.0)  # [HIDDEN, OUT_WIDTH]
        acc = tl.dot(activate(z, ACTIVATION, x.dtype == tl.float32)[0].to(x.dtype), w2, acc, input_precision=PRECISION)
    mask = (rows < count) & (out_cols < out_width)
    if b2_ptr is not None:
        acc += tl.load(b2_ptr + out_cols, out_cols < out_width, 0.0).to(tl.float32)
    if residual_ptr is not None:
        acc += load_tile(residual_ptr, stride_residual, rows, out_cols, mask)
    store_tile(y_ptr, out_width, rows, out_cols, mask, acc)


@functools.cache
def _candidates(card: Card, width: int) -> tuple[Tiles, ...]:
    """For 16 bits. The default first."""
    others = (
        Tiles(rows, hidden, warps, stages)
        for (rows, warps), hidden, stages in itertools.product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3))
        if rows * (width + hidden) <= 6144 * warps and 2 * width * (rows + 2 * hidden * stages) <= card.shared_bytes
    )
    return tuple(dict.fromkeys((Tiles(64, 32, 4, 2), *others)))


def narrow_forward(
    y: Tensor,
    x: Tensor,
    residual: Tensor | None,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
) -> None:
    card, count = card_of(x), x.shape[:-1].numel()
    width, out_width = (max(power_of_two(size), 16) for size in (x.shape[-1], y.shape[-1]))
    widest = max(width, out_width, 64)
    if card == INTERPRETER or x.itemsize == 4:
        tiles = Tiles(64, 64 if card == INTERPRETER else 16, 4, 1)
    else:
        tiles = tuned(card, f"mlp/narrow/{widest}", _candidates(card, widest))
    note_products(2.0 * count * (w1.numel() + w2.numel()), x.dtype)
    b1, b2 = (None if bias is None else bias.contiguous() for bias in (b1, b2))
    launch(
        _narrow_mlp, (ceil_div(count, tiles.rows) if y.shape[-1] else 0,),
        y, *rows_and_stride(x), *rows_and_stride(residual), w1, w1.stride(), b1, w2, w2.stride(), b2,
        count, x.shape[-1], w1.shape[0], y.shape[-1], ACTIVATION=activation, PRECISION=product_precision(x.dtype),
        ROWS=tiles.rows, HIDDEN=tiles.hidden, WIDTH=width, OUT_WIDTH=out_width,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
