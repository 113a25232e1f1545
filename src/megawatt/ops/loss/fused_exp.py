"""Computes a chunk's unnormalised softmax in the GEMM's epilogue, so that no pass over the logits is needed.

The sum of a row's exponentials is not known until its last tile is done. But bfloat16 has the range of fp32, so the
row's maximum is not needed either: each row is offset by its label's logit, and the division by the sum is applied
later, to the rows of the small operands x and dx. If a logit lies too far above its label's, the GEMM runs again with
that row's maximum as the offset.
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

# In base 2. Neither a sum of such exponentials nor x over that sum comes near the ends of fp32's range.
_MAX_EXPONENT = tl.constexpr(48.0)
_ROWS, _COLS = tl.constexpr(16), tl.constexpr(256)


@triton.jit(do_not_specialize=["count", "ignore_index"])
def loss_label_logits_kernel(
    label_logits_ptr, offsets_ptr, labels_ptr, target_ptr, x_ptr, stride_x, weight_ptr, weight_strides,
    count, width, classes, ignore_index, scale, cap,
):  # fmt: skip
    """A program owns _ROWS tokens, and computes each label's logit, in base 2, as a dot product.

    That logit is the row's offset. An ignored token's offset is infinite, so that its exponentials are zeros.
    """
    stride_weight_row, stride_weight_col = weight_strides
    rows = tile_rows(tl.program_id(0), _ROWS)
    label = tl.load(target_ptr + rows, rows < count, ignore_index)
    valid, in_range = label != ignore_index, (label >= 0) & (label < classes)
    tl.device_assert(in_range | (label == ignore_index), "target must be a class index or ignore_index")
    acc = tl.zeros([_ROWS, _COLS], tl.float32)
    for start in range(0, width, _COLS):
        cols = start + tl.arange(0, _COLS)[None, :]
        mask = valid & in_range & (cols < width)
        weight = load_tile(
            weight_ptr, stride_weight_row, label.to(tl.int64), cols.to(tl.int64) * stride_weight_col, mask
        )
        acc += load_tile(x_ptr, stride_x, rows, cols, mask) * weight
    label_logit = row_sum(acc) * tl.cast(scale, tl.float32)
    if cap is not None:
        label_logit = tanh(label_logit, True) * tl.cast(cap, tl.float32)
    # NaN, so that a bad label cannot pass where assertions are off.
    tl.store(label_logits_ptr + rows, tl.where(in_range, label_logit, float("nan")), rows < count)
    tl.store(offsets_ptr + rows, tl.where(valid, label_logit, float("inf")), rows < count)
    tl.store(labels_ptr + rows, tl.where(valid & in_range, label, -1), rows < count)


@triton.jit
def _reduce_partials(partials_ptr, rows, count, tiles):
    """Returns each row's maximum exponent and its sum of exponentials, over all tiles of columns."""
    maxima, sums = tl.full([_ROWS, _COLS], -float("inf"), tl.float32), tl.zeros([_ROWS, _COLS], tl.float32)
    for start in range(0, tiles, _COLS):
        tile_ids = start + tl.arange(0, _COLS)[None, :]
        ptrs, mask = partials_ptr + 2 * (tile_ids.to(tl.int64) * count + rows), (rows < count) & (tile_ids < tiles)
        maxima = tl.maximum(maxima, tl.load(ptrs, mask, -float("inf")))
        sums += tl.load(ptrs + 1, mask, 0.0)
    return tl.max(maxima, 1, keep_dims=True), row_sum(sums)


@triton.jit(do_not_specialize=["count", "tiles"])
def loss_raise_offsets_kernel(rerun_ptr, offsets_ptr, partials_ptr, count, tiles):
    """A program owns _ROWS tokens. If a row could overflow, it raises the row's offset and requests a rerun."""
    rows = tile_rows(tl.program_id(0), _ROWS)
    row_max, _ = _reduce_partials(partials_ptr, rows, count, tiles)
    too_large = (row_max > _MAX_EXPONENT) & (rows < count)
    tl.store(offsets_ptr + rows, tl.load(offsets_ptr + rows, too_large) + row_max, too_large)
    tl.store(rerun_ptr + 0 * rows, 1, too_large)


@triton.jit(do_not_specialize=["count", "tiles"])
def loss_finish_rows_kernel(
    losses_ptr, row_factors_ptr, scaled_ptr, stride_scaled, exps_ptr, stride_exps, x_ptr, stride_x,
    label_logits_ptr, offsets_ptr, labels_ptr, partials_ptr, weights_ptr, count, tiles, width, cap, z_loss,
):  # fmt: skip
    """A program owns _ROWS tokens, and reduces their partial sums to the loss.

    It also stores the label's entry of `exps`, the factor that turns a row of `exps` into the logits' gradient, and x
    times that factor.
    """
    rows = tile_rows(tl.program_id(0), _ROWS)
    row_mask = rows < count
    label_logit = tl.load(label_logits_ptr + rows, row_mask, 0.0)
    offset = tl.load(offsets_ptr + rows, row_mask, float("inf"))
    label = tl.load(labels_ptr + rows, row_mask, -1)
    valid, label_exp = (label >= 0) | (offset != float("inf")), tl.exp2(label_logit - offset)
    _, other_exps = _reduce_partials(partials_ptr, rows, count, tiles)
    sum_exp, log_sum = label_exp + other_exps, tl.log(label_exp + other_exps)
    loss = (offset - label_logit) / LOG2_E + log_sum
    # The gradient is softmax * (1 + z_grad) - one_hot.
    z_grad = 0.0
    if z_loss is not None:
        lse = offset / LOG2_E + log_sum
        loss, z_grad = loss + tl.cast(z_loss, tl.float32) * lse * lse, 2.0 * tl.cast(z_loss, tl.float32) * lse
        z_grad = tl.where(z_grad == -1.0, -0.99999994, z_grad)
    tl.store(losses_ptr + rows, tl.where(valid, loss, 0.0), row_mask)

    label_grad = (label_exp * z_grad - other_exps) / (1.0 + z_grad)
    if cap is not None:
        label_grad *= 1.0 - (label_logit / tl.cast(cap, tl.float32)) * (label_logit / tl.cast(cap, tl.float32))
    tl.store(exps_ptr + rows * stride_exps + label, label_grad, label >= 0)
    factor = tl.where(valid, (1.0 + z_grad) / sum_exp, 0.0)
    if weights_ptr is not None:
        factor *= tl.load(weights_ptr + rows, row_mask, 0.0)
    tl.store(row_factors_ptr + rows, factor, row_mask)
    for start in range(0, width, _COLS):
        cols = start + tl.arange(0, _COLS)[None, :]
        mask = row_mask & (cols < width)
        store_tile(scaled_ptr, stride_scaled, rows, cols, mask, load_tile(x_ptr, stride_x, rows, cols, mask) * factor)


def supports(bias: Tensor | None, options: LossOptions) -> bool:
    plain = bias is None and not options.label_smoothing
    return plain and options.engine != "vendor" and options.matmul_dtype != torch.float16


def chunk_gradient(
    exps: Tensor,
    losses: Tensor,
    row_factors: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    weights: Tensor | None,
    options: LossOptions,
) -> Tensor:
    """Fills `exps`, `losses` and `row_factors`, and returns x times the factors.

    The logits' gradient is each row of `exps` times its factor.
    """
    (count, width), grid = x.shape, (ceil_div(len(x), _ROWS.value),)
    scale = options.logit_scale * (math.log2(math.e) if options.softcap is None else 1 / options.softcap)
    cap = None if options.softcap is None else options.softcap * math.log2(math.e)
    label_logits, offsets = losses.new_empty(count), losses.new_empty(count)
    labels, rerun = losses.new_empty(count, dtype=torch.int32), losses.new_zeros(1, dtype=torch.int32)
    launch(
        loss_label_logits_kernel, grid, label_logits, offsets, labels, target.contiguous(),
        x, x.stride(0), weight, weight.stride(),
        count, width, len(weight), options.ignore_index, scale, cap, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    terms, softmax = [GemmTerm(x, weight.t())], SoftmaxEpilogue(labels, offsets, scale, cap)
    partials = run_gemm(options.engine, terms, Epilogue("exp", [exps], softmax=softmax))
    assert partials is not None
    launch(loss_raise_offsets_kernel, grid, rerun, offsets, partials, count, len(partials), num_warps=8)
    softmax = softmax._replace(only_if=rerun, partials=partials)
    run_gemm(options.engine, terms, Epilogue("exp", [exps], softmax=softmax))
    scaled = empty_matrix(x, count, width)
    launch(
        loss_finish_rows_kernel, grid, losses, row_factors, scaled, scaled.stride(0), exps, exps.stride(0),
        x, x.stride(0), label_logits, offsets, labels, partials, weights, count, len(partials), width,
        cap, options.z_loss or None, num_warps=8,
    )  # fmt: skip
    return scaled
