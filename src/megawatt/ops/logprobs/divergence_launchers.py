"""token_divergence, computed one chunk of tokens at a time, from logits in fp32.

A student near its teacher differs from it by less than 16 bits would round away. Whole rows are in memory, so each
model's GEMM runs once however many passes the kernel makes, and a frozen student head takes three GEMMs in all.
"""

from typing import Any

import torch
from torch import Tensor

from megawatt.ops.logprobs import gradients
from megawatt.ops.logprobs.kernel import divergence as kernel
from megawatt.ops.logprobs.kernel.rows import scale_rows
from megawatt.ops.loss.chunks import head_operands, padded_classes
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.rows import as_rows

# 512 tokens of 151,936 classes, at ten bytes for the two logits and the gradient.
_MAX_ELEMENTS = 80 << 20
_MAX_PER_TOKEN = 32_768  # so that a small batch takes no more memory than in TRL's tiles


def token_divergence_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensors:
    teacher_x, teacher_weight, teacher_bias, options = rest
    (tokens, width), classes, dtype, engine = x.shape, len(weight), options.matmul_dtype, options.engine
    divergence, entropy = (x.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    saved = divergence.new_empty((tokens, kernel.SAVED.value))
    dx = empty_matrix(x, tokens, width, torch.float32) if options.early_dx else None
    if launches_skipped.value or tokens == 0:
        return divergence, entropy, saved, dx

    hidden, teacher_hidden, padded = as_rows(x), as_rows(teacher_x), padded_classes(classes)
    weight, _ = head_operands(weight, None, dtype, engine)
    teacher_weight, _ = head_operands(teacher_weight, None, options.teacher_dtype, engine)
    step = gradients.even_step(tokens, _scratch_elements(tokens) // padded)
    scratch, teacher_scratch = (divergence.new_empty((min(step, tokens), padded)) for _ in range(2))
    grads = None if dx is None else weight.new_empty(scratch.shape)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        logits = _logits(engine, scratch, hidden[chunk], weight, bias)
        _logits(engine, teacher_scratch, teacher_hidden[chunk], teacher_weight, teacher_bias)
        count = len(logits)
        pair = scratch[:count], teacher_scratch
        kernel.launch_divergence(*pair, divergence[chunk], entropy[chunk], saved[chunk], options, classes=classes)
        if dx is not None and grads is not None:
            kernel.launch_gradient(grads, *pair, saved[chunk], None, options, classes=classes)
            run_gemm(engine, [GemmTerm(grads[:count, : len(weight)], weight)], Epilogue("plain", [dx[chunk]]))
    return divergence, entropy, saved, dx


def token_divergence_backward(upstream: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensors:
    teacher_x, teacher_weight, teacher_bias, saved, early_dx, needs, options = rest
    if early_dx is not None:
        return (scale_rows(x, early_dx, upstream, 1.0),)
    if launches_skipped.value:
        return gradients.empty_gradients((x, weight, bias), needs)

    hidden, teacher_hidden = as_rows(x).to(options.matmul_dtype), as_rows(teacher_x).to(options.teacher_dtype)
    engine, upstream = options.engine, upstream.contiguous()
    scratch = gradients.empty_slice(hidden, len(weight), _scratch_elements(len(x)), torch.float32)
    teacher_scratch, grads = torch.empty_like(scratch), hidden.new_empty(scratch.shape)

    def logits_gradient(classes: slice, rows: Tensor) -> Tensor:
        own_bias, teachers_bias = (None if each is None else each[classes] for each in (bias, teacher_bias))
        logits = _logits(engine, scratch, hidden, rows, own_bias)
        _logits(
            engine, teacher_scratch, teacher_hidden, teacher_weight[classes].to(options.teacher_dtype), teachers_bias
        )
        kernel.launch_gradient(grads, logits, teacher_scratch, saved, upstream, options, classes=len(rows))
        return grads[:, : len(rows)]

    return gradients.gradients_by_slices(engine, (x, weight, bias), hidden, needs, scratch.shape[1], logits_gradient)


def _scratch_elements(tokens: int) -> int:
    return min(_MAX_ELEMENTS, tokens * _MAX_PER_TOKEN)


def _logits(engine: str, out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes the logits in fp32. The bias is added apart, since a GEMM takes it in the operands' dtype."""
    logits = gradients.fill_logits(engine, out, hidden.to(weight.dtype), weight, None)
    if bias is not None:
        logits[:, : len(bias)].add_(bias)
    return logits
