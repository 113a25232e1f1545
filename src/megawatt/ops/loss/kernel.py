"""Cross entropy over rows of logits: the loss, its gradient, or both in one visit."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.loss.labels import check_labels
from megawatt.ops.loss.options import LossOptions
from megawatt.runtime.arithmetic import ceil_div, clamp, power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import INTERPRETER, DeviceInfo, device_info
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.activations import LOG2_E, exp, tanh
from megawatt.tiles.rows import load_tile, row_sum, row_tile, rows_and_stride, store_tile, tile_rows
from megawatt.tiles.softmax import LOWEST, online_softmax_step

_RUN = 8  # one 128-bit load of 16-bit logits


@triton.jit
def _shape(raw, logit_scale, softcap, PRECISE: tl.constexpr):
    """The logit that the loss sees, and its slope against raw * logit_scale."""
    logit, slope = raw.to(tl.float32), 1.0
    if logit_scale is not None:
        logit *= tl.cast(logit_scale, tl.float32)
    if softcap is not None:
        squashed = tanh(logit * (1.0 / tl.cast(softcap, tl.float32)), PRECISE)
        logit, slope = squashed * tl.cast(softcap, tl.float32), 1.0 - squashed * squashed
    return logit, slope


@triton.jit
def _cut(start, width, RUN: tl.constexpr):
    """A row that lies `start` into its tensor has a head, then a body of whole aligned runs, then a tail.

    Returns the lengths of the first two, and the columns of the head and the tail, with their mask.
    """
    head = (-start & (RUN - 1)).to(tl.int32)
    body, lanes = tl.maximum(width - head, 0) // RUN * RUN, tl.arange(0, 2 * RUN)[:, None]
    cols = tl.where(lanes < head, lanes, lanes + body)
    return head, body, cols, cols < width


@triton.jit
def _open_lanes(top, LANES: tl.constexpr):
    """For each lane, a running maximum, a sum of exponentials and a sum."""
    nothing = tl.zeros([LANES, 1], tl.float32)
    return nothing + top, nothing, nothing


@triton.jit
def _absorb_logits(running, raw, is_real, logit_scale, softcap, BARE: tl.constexpr):
    tops, totals, sums = running
    logits = raw.to(tl.float32)
    if not BARE:
        logits = _shape(logits, logit_scale, softcap, raw.dtype == tl.float32)[0]
        sums += row_sum(logits)  # the padding is zero
        logits = tl.where(is_real, logits, -float("inf"))
    tops, totals = online_softmax_step(tops, totals, logits)
    return tops, totals, sums


@triton.jit
def _merge_lanes(running):
    tops, totals, sums = running
    top = tl.max(tops)
    return top, tl.sum(totals * exp(tops - top)), tl.sum(sums)


@triton.jit
def _gradient(raw, is_real, top, of_softmax, of_every, logit_scale, softcap, BARE: tl.constexpr):
    """Of every logit but the label's."""
    PRECISE: tl.constexpr = raw.dtype == tl.float32
    logits, slope = _shape(raw, logit_scale, softcap, PRECISE)
    grown = exp(logits - top) if PRECISE else tl.exp2(logits * LOG2_E - top * LOG2_E)  # one multiply-add
    grad = (grown * of_softmax - of_every) * slope
    return grad if BARE else tl.where(is_real, grad, 0.0)


@triton.jit(do_not_specialize=["ignore_index", "stride_weight"])
def cross_entropy_kernel(
    logits_ptr, stride_logits, target_ptr, loss_ptr, statistics_ptr, grad_ptr, weight_ptr, stride_weight,
    classes, width, ignore_index, grad_scale, logit_scale, softcap, smoothing, z_loss,
    BARE: tl.constexpr, RAGGED: tl.constexpr, IN_STEP: tl.constexpr,
    LANES: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program owns one row of `width` logits, of which the first `classes` are real.

    One pass finds the loss. Each lane keeps the running maximum of its own runs of RUN logits, so that the loop
    has no barrier. A second pass writes the gradient, which may replace the logits; it walks backwards, to meet
    what is still in L2. An ignored row is not read. Arithmetic, not memory, nearly sets the pace, so BARE rows,
    with no padding and nothing applied to their logits, skip all masking.

    The loops take only the body of a RAGGED row, and its edges are one more small tile. The gradient's body is
    aligned too if its rows are IN_STEP with those of the logits.
    """
    BLOCK: tl.constexpr = LANES * RUN
    PADDING: tl.constexpr = -float("inf") if BARE else 0.0
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(target_ptr + row)
    live = label != ignore_index
    in_range = (label >= 0) & (label < classes)
    tl.device_assert(in_range | (label == ignore_index), "target must be a class index or ignore_index")

    start, head, body = row * stride_logits, 0, width
    body_ptr = logits_ptr + start
    if RAGGED:
        head, body, edge_cols, on_edge = _cut(start, width, RUN)
        body_ptr = logits_ptr + tl.multiple_of(start + head, RUN)
        edges = tl.load(logits_ptr + start + edge_cols, on_edge & live, PADDING)
    logits_ptr += start
    lanes = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]  # [LANES, RUN]
    blocks, real = tl.cdiv(body, BLOCK), tl.minimum(classes - head, body)

    # NaN, so that a bad label cannot pass where assertions are off.
    picked, picked_slope = _shape(tl.load(logits_ptr + label, in_range, float("nan")), logit_scale, softcap, True)

    if loss_ptr is not None:
        running = _open_lanes(LOWEST, LANES)
        for block in tl.range(0, tl.where(live, blocks, 0), num_stages=STAGES):
            cols = block * BLOCK + lanes
            raw = tl.load(body_ptr + cols, cols < body, PADDING)
            running = _absorb_logits(running, raw, cols < real, logit_scale, softcap, BARE)
        top, total, logit_sum = _merge_lanes(running)
        if RAGGED:
            outer = _absorb_logits(_open_lanes(top, 2 * RUN), edges, edge_cols < classes, logit_scale, softcap, BARE)
            higher, edge_total, edge_sum = _merge_lanes(outer)
            top, total, logit_sum = higher, total * exp(top - higher) + edge_total, logit_sum + edge_sum
        log_total = tl.log(total)
        loss = top - picked + log_total
        if smoothing is not None:
            loss += tl.cast(smoothing, tl.float32) * (picked - logit_sum / classes)
        if z_loss is not None:
            loss += tl.cast(z_loss, tl.float32) * (top + log_total) * (top + log_total)
        tl.store(loss_ptr + row, tl.where(live, loss, 0.0))
        if statistics_ptr is not None:
            # Kept apart: their sum would lose the digits of log_total when the logits are large.
            tl.store(statistics_ptr + 2 * row, tl.where(live, top, 0.0))
            tl.store(statistics_ptr + 2 * row + 1, tl.where(live, log_total, 0.0))
    else:
        top, log_total = tl.load(statistics_ptr + 2 * row), tl.load(statistics_ptr + 2 * row + 1)

    if grad_ptr is not None:
        first = row * width + head
        grad_ptr, grad_body_ptr = grad_ptr + row * width, grad_ptr + (tl.multiple_of(first, RUN) if IN_STEP else first)
        weight = tl.cast(grad_scale, tl.float32)
        if weight_ptr is not None:
            weight *= tl.load(weight_ptr + row * stride_weight)
        # grad = exp(logit - top) * of_softmax - of_every - of_label
        of_softmax, of_every, of_label = weight * exp(-log_total), 0.0, weight
        if z_loss is not None:
            of_softmax *= 1.0 + 2.0 * tl.cast(z_loss, tl.float32) * (top + log_total)
        if smoothing is not None:
            of_every = weight * tl.cast(smoothing, tl.float32) / classes
            of_label *= 1.0 - tl.cast(smoothing, tl.float32)
        for block in tl.range(0, tl.where(live, blocks, 0), num_stages=STAGES):
            cols = (blocks - 1 - block) * BLOCK + lanes
            raw = tl.load(body_ptr + cols, cols < body, 0.0, eviction_policy="evict_first")
            grad = _gradient(raw, cols < real, top, of_softmax, of_every, logit_scale, softcap, BARE)
            tl.store(grad_body_ptr + cols, grad, cols < body, eviction_policy="evict_first")
        if RAGGED:
            of_edges = _gradient(edges, edge_cols < classes, top, of_softmax, of_every, logit_scale, softcap, BARE)
            tl.store(grad_ptr + edge_cols, tl.where(live, of_edges, 0.0), on_edge)
        tl.debug_barrier()  # the label's entry is written twice, by two threads
        at_label = (exp(picked - top) * of_softmax - of_every - of_label) * picked_slope
        tl.store(grad_ptr + label, at_label, live & in_range)
        for block in range(0, tl.where(live, 0, blocks)):
            tl.store(grad_body_ptr + block * BLOCK + lanes, 0.0, block * BLOCK + lanes < body)


def _tile(width: int, both_passes: bool, card: DeviceInfo) -> dict[str, int]:
    """Measured on an H100 and an H200 with 128,256 classes."""
    lanes = clamp(power_of_two(width) // _RUN, 32, 4096 if both_passes else 1024)
    warps = clamp(lanes // (128 if both_passes else 256), 1, 32 if card.arch.startswith("sm") else 16)
    # Two passes want one row at a time on each multiprocessor, so that L2 holds them all; one wants a deep queue.
    stages = 3 if not both_passes and width > 2 * lanes * _RUN and card.shared_bytes > 160_000 else 1
    return {"LANES": lanes, "RUN": _RUN, "STAGES": stages, "num_warps": warps}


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
    """Fills `losses` and `statistics`, or reads `statistics`; and fills `grad`, times each token's weight."""
    if target.is_cpu and not launches_skipped():
        check_labels(target, classes, options.ignore_index)  # the interpreter skips a kernel's assertions
    width = logits.shape[-1]
    weights = None if weights is None else weights.reshape(-1)
    rows, stride = rows_and_stride(logits)
    assert rows is not None
    is_ragged = bool(width % 16 or stride % 16)  # all that Triton learns of an integer
    launch(
        cross_entropy_kernel, (target.numel(),),
        rows, stride, target.contiguous(), losses, statistics, grad,
        weights, 0 if weights is None else weights.stride(0),
        classes, width, options.ignore_index, grad_scale, None if options.logit_scale == 1 else options.logit_scale,
        options.softcap, options.label_smoothing or None, options.z_loss or None,
        BARE=classes == width and options.logit_scale == 1 and not (options.softcap or options.label_smoothing),
        RAGGED=is_ragged, IN_STEP=is_ragged and (stride - width) % _RUN == 0,
        **_tile(width, losses is not None and grad is not None, device_info(logits)),
        # Fused with a subtraction, a scaled logit would round one way in one pass and another way in the next.
        enable_fp_fusion=logits.dtype != torch.float32, debug=True, sanitize_overflow=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def loss_scale_gradient_kernel(
    out_ptr, source_ptr, stride_source, scale_ptr, factors_ptr, count: tl.int64, width,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLS)
    rows, cols = tile_rows(tl.program_id(0) // across, ROWS), tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    mask = (rows < count) & (cols[None, :] < width)
    tile = load_tile(source_ptr, stride_source, rows, cols[None, :], mask)
    if factors_ptr is not None:
        tile *= tl.load(factors_ptr + rows, rows < count)
    store_tile(out_ptr, width, rows, cols[None, :], mask, tile * tl.load(scale_ptr))


def fill_scaled(out: Tensor, source: Tensor, scale: Tensor, factors: Tensor | None = None) -> None:
    """A contiguous matrix, from the corner of `source` times a scalar on the device and a factor for each row."""
    count, width = out.shape
    tile = row_tile(width, widest=2048, elements=1 << 16 if device_info(out) is INTERPRETER else 4096, per_thread=16)
    grid = (ceil_div(count, tile.rows) * ceil_div(width, tile.cols),)
    launch(
        loss_scale_gradient_kernel,
        grid,
        out,
        source,
        source.stride(0),
        scale,
        factors,
        count,
        width,
        **tile.constants(),
    )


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
