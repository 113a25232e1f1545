"""Cross entropy over rows of logits: the loss, its gradient, or both in one kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.loss.labels import check_labels
from megawatt.ops.loss.options import LossOptions
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.targets import DeviceInfo
from megawatt.tiles.activations import LOG2_E, exp, tanh
from megawatt.tiles.rows import load_tile, row_sum, row_tile, rows_and_stride, store_tile, tile_rows
from megawatt.tiles.softmax import LOWEST, online_softmax_step

_VECTOR = 8  # one 128-bit load of 16-bit logits


@triton.jit
def scale_and_cap(raw, logit_scale, softcap, PRECISE: tl.constexpr):
    """Returns the scaled and softcapped logit, and its derivative with respect to raw * logit_scale."""
    logit, derivative = raw.to(tl.float32), 1.0
    if logit_scale is not None:
        logit *= tl.cast(logit_scale, tl.float32)
    if softcap is not None:
        tanh_logit = tanh(logit * (1.0 / tl.cast(softcap, tl.float32)), PRECISE)
        logit, derivative = tanh_logit * tl.cast(softcap, tl.float32), 1.0 - tanh_logit * tanh_logit
    return logit, derivative


@triton.jit
def _split_row(start, width, VECTOR: tl.constexpr):
    """Splits a row that begins at element `start` into an unaligned head, a body of aligned vectors, and a tail.

    Returns the lengths of the head and the body, then the columns of the head and the tail, and their mask.
    """
    head = (-start & (VECTOR - 1)).to(tl.int32)
    body, offsets = tl.maximum(width - head, 0) // VECTOR * VECTOR, tl.arange(0, 2 * VECTOR)[:, None]
    cols = tl.where(offsets < head, offsets, offsets + body)
    return head, body, cols, cols < width


@triton.jit
def _init_state(row_max, VECTORS: tl.constexpr):
    """Returns the online softmax's state for each vector: a maximum, a sum of exponentials and a sum of logits."""
    zeros = tl.zeros([VECTORS, 1], tl.float32)
    return zeros + row_max, zeros, zeros


@triton.jit
def _update_state(state, raw, is_class, logit_scale, softcap, UNMASKED: tl.constexpr):
    maxima, exp_sums, logit_sums = state
    logits = raw.to(tl.float32)
    if not UNMASKED:
        logits, _ = scale_and_cap(logits, logit_scale, softcap, raw.dtype == tl.float32)
        logit_sums += row_sum(logits)  # the padding is zero
        logits = tl.where(is_class, logits, -float("inf"))
    maxima, exp_sums = online_softmax_step(maxima, exp_sums, logits)
    return maxima, exp_sums, logit_sums


@triton.jit
def _reduce_state(state):
    maxima, exp_sums, logit_sums = state
    row_max = tl.max(maxima)
    return row_max, tl.sum(exp_sums * exp(maxima - row_max)), tl.sum(logit_sums)


@triton.jit
def _gradient(raw, is_class, row_max, softmax_coef, uniform_coef, logit_scale, softcap, UNMASKED: tl.constexpr):
    """Returns the gradient of every logit except the label's."""
    PRECISE: tl.constexpr = raw.dtype == tl.float32
    logits, derivative = scale_and_cap(raw, logit_scale, softcap, PRECISE)
    exps = exp(logits - row_max) if PRECISE else tl.exp2(logits * LOG2_E - row_max * LOG2_E)  # one multiply-add
    grad = (exps * softmax_coef - uniform_coef) * derivative
    return grad if UNMASKED else tl.where(is_class, grad, 0.0)


@triton.jit(do_not_specialize=["ignore_index", "stride_weight"])
def cross_entropy_kernel(
    logits_ptr, stride_logits, target_ptr, loss_ptr, statistics_ptr, grad_ptr, weight_ptr, stride_weight,
    classes, width, ignore_index, grad_scale, logit_scale, softcap, smoothing, z_loss,
    UNMASKED: tl.constexpr, UNALIGNED: tl.constexpr, GRAD_ALIGNED: tl.constexpr,
    VECTORS: tl.constexpr, VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program owns one row of `width` logits, of which the first `classes` are not padding.

    The first pass computes the loss by online softmax. Each of a block's VECTORS keeps its own running maximum and sums
    on chip, so the loop has no barrier. The second pass writes the gradient, which may overwrite the logits; it runs
    backwards, to reuse what is still in L2. An ignored row is not read. The kernel is nearly compute-bound, so UNMASKED
    rows, which have no padding, scale, softcap or smoothing, skip all masking.

    The loops cover only the body of an UNALIGNED row, and its head and tail are one more small tile. GRAD_ALIGNED says
    that the body of the gradient's row is then aligned too.
    """
    BLOCK: tl.constexpr = VECTORS * VECTOR
    PADDING: tl.constexpr = -float("inf") if UNMASKED else 0.0
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(target_ptr + row)
    valid = label != ignore_index
    in_range = (label >= 0) & (label < classes)
    tl.device_assert(in_range | (label == ignore_index), "target must be a class index or ignore_index")

    start, head, body = row * stride_logits, 0, width
    body_ptr = logits_ptr + start
    if UNALIGNED:
        head, body, edge_cols, edge_mask = _split_row(start, width, VECTOR)
        body_ptr = logits_ptr + tl.multiple_of(start + head, VECTOR)
        edges = tl.load(logits_ptr + start + edge_cols, edge_mask & valid, PADDING)
    logits_ptr += start
    offsets = tl.arange(0, VECTORS)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]  # [VECTORS, VECTOR]
    blocks, body_classes = tl.cdiv(body, BLOCK), tl.minimum(classes - head, body)

    # NaN, so that a bad label cannot pass where assertions are off.
    label_logit, label_derivative = scale_and_cap(
        tl.load(logits_ptr + label, in_range, float("nan")), logit_scale, softcap, True
    )

    if loss_ptr is not None:
        state = _init_state(LOWEST, VECTORS)
        for block in tl.range(0, tl.where(valid, blocks, 0), num_stages=STAGES):
            cols = block * BLOCK + offsets
            raw = tl.load(body_ptr + cols, cols < body, PADDING)
            state = _update_state(state, raw, cols < body_classes, logit_scale, softcap, UNMASKED)
        row_max, sum_exp, logit_sum = _reduce_state(state)
        if UNALIGNED:
            edge_state = _update_state(
                _init_state(row_max, 2 * VECTOR), edges, edge_cols < classes, logit_scale, softcap, UNMASKED
            )
            new_max, edge_sum_exp, edge_sum = _reduce_state(edge_state)
            row_max, sum_exp, logit_sum = new_max, sum_exp * exp(row_max - new_max) + edge_sum_exp, logit_sum + edge_sum
        log_sum = tl.log(sum_exp)
        loss = row_max - label_logit + log_sum
        if smoothing is not None:
            loss += tl.cast(smoothing, tl.float32) * (label_logit - logit_sum / classes)
        if z_loss is not None:
            loss += tl.cast(z_loss, tl.float32) * (row_max + log_sum) * (row_max + log_sum)
        tl.store(loss_ptr + row, tl.where(valid, loss, 0.0))
        if statistics_ptr is not None:
            # Stored separately: their sum would lose the digits of log_sum when the logits are large.
            tl.store(statistics_ptr + 2 * row, tl.where(valid, row_max, 0.0))
            tl.store(statistics_ptr + 2 * row + 1, tl.where(valid, log_sum, 0.0))
    else:
        row_max, log_sum = tl.load(statistics_ptr + 2 * row), tl.load(statistics_ptr + 2 * row + 1)

    if grad_ptr is not None:
        first = row * width + head
        grad_ptr, grad_body_ptr = (
            grad_ptr + row * width,
            grad_ptr + (tl.multiple_of(first, VECTOR) if GRAD_ALIGNED else first),
        )
        weight = tl.cast(grad_scale, tl.float32)
        if weight_ptr is not None:
            weight *= tl.load(weight_ptr + row * stride_weight)
        # grad = exp(logit - row_max) * softmax_coef - uniform_coef - label_coef
        softmax_coef, uniform_coef, label_coef = weight * exp(-log_sum), 0.0, weight
        if z_loss is not None:
            softmax_coef *= 1.0 + 2.0 * tl.cast(z_loss, tl.float32) * (row_max + log_sum)
        if smoothing is not None:
            uniform_coef = weight * tl.cast(smoothing, tl.float32) / classes
            label_coef *= 1.0 - tl.cast(smoothing, tl.float32)
        for block in tl.range(0, tl.where(valid, blocks, 0), num_stages=STAGES):
            cols = (blocks - 1 - block) * BLOCK + offsets
            raw = tl.load(body_ptr + cols, cols < body, 0.0, eviction_policy="evict_first")
            grad = _gradient(
                raw, cols < body_classes, row_max, softmax_coef, uniform_coef, logit_scale, softcap, UNMASKED
            )
            tl.store(grad_body_ptr + cols, grad, cols < body, eviction_policy="evict_first")
        if UNALIGNED:
            edge_grad = _gradient(
                edges, edge_cols < classes, row_max, softmax_coef, uniform_coef, logit_scale, softcap, UNMASKED
            )
            tl.store(grad_ptr + edge_cols, tl.where(valid, edge_grad, 0.0), edge_mask)
        tl.debug_barrier()  # the label's entry is written twice, by two threads
        label_grad = (exp(label_logit - row_max) * softmax_coef - uniform_coef - label_coef) * label_derivative
        tl.store(grad_ptr + label, label_grad, valid & in_range)
        for block in range(0, tl.where(valid, 0, blocks)):
            tl.store(grad_body_ptr + block * BLOCK + offsets, 0.0, block * BLOCK + offsets < body)


def row_config(width: int, both_passes: bool, device: DeviceInfo) -> dict[str, int]:
    """Returns the block size, stages and warps, as measured on an H100 and an H200 with 128,256 classes."""
    vectors = clamp(next_power_of_two(width) // _VECTOR, 32, 4096 if both_passes else 1024)
    warps = clamp(vectors // (128 if both_passes else 256), 1, 32 if device.arch.startswith("sm") else 16)
    # Two passes need one row at a time on each SM, so that L2 holds them all. One pass needs a deep pipeline.
    stages = 3 if not both_passes and width > 2 * vectors * _VECTOR and device.shared_bytes > 160_000 else 1
    return {"VECTORS": vectors, "VECTOR": _VECTOR, "STAGES": stages, "num_warps": warps}


def launch_cross_entropy(
    logits: Tensor,
    target: Tensor,
    options: LossOptions,
    *,
    classes: int,
    losses: Tensor | None = None,
    statistics: Tensor | None = None,
    grad: Tensor | None = None,
    weights: Tensor | None = None,
    grad_scale: float = 1.0,
) -> None:
    """Fills `losses` and `statistics`, or else reads `statistics`. Also fills `grad`, scaled by each token's weight."""
    if target.is_cpu and not launches_skipped.value:
        check_labels(target, classes, options.ignore_index)  # the interpreter skips a kernel's assertions
    width = logits.shape[-1]
    weights = None if weights is None else weights.reshape(-1)
    rows, stride = rows_and_stride(logits)
    assert rows is not None
    is_unaligned = bool(width % 16 or stride % 16)  # Triton specialises integers only on divisibility by 16
    launch(
        cross_entropy_kernel, (target.numel(),),
        rows, stride, target.contiguous(), losses, statistics, grad,
        weights, 0 if weights is None else weights.stride(0),
        classes, width, options.ignore_index, grad_scale, None if options.logit_scale == 1 else options.logit_scale,
        options.softcap, options.label_smoothing or None, options.z_loss or None,
        UNMASKED=classes == width and options.logit_scale == 1 and not (options.softcap or options.label_smoothing),
        UNALIGNED=is_unaligned, GRAD_ALIGNED=is_unaligned and (stride - width) % _VECTOR == 0,
        **row_config(width, losses is not None and grad is not None, device_info(logits)),
        # Fused with a subtraction, a scaled logit would round one way in one pass and another way in the next.
        enable_fp_fusion=logits.dtype != torch.float32, debug=True, sanitize_overflow=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def loss_scale_gradient_kernel(
    out_ptr, source_ptr, stride_source, scale_ptr, row_factors_ptr, count: tl.int64, width,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, and multiplies it by a scalar on the device and by any factor for each row."""
    col_blocks = tl.cdiv(width, COLS)
    rows = tile_rows(tl.program_id(0) // col_blocks, ROWS)
    cols = tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)
    mask = (rows < count) & (cols[None, :] < width)
    tile = load_tile(source_ptr, stride_source, rows, cols[None, :], mask)
    if row_factors_ptr is not None:
        tile *= tl.load(row_factors_ptr + rows, rows < count)
    store_tile(out_ptr, width, rows, cols[None, :], mask, tile * tl.load(scale_ptr))


def fill_scaled(out: Tensor, source: Tensor, scale: Tensor, row_factors: Tensor | None = None) -> None:
    """Fills the contiguous `out` with the top-left corner of `source`, times `scale` and each row's factor."""
    count, width = out.shape
    tile = row_tile(width, max_cols=2048, elements=1 << 16 if device_info(out) is INTERPRETER else 4096, per_thread=16)
    grid = (ceil_div(count, tile.rows) * ceil_div(width, tile.cols),)
    launch(
        loss_scale_gradient_kernel, grid, out, source, source.stride(0), scale, row_factors, count, width,
        **tile.constants(),
    )  # fmt: skip


def cross_entropy_forward(logits: Tensor, target: Tensor, options: LossOptions) -> Tensors:
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    statistics = losses.new_empty((target.numel(), 2))
    launch_cross_entropy(logits, target, options, classes=logits.shape[-1], losses=losses, statistics=statistics)
    return losses, statistics


def cross_entropy_backward(
    dlosses: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, needs: Sequence[bool], options: LossOptions
) -> Tensors:
    grad = logits.new_empty(logits.shape)
    launch_cross_entropy(
        logits, target, options, classes=logits.shape[-1], statistics=statistics, grad=grad, weights=dlosses
    )
    return (grad,)
