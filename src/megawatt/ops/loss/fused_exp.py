"""A chunk's logits as powers, straight from the product's epilogue, so that no pass over them is needed.

The softmax is these powers over their sum, which is not known until the last tile is done. But bfloat16 has the range
of fp32, so the powers need no common scale: they are taken relative to the label's logit, and the sum later divides
the rows of the small operands. Should a logit lie too far above its label's, the product runs again from the maximum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.loss.options import LossOptions
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, SoftmaxEpilogue, empty_matrix
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import LOG2_E, tanh
from megawatt.tiles.rows import load_tile, row_sum, store_tile, tile_rows

# In base 2. Neither a sum of such powers nor x over that sum comes near the ends of the range.
_HEADROOM = tl.constexpr(48.0)
_ROWS, _COLS = tl.constexpr(16), tl.constexpr(256)


@triton.jit(do_not_specialize=["count", "ignore_index"])
def loss_label_logits_kernel(
    picked_ptr, levels_ptr, labels_ptr, target_ptr, x_ptr, stride_x, weight_ptr, weight_strides,
    count, width, classes, ignore_index, scale, cap,
):  # fmt: skip
    """A program finds the label's logit, in base 2, for some tokens. An ignored token's powers will be zeros."""
    rows = tile_rows(tl.program_id(0), _ROWS)
    label = tl.load(target_ptr + rows, rows < count, ignore_index)
    live, in_range = label != ignore_index, (label >= 0) & (label < classes)
    tl.device_assert(in_range | (label == ignore_index), "target must be a class index or ignore_index")
    products = tl.zeros([_ROWS, _COLS], tl.float32)
    for start in range(0, width, _COLS):
        cols = start + tl.arange(0, _COLS)[None, :]
        mask = live & in_range & (cols < width)
        weight = load_tile(
            weight_ptr, weight_strides[0], label.to(tl.int64), cols.to(tl.int64) * weight_strides[1], mask
        )
        products += load_tile(x_ptr, stride_x, rows, cols, mask) * weight
    picked = row_sum(products) * tl.cast(scale, tl.float32)
    if cap is not None:
        picked = tanh(picked, True) * tl.cast(cap, tl.float32)
    # NaN, so that a bad label cannot pass where assertions are off.
    tl.store(picked_ptr + rows, tl.where(in_range, picked, float("nan")), rows < count)
    tl.store(levels_ptr + rows, tl.where(live, picked, float("inf")), rows < count)
    tl.store(labels_ptr + rows, tl.where(live & in_range, label, -1), rows < count)


@triton.jit
def _fold(partials_ptr, rows, count, tiles):
    """The greatest exponent of each row, and the sum of its powers."""
    tops, totals = tl.full([_ROWS, _COLS], -float("inf"), tl.float32), tl.zeros([_ROWS, _COLS], tl.float32)
    for start in range(0, tiles, _COLS):
        own = start + tl.arange(0, _COLS)[None, :]
        ptrs, mask = partials_ptr + 2 * (own.to(tl.int64) * count + rows), (rows < count) & (own < tiles)
        tops = tl.maximum(tops, tl.load(ptrs, mask, -float("inf")))
        totals += tl.load(ptrs + 1, mask, 0.0)
    return tl.max(tops, 1, keep_dims=True), row_sum(totals)


@triton.jit(do_not_specialize=["count", "tiles"])
def loss_raise_offsets_kernel(again_ptr, levels_ptr, partials_ptr, count, tiles):
    rows = tile_rows(tl.program_id(0), _ROWS)
    top = _fold(partials_ptr, rows, count, tiles)[0]
    far = (top > _HEADROOM) & (rows < count)
    tl.store(levels_ptr + rows, tl.load(levels_ptr + rows, far) + top, far)
    tl.store(again_ptr + 0 * rows, 1, far)


@triton.jit(do_not_specialize=["count", "tiles"])
def loss_finish_rows_kernel(
    losses_ptr, factors_ptr, scaled_ptr, stride_scaled, powers_ptr, stride_powers, x_ptr, stride_x,
    picked_ptr, levels_ptr, labels_ptr, partials_ptr, weights_ptr, count, tiles, width, cap, z_loss,
):  # fmt: skip
    """A program finishes some tokens: the loss, the label's entry, and the factor that makes the row a gradient."""
    rows = tile_rows(tl.program_id(0), _ROWS)
    inside = rows < count
    picked, level = tl.load(picked_ptr + rows, inside, 0.0), tl.load(levels_ptr + rows, inside, float("inf"))
    label = tl.load(labels_ptr + rows, inside, -1)
    live, own = (label >= 0) | (level != float("inf")), tl.exp2(picked - level)
    others = _fold(partials_ptr, rows, count, tiles)[1]
    total, log_total = own + others, tl.log(own + others)
    loss = (level - picked) / LOG2_E + log_total
    # The gradient is softmax * (1 + growth) - one_hot.
    growth = 0.0
    if z_loss is not None:
        lse = level / LOG2_E + log_total
        loss, growth = loss + tl.cast(z_loss, tl.float32) * lse * lse, 2.0 * tl.cast(z_loss, tl.float32) * lse
        growth = tl.where(growth == -1.0, -0.99999994, growth)
    tl.store(losses_ptr + rows, tl.where(live, loss, 0.0), inside)

    entry = (own * growth - others) / (1.0 + growth)
    if cap is not None:
        entry *= 1.0 - (picked / tl.cast(cap, tl.float32)) * (picked / tl.cast(cap, tl.float32))
    tl.store(powers_ptr + rows * stride_powers + label, entry, label >= 0)
    factor = tl.where(live, (1.0 + growth) / total, 0.0)
    if weights_ptr is not None:
        factor *= tl.load(weights_ptr + rows, inside, 0.0)
    tl.store(factors_ptr + rows, factor, inside)
    for start in range(0, width, _COLS):
        cols = start + tl.arange(0, _COLS)[None, :]
        mask = inside & (cols < width)
        store_tile(scaled_ptr, stride_scaled, rows, cols, mask, load_tile(x_ptr, stride_x, rows, cols, mask) * factor)


def takes(bias: Tensor | None, options: LossOptions) -> bool:
    plain = bias is None and not options.label_smoothing
    return plain and options.engine != "vendor" and options.matmul_dtype != torch.float16


def chunk_gradient(
    powers: Tensor,
    losses: Tensor,
    factors: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    weights: Tensor | None,
    options: LossOptions,
) -> Tensor:
    """Fills the first three. The factors make the rows of `powers` the logits' gradient. Returns x times them."""
    (count, width), grid = x.shape, (ceil_div(len(x), _ROWS.value),)
    scale = options.logit_scale * (math.log2(math.e) if options.softcap is None else 1 / options.softcap)
    cap = None if options.softcap is None else options.softcap * math.log2(math.e)
    picked, levels = losses.new_empty(count), losses.new_empty(count)
    labels, again = losses.new_empty(count, dtype=torch.int32), losses.new_zeros(1, dtype=torch.int32)
    launch(
        loss_label_logits_kernel, grid, picked, levels, labels, target.contiguous(), x, x.stride(0), weight, weight.stride(),
        count, width, len(weight), options.ignore_index, scale, cap, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    terms, softmax = [GemmTerm(x, weight.t())], SoftmaxEpilogue(labels, levels, scale, cap)
    partials = run_gemm(options.engine, terms, Epilogue("exponentiate", [powers], softmax=softmax))
    assert partials is not None
    launch(loss_raise_offsets_kernel, grid, again, levels, partials, count, len(partials), num_warps=8)
    softmax = softmax._replace(only_if=again, partials=partials)
    run_gemm(options.engine, terms, Epilogue("exponentiate", [powers], softmax=softmax))
    scaled = empty_matrix(x, count, width)
    launch(
        loss_finish_rows_kernel, grid, losses, factors, scaled, scaled.stride(0), powers, powers.stride(0), x, x.stride(0),
        picked, levels, labels, partials, weights, count, len(partials), width, cap, options.z_loss or None,
        num_warps=8,
    )  # fmt: skip
    return scaled
