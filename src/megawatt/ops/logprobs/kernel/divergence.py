"""The divergence between two rows of logits, a student's and a teacher's, and its gradient by the student's.

Three things keep the digits of a small result. Each softmax leaves its largest term out of its sum. A KL divergence is
summed as q - p - p log(q / p), whose terms are never negative and do not cancel. And a gradient is measured from its
value at the student's largest logit, where nearly all the weight may lie.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.logprobs.kernel.rows import finite, log1p, own_tile, tiles_of
from megawatt.ops.logprobs.options import DivergenceOptions
from megawatt.ops.loss.kernel import scale_and_cap
from megawatt.runtime.arithmetic import clamp, next_power_of_two
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import exp
from megawatt.tiles.rows import store_tile
from megawatt.tiles.softmax import LOWEST

# For each token the backward gets the five `norms` of `_compare`, the anchor, and the mean score over the anchor.
SAVED = tl.constexpr(7)
_SERIES_RANGE = tl.constexpr(0.5)


@triton.jit
def _exp_remainder(x):
    """Returns exp(x) - 1 - x by its series, to fp32's precision within _SERIES_RANGE."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return x * x * (1 / 2 + x * (1 / 6 + x * tail))


@triton.jit
def _kl_terms(p, q, log_ratio):
    """Returns each class's share of KL(p || q), given log(q / p)."""
    far = q - p - tl.where(p == 0.0, 0.0, p * log_ratio)
    return tl.where(tl.abs(log_ratio) < _SERIES_RANGE, p * _exp_remainder(log_ratio), far)


@triton.jit
def _softmax_step(row_max, rest, argmax, logits, cols):
    """Updates a row's maximum, its place, and the sum of the exponentials of all the other logits."""
    block_max, at = tl.max(logits, 0, return_indices=True)
    rises, new_max = block_max > row_max, tl.maximum(row_max, block_max)
    argmax = tl.where(rises, tl.min(cols) + at, argmax)
    rest = tl.where(rises, (rest + 1.0) * exp(row_max - new_max), rest)
    return new_max, rest + tl.sum(tl.where(cols == argmax, 0.0, exp(logits - new_max))), argmax


@triton.jit
def _compare(student, teacher, norms):
    """Returns the student's and the teacher's log-probabilities, and the first less the second."""
    student_max, teacher_max, student_log_sum, teacher_log_sum, log_sum_gap = norms
    student, teacher = student - student_max, teacher - teacher_max
    return student - student_log_sum, teacher - teacher_log_sum, student - teacher - log_sum_gap


@triton.jit
def _score(log_ratio, beta, log_beta, log_rest, MODE: tl.constexpr):
    """Returns log(student / teacher), or for the JSD log(student / mixture)."""
    if MODE == "jsd":
        near = log1p(tl.cast(beta, tl.float32) * (_exp_remainder(-log_ratio) - log_ratio))
        own, other = tl.cast(log_rest, tl.float32), tl.cast(log_beta, tl.float32) - log_ratio
        far = tl.maximum(own, other) + log1p(exp(-tl.abs(own - other)))
        return -tl.where(tl.abs(log_ratio) < _SERIES_RANGE, near, far)
    else:
        return log_ratio


@triton.jit
def _load_logits(ptr, mask, is_class, scale, softcap):
    return tl.where(is_class, scale_and_cap(tl.load(ptr, mask, 0.0), scale, softcap, True)[0], -float("inf"))


@triton.jit
def token_divergence_kernel(
    student_ptr, teacher_ptr, divergence_ptr, entropy_ptr, saved_ptr, classes, width,
    scale, softcap, teacher_scale, teacher_softcap, beta, rest_beta, log_beta, log_rest,
    MODE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns one token's two rows of `width` logits, of which the first `classes` are not padding.

    The first pass is an online softmax over each row. The second sums the divergence, the entropy, and the mean score
    that the gradient needs; it runs backwards, to reuse what is still in L2.
    """
    row = tl.program_id(0).to(tl.int64)
    student_ptr, teacher_ptr, blocks = student_ptr + row * width, teacher_ptr + row * width, tl.cdiv(width, BLOCK)
    student_max, student_rest, argmax = (
        tl.full([], LOWEST, tl.float32),
        tl.full([], 0, tl.float32),
        tl.full([], 0, tl.int32),
    )
    teacher_max, teacher_rest, teacher_argmax = student_max, student_rest, argmax
    for block in range(0, blocks):
        cols = block * BLOCK + tl.arange(0, BLOCK)
        student = _load_logits(student_ptr + cols, cols < width, cols < classes, scale, softcap)
        teacher = _load_logits(teacher_ptr + cols, cols < width, cols < classes, teacher_scale, teacher_softcap)
        student_max, student_rest, argmax = _softmax_step(student_max, student_rest, argmax, student, cols)
        teacher_max, teacher_rest, teacher_argmax = _softmax_step(
            teacher_max, teacher_rest, teacher_argmax, teacher, cols
        )
    gap = log1p(tl.abs(student_rest - teacher_rest) / (1.0 + tl.minimum(student_rest, teacher_rest)))
    gap = tl.where(student_rest < teacher_rest, -gap, gap)
    norms = student_max, teacher_max, log1p(student_rest), log1p(teacher_rest), gap
    at_argmax = scale_and_cap(tl.load(teacher_ptr + argmax), teacher_scale, teacher_softcap, True)[0]
    anchor = _score(_compare(student_max, at_argmax, norms)[2], beta, log_beta, log_rest, MODE)

    divergences = tl.zeros([BLOCK], tl.float32)
    entropies, scores = divergences, divergences
    for block in range(0, blocks):
        cols = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        student = _load_logits(student_ptr + cols, cols < width, cols < classes, scale, softcap)
        teacher = _load_logits(teacher_ptr + cols, cols < width, cols < classes, teacher_scale, teacher_softcap)
        log_p, teacher_log_p, log_ratio = _compare(student, teacher, norms)
        p, teacher_p, score = exp(log_p), exp(teacher_log_p), _score(log_ratio, beta, log_beta, log_rest, MODE)
        if MODE == "forward":
            divergences += _kl_terms(teacher_p, p, log_ratio)
        elif MODE == "reverse":
            divergences += _kl_terms(p, teacher_p, -log_ratio)
        else:
            own_share, teacher_share = tl.cast(rest_beta, tl.float32), tl.cast(beta, tl.float32)
            mixture = own_share * p + teacher_share * teacher_p
            teacher_score = _score(-log_ratio, rest_beta, log_rest, log_beta, MODE)
            divergences += own_share * _kl_terms(p, mixture, -score)
            divergences += teacher_share * _kl_terms(teacher_p, mixture, -teacher_score)
        entropies -= p * finite(log_p)
        scores += tl.where(p == 0.0, 0.0, p * (score - anchor))
    tl.store(divergence_ptr + row, tl.sum(divergences))
    tl.store(entropy_ptr + row, tl.sum(entropies))
    for index in tl.static_range(5):
        tl.store(saved_ptr + SAVED * row + index, norms[index])
    tl.store(saved_ptr + SAVED * row + 5, anchor)
    tl.store(saved_ptr + SAVED * row + 6, tl.sum(scores))


def launch_divergence(
    student: Tensor,
    teacher: Tensor,
    divergence: Tensor,
    entropy: Tensor,
    saved: Tensor,
    options: DivergenceOptions,
    *,
    classes: int,
) -> None:
    count, width = student.shape
    block = clamp(next_power_of_two(width), 128, 4096)
    launch(
        token_divergence_kernel, (count,), student, teacher, divergence, entropy, saved, classes, width,
        *_scalars(options), MODE=_mode(options), BLOCK=block, num_warps=clamp(block // 256, 1, 16),
        # Fused with a subtraction, a scaled logit would round one way in one pass and another way in the next.
        enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "classes"])
def token_divergence_gradient_kernel(
    grad_ptr, student_ptr, teacher_ptr, stride, saved_ptr, upstream_ptr, count, width, classes,
    scale, softcap, teacher_scale, teacher_softcap, beta, rest_beta, log_beta, log_rest,
    MODE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, and writes the gradient of the student's logits, with zeros after the last class."""
    rows, cols = own_tile(width, ROWS, COLS)
    row_mask = rows < count
    mask, offsets = row_mask & (cols < width), rows * stride + cols
    saved_ptr += SAVED * rows
    norms = ()
    for index in tl.static_range(5):
        norms += (tl.load(saved_ptr + index, row_mask, 0.0),)  # type: ignore[assignment]
    anchor, mean_score = tl.load(saved_ptr + 5, row_mask, 0.0), tl.load(saved_ptr + 6, row_mask, 0.0)
    student, derivative = scale_and_cap(tl.load(student_ptr + offsets, mask, 0.0), scale, softcap, True)
    teacher = scale_and_cap(tl.load(teacher_ptr + offsets, mask, 0.0), teacher_scale, teacher_softcap, True)[0]
    log_p, teacher_log_p, log_ratio = _compare(student, teacher, norms)
    p, coef = exp(log_p), tl.cast(scale, tl.float32)
    if MODE == "forward":
        teacher_p = exp(teacher_log_p)
        near = teacher_p * (log_ratio + _exp_remainder(log_ratio))
        grad = tl.where(tl.abs(log_ratio) < _SERIES_RANGE, near, p - teacher_p)
    else:
        grad = tl.where(p == 0.0, 0.0, p * (_score(log_ratio, beta, log_beta, log_rest, MODE) - anchor - mean_score))
    if MODE == "jsd":
        coef *= tl.cast(rest_beta, tl.float32)
    grad *= coef * derivative
    if upstream_ptr is not None:
        grad *= tl.load(upstream_ptr + rows, row_mask, 0.0)
    store_tile(grad_ptr, stride, rows, cols, mask, tl.where(cols < classes, grad, 0.0))


def launch_gradient(
    grad: Tensor,
    student: Tensor,
    teacher: Tensor,
    saved: Tensor,
    upstream: Tensor | None,
    options: DivergenceOptions,
    *,
    classes: int,
) -> None:
    """Fills as much of `grad` as `student` covers. The three matrices have the same row stride."""
    tile, grid = tiles_of(student)
    launch(
        token_divergence_gradient_kernel, grid, grad, student, teacher, student.stride(0), saved, upstream,
        *student.shape, classes, *_scalars(options), MODE=_mode(options), **tile.constants(), enable_fp_fusion=False,
    )  # fmt: skip


def _mode(options: DivergenceOptions) -> str:
    return {0.0: "forward", 1.0: "reverse"}.get(options.beta, "jsd")


def _scalars(options: DivergenceOptions) -> tuple[float | None, ...]:
    """Returns the kernels' scalar arguments. 1 - beta and the logarithms are taken here, before beta is rounded."""
    beta = options.beta
    logs = (math.log(beta), math.log1p(-beta)) if 0 < beta < 1 else (0.0, 0.0)
    return options.logit_scale, options.softcap, options.teacher_scale, options.teacher_softcap, beta, 1 - beta, *logs
