"""The statistics of rows of logits, and the gradient of the log-probability and the entropy.

The target's logit is left out of every running sum. So 1 - p is a sum of small terms and not a difference, and both
log p and its gradient keep their digits as p nears 1.
"""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.logprobs.kernel.rows import finite, log1p, own_tile, tiles_of
from megawatt.ops.logprobs.options import IGNORE_INDEX, LogprobOptions
from megawatt.ops.loss.chunks import padded_classes
from megawatt.ops.loss.kernel import row_config, scale_and_cap
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import exp
from megawatt.tiles.rows import row_sum, store_tile
from megawatt.tiles.softmax import LOWEST

# For each token the backward gets 1 - p, the largest logit, the log of the sum of exponentials, and the entropy.
SAVED = tl.constexpr(4)
_IGNORED = tl.constexpr(IGNORE_INDEX)


@triton.jit
def _rebase(sums, old_max, new_max):
    """Returns the sums of e, of e log e and of e², for e = exp(logit - new_max) in place of exp(logit - old_max)."""
    exp_sum, weighted_sum, square_sum = sums
    rescale = exp(old_max - new_max)
    weighted_sum = (weighted_sum + exp_sum * finite(old_max - new_max)) * rescale
    return exp_sum * rescale, weighted_sum, square_sum * rescale * rescale


@triton.jit(do_not_specialize=["first"])
def token_logprobs_kernel(
    logits_ptr, target_ptr, logprob_ptr, entropy_ptr, squares_ptr, mean_ptr, top1_ptr, saved_ptr,
    first, classes, width, logit_scale, softcap, grad_scale,
    VECTORS: tl.constexpr, VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program owns one row of `width` logits, of which the first `classes` are not padding.

    The first pass is an online softmax over all classes but the target. Each of a block's VECTORS keeps its own maximum
    and sums on chip, so the loop has no barrier; the compiler drops the sums that no result needs. Given `grad_scale`,
    a second pass overwrites the row with the gradient of log p over 1 - p. It runs backwards, to reuse what is in L2.
    """
    BLOCK: tl.constexpr = VECTORS * VECTOR
    PRECISE: tl.constexpr = logits_ptr.dtype.element_ty == tl.float32
    logits_ptr += tl.program_id(0).to(tl.int64) * width
    token = tl.program_id(0).to(tl.int64) + first
    target = tl.load(target_ptr + token)
    valid, in_range = target != _IGNORED, (target >= 0) & (target < classes)
    tl.device_assert(in_range | (target == _IGNORED), "target must be a class index or -100")
    label = tl.where(in_range, target, -1).to(tl.int32)
    # NaN, so that a bad label cannot pass where assertions are off.
    label_raw = tl.load(logits_ptr + label, in_range, float("nan"))
    label_logit, label_derivative = scale_and_cap(label_raw, logit_scale, softcap, PRECISE)
    offsets = tl.arange(0, VECTORS)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]  # [VECTORS, VECTOR]
    blocks = tl.cdiv(width, BLOCK)

    zeros = tl.zeros([VECTORS, 1], tl.float32)
    maxima, exp_sums, weighted_sums, square_sums, logit_sums = zeros + LOWEST, zeros, zeros, zeros, zeros
    for block in tl.range(0, tl.where(valid, blocks, 0), num_stages=STAGES):
        cols = block * BLOCK + offsets
        logits = scale_and_cap(tl.load(logits_ptr + cols, cols < width, 0.0), logit_scale, softcap, PRECISE)[0]
        logit_sums += row_sum(tl.where(cols < classes, logits, 0.0))
        logits = tl.where((cols < classes) & (cols != label), logits, -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(logits, 1, keep_dims=True))
        exp_sums, weighted_sums, square_sums = _rebase((exp_sums, weighted_sums, square_sums), maxima, new_maxima)
        exps, maxima = exp(logits - new_maxima), new_maxima
        exp_sums += row_sum(exps)
        weighted_sums += row_sum(exps * finite(logits - new_maxima))
        square_sums += row_sum(exps * exps)
    other_max = tl.max(maxima)
    exp_sums, weighted_sums, square_sums = _rebase((exp_sums, weighted_sums, square_sums), maxima, other_max)
    other_sum, row_max = tl.sum(exp_sums), tl.maximum(other_max, label_logit)
    others, weighted, squares = _rebase((other_sum, tl.sum(weighted_sums), tl.sum(square_sums)), other_max, row_max)

    label_exp = exp(label_logit - row_max)
    total = label_exp + others
    log_total = log1p(tl.where(label_logit >= other_max, others, others - 1.0 + label_exp))
    tl.store(logprob_ptr + token, tl.where(valid, label_logit - row_max - log_total, 0.0))
    tl.store(saved_ptr + SAVED * token, tl.where(valid, others / total, 0.0))
    tl.store(saved_ptr + SAVED * token + 1, tl.where(valid, row_max, 0.0))
    tl.store(saved_ptr + SAVED * token + 2, tl.where(valid, log_total, 0.0))
    entropy = 0.0
    if entropy_ptr is not None:
        entropy = tl.where(valid, log_total - (weighted + label_exp * finite(label_logit - row_max)) / total, 0.0)
        tl.store(entropy_ptr + token, entropy)
    tl.store(saved_ptr + SAVED * token + 3, entropy)
    if squares_ptr is not None:
        tl.store(squares_ptr + token, tl.where(valid, tl.log(squares + label_exp * label_exp) - 2.0 * log_total, 0.0))
    if mean_ptr is not None:
        tl.store(mean_ptr + token, tl.sum(logit_sums) / classes)
    if top1_ptr is not None:
        # Only a tie for the maximum has to know which came first.
        earlier = zeros - float("inf")
        for block in range(0, tl.where(label_logit == other_max, tl.cdiv(label, BLOCK), 0)):
            cols = block * BLOCK + offsets
            logits = scale_and_cap(tl.load(logits_ptr + cols, cols < width, 0.0), logit_scale, softcap, PRECISE)[0]
            earlier = tl.maximum(earlier, tl.max(tl.where(cols < label, logits, -float("inf")), 1, keep_dims=True))
        tl.store(top1_ptr + token, (label_logit >= other_max) & (label_logit > tl.max(earlier)))

    if grad_scale is not None:
        tl.debug_barrier()  # every thread has read the label's logit before one overwrites it
        unit = tl.cast(grad_scale, tl.float32)
        coef = tl.where(other_sum == 0.0, 0.0, -unit / other_sum)
        for block in tl.range(0, blocks, num_stages=STAGES):
            cols = (blocks - 1 - block) * BLOCK + offsets
            raw = tl.load(logits_ptr + cols, (cols < width) & valid, 0.0, eviction_policy="evict_first")
            logits, derivative = scale_and_cap(raw, logit_scale, softcap, PRECISE)
            grad = tl.where(cols == label, unit * label_derivative, exp(logits - other_max) * coef * derivative)
            grad = tl.where((cols < classes) & valid, grad, 0.0)
            tl.store(logits_ptr + cols, grad, cols < width, eviction_policy="evict_first")


def launch_logprobs(
    logits: Tensor,
    target: Tensor,
    results: Tensors,
    saved: Tensor,
    options: LogprobOptions,
    *,
    first: int,
    classes: int,
    grad_scale: float | None,
) -> None:
    """Fills `results` and `saved` from token `first` on. The rows of `logits` are `padded_classes` apart."""
    width = padded_classes(classes)
    config = row_config(width, grad_scale is not None, device_info(logits))
    if options.entropy and grad_scale is None:
        config["num_warps"] *= 2  # the further sums would take all of a thread's registers
    launch(
        token_logprobs_kernel, (len(logits),), logits, target, *results, saved,
        first, classes, width, *_shaping(options), grad_scale, **config,
        # Fused with a subtraction, a scaled logit would differ from the maximum that it is, by more than 1 - p.
        enable_fp_fusion=False, debug=True, sanitize_overflow=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "first_class"])
def token_logprobs_gradient_kernel(
    logits_ptr, stride_logits, target_ptr, saved_ptr, dlogprob_ptr, dentropy_ptr,
    count, width, first_class, logit_scale, softcap, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of a slice of the classes, and overwrites its logits with their gradient."""
    rows, cols = own_tile(width, ROWS, COLS)
    row_mask = rows < count
    mask = row_mask & (cols < width)
    label = tl.load(target_ptr + rows, row_mask, _IGNORED)
    saved_ptr += SAVED * rows
    raw = tl.load(logits_ptr + rows * stride_logits + cols, mask, 0.0)
    logits, derivative = scale_and_cap(raw, logit_scale, softcap, raw.dtype == tl.float32)
    log_p = logits - tl.load(saved_ptr + 1, row_mask, 0.0) - tl.load(saved_ptr + 2, row_mask, 0.0)
    p, grad = exp(log_p), tl.zeros([ROWS, COLS], tl.float32)
    if dlogprob_ptr is not None:
        of_logprob = tl.where(cols == label - first_class, tl.load(saved_ptr, row_mask, 0.0), -p)
        grad += tl.load(dlogprob_ptr + rows, row_mask, 0.0) * of_logprob
    if dentropy_ptr is not None:
        grad -= (
            tl.load(dentropy_ptr + rows, row_mask, 0.0) * p * (finite(log_p) + tl.load(saved_ptr + 3, row_mask, 0.0))
        )
    if logit_scale is not None:
        grad *= tl.cast(logit_scale, tl.float32)
    store_tile(logits_ptr, stride_logits, rows, cols, mask, tl.where(label != _IGNORED, grad * derivative, 0.0))


def launch_gradient(
    logits: Tensor,
    target: Tensor,
    saved: Tensor,
    dlogprobs: Tensor | None,
    dentropy: Tensor | None,
    options: LogprobOptions,
    *,
    first_class: int,
) -> None:
    tile, grid = tiles_of(logits)
    launch(
        token_logprobs_gradient_kernel, grid, logits, logits.stride(0), target, saved, dlogprobs, dentropy,
        *logits.shape, first_class, *_shaping(options), **tile.constants(), enable_fp_fusion=False,
    )  # fmt: skip


def _shaping(options: LogprobOptions) -> tuple[float | None, float | None]:
    return None if options.logit_scale == 1 else options.logit_scale, options.softcap
