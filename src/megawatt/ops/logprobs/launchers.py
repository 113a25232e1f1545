"""token_logprobs, computed one chunk of tokens at a time: a GEMM, one kernel, and with a frozen head a second GEMM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.logprobs import gradients
from megawatt.ops.logprobs.kernel import logprobs as kernel
from megawatt.ops.logprobs.kernel.rows import scale_rows
from megawatt.ops.logprobs.options import IGNORE_INDEX, LogprobOptions
from megawatt.ops.loss.chunks import grad_scale_for, head_operands, padded_classes
from megawatt.ops.loss.labels import check_labels
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.rows import as_rows

# 1,024 tokens of 151,936 classes in 16 bits, which is enough rows for a GEMM not to wait for the weight.
_SCRATCH_BYTES = 320 << 20


def token_logprobs_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LogprobOptions
) -> Tensors:
    tokens, (classes, width), dtype, engine = target.numel(), weight.shape, options.matmul_dtype, options.engine
    wanted = True, options.entropy, options.log_sum_squares, options.mean_logit
    results = (
        *(x.new_empty(target.shape, dtype=torch.float32) if is_wanted else None for is_wanted in wanted),
        x.new_empty(target.shape, dtype=torch.bool) if options.is_top1 else None,
    )
    saved = x.new_empty((tokens, kernel.SAVED.value), dtype=torch.float32)
    dx = empty_matrix(x, tokens, width, torch.float32) if options.early_dx else None
    if launches_skipped.value or tokens == 0:
        return *results, saved, dx
    if target.is_cpu:
        check_labels(target, classes, IGNORE_INDEX)  # the interpreter skips a kernel's assertions

    hidden, labels, padded = as_rows(x), target.contiguous(), padded_classes(classes)
    weight, bias = head_operands(weight, bias, dtype, engine)
    step = gradients.even_step(tokens, _SCRATCH_BYTES // (padded * dtype.itemsize))
    scratch = weight.new_empty((step, padded))  # of few sizes, so that the allocator can reuse its block
    grad_scale = None if dx is None else grad_scale_for(dtype)
    for start in range(0, tokens, step):
        logits = gradients.fill_logits(engine, scratch, hidden[start : start + step].to(dtype), weight, bias)
        kernel.launch_logprobs(
            logits, labels, results, saved, options, first=start, classes=classes, grad_scale=grad_scale
        )
        if dx is not None:
            run_gemm(engine, [GemmTerm(logits, weight)], Epilogue("plain", [dx[start : start + step]]))
    return *results, saved, dx


def token_logprobs_backward(
    dlogprobs: Tensor | None,
    dentropy: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    saved: Tensor,
    early_dx: Tensor | None,
    needs: Sequence[bool],
    options: LogprobOptions,
) -> Tensors:
    dtype, engine = options.matmul_dtype, options.engine
    if early_dx is not None and dlogprobs is not None and dentropy is None:
        scale = options.logit_scale / grad_scale_for(dtype)
        return (scale_rows(x, early_dx, dlogprobs, scale, saved),)
    if launches_skipped.value:
        return gradients.empty_gradients((x, weight, bias), needs)

    hidden, labels = as_rows(x).to(dtype), target.contiguous()
    dlogprobs, dentropy = (None if grad is None else grad.contiguous() for grad in (dlogprobs, dentropy))
    scratch = gradients.empty_slice(hidden, len(weight), _SCRATCH_BYTES // dtype.itemsize, dtype)

    def logits_gradient(classes: slice, rows: Tensor) -> Tensor:
        logits = gradients.fill_logits(engine, scratch, hidden, rows, None if bias is None else bias[classes].to(dtype))
        kernel.launch_gradient(logits, labels, saved, dlogprobs, dentropy, options, first_class=classes.start)
        return logits

    return gradients.gradients_by_slices(engine, (x, weight, bias), hidden, needs, scratch.shape[1], logits_gradient)
