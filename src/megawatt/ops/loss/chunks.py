"""linear_cross_entropy, computed one chunk of tokens at a time.

A chunk's logits are overwritten with their gradient, and two GEMMs at once turn that into the gradients of x and of the
weight. These accumulate in fp32, and stay unscaled until the backward knows the upstream gradient, so that fp16 loss
scaling loses nothing. A per-token loss has an upstream gradient for each token, so its backward recomputes the logits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.loss import fused_exp
from megawatt.ops.loss.kernel import fill_scaled, launch_cross_entropy
from megawatt.ops.loss.labels import check_labels
from megawatt.ops.loss.options import LossOptions
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.align import aligned_either_way
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.tiles.rows import as_rows

# cuBLAS runs at a sixth of its speed on rows that are not 16-byte aligned.
CLASS_ALIGNMENT = 16
# Scales probabilities of 1e-8 clear of fp16's subnormals, and leaves room for a z-loss.
_FP16_GRAD_SCALE = 4096.0
# Each chunk costs a pass over the weight's fp32 gradient. The Hopper kernel hides that behind a GEMM of _MIN_TOKENS.
_CHUNK_BYTES = {"sm90": 400 << 20, "triton": 900 << 20, "vendor": 900 << 20}
_MIN_TOKENS = 2048


class _UnscaledGrads(NamedTuple):
    """Gradients that include `grad_scale_for`, but not logit_scale or the upstream gradient. Unwanted ones are None."""

    dx: Any
    row_factors: Tensor | None  # still to be applied to the rows of dx
    dweight_upper: Any  # dweight is held in two halves, with zeros after the last class
    dweight_lower: Any
    dbias: Any


def chunk_tokens(tokens: int, row_bytes: int, engine: str) -> int:
    """Returns a chunk's tokens: as many as the memory budget allows, but at most half, in multiples of 256."""
    max_tokens = max(_CHUNK_BYTES[engine] // row_bytes, min(_MIN_TOKENS, _CHUNK_BYTES["vendor"] // row_bytes))
    return max(min(max_tokens // 256, ceil_div(tokens, 512)), 1) * 256


def padded_classes(classes: int) -> int:
    return ceil_div(classes, CLASS_ALIGNMENT) * CLASS_ALIGNMENT


def head_operands(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, engine: str) -> tuple[Tensor, Tensor | None]:
    """Returns the weight and the bias as each chunk's GEMM reads them: cast, aligned, and for cuBLAS padded."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if engine == "vendor":
        padded = padded_classes(len(weight))
        weight, bias = _padded(weight, padded), None if bias is None else _padded(bias, padded)
    return aligned_either_way(weight), bias


def linear_cross_entropy_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensors:
    wanted = options.early_dx, options.early_dweight, options.early_dbias
    losses, grads = _run_chunks(x, weight, bias, target, None, wanted, options)
    if grads.dweight_upper is not None:
        # With one half downcast, the backward's result takes no more memory than a chunk did.
        grads = grads._replace(dweight_upper=grads.dweight_upper.to(_saved_dtype(weight, options)))
    return losses if options.per_token else losses.sum(), *grads


def linear_cross_entropy_backward(
    dloss: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> Tensors:
    *saved, needs, options = rest
    if options.per_token:
        # The kernel gets weights of at most 1, which cannot overflow fp16.
        token_weights = torch.where(target != options.ignore_index, dloss, 0).flatten()
        dloss = F.pad(token_weights.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
        grads = _run_chunks(x, weight, bias, target, token_weights / dloss, needs[:3], options)[1]
    else:
        # The mean over no labels sends an infinite upstream gradient, which must not multiply the zeros.
        dloss, grads = torch.where((target != options.ignore_index).any(), dloss, 0), _UnscaledGrads(*saved)
    scale = dloss * (options.logit_scale / grad_scale_for(options.matmul_dtype))
    dx, dweight, dbias = (
        None if like is None or not needed else like.new_empty(like.shape)
        for like, needed in zip((x, weight, bias), needs, strict=False)
    )
    if dx is not None:
        fill_scaled(as_rows(dx), grads.dx, scale, grads.row_factors)
    if dweight is not None:
        half = len(grads.dweight_upper)
        fill_scaled(dweight[:half], grads.dweight_upper, scale)
        fill_scaled(dweight[half:], grads.dweight_lower, scale)
    if dbias is not None:
        fill_scaled(dbias[None], grads.dbias[None], scale)
    return dx, dweight, dbias


def grad_scale_for(dtype: torch.dtype) -> float:
    return _FP16_GRAD_SCALE if dtype == torch.float16 else 1.0


def _run_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    wanted: Sequence[bool],
    options: LossOptions,
) -> tuple[Tensor, _UnscaledGrads]:
    """Returns each token's loss, and the wanted gradients of their weighted sum."""
    tokens, (classes, width), engine = target.numel(), weight.shape, options.engine
    padded = padded_classes(classes)
    losses = x.new_empty(target.shape, dtype=torch.float32)
    needs_dx, needs_dweight, needs_dbias = wanted
    dx = empty_matrix(x, tokens, width, _saved_dtype(x, options)) if needs_dx else None
    row_factors = losses.new_empty(tokens) if fused_exp.supports(bias, options) else None
    dbias = losses.new_zeros(padded) if needs_dbias else None
    halves = [empty_matrix(losses, padded // 2, width) for _ in range(2 * needs_dweight)]
    grads = _UnscaledGrads._make((dx, row_factors, *(halves or (None, None)), dbias))
    if launches_skipped.value or tokens == 0:
        for half in halves:
            half.zero_()
        return losses, grads
    if target.is_cpu:
        check_labels(target, classes, options.ignore_index)  # the interpreter skips a kernel's assertions

    rows, labels = as_rows(x), target.flatten()
    weight, bias = head_operands(weight, bias, options.matmul_dtype, engine)
    step = chunk_tokens(tokens, padded * weight.itemsize, engine)
    scratch = weight.new_empty((min(step, tokens), padded))
    if classes < padded:
        scratch[:, classes:].zero_()  # as the loss kernel expects
        for index, half in enumerate(halves):
            half[max(classes - index * len(half), 0) :].zero_()
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        hidden, weights = rows[chunk].to(options.matmul_dtype), None if token_weights is None else token_weights[chunk]
        chunk_losses, grad = losses.view(-1)[chunk], scratch[: len(hidden), : len(weight)]
        if row_factors is not None:
            results = grad, chunk_losses, row_factors[chunk]
            hidden = fused_exp.chunk_gradient(*results, hidden, weight, labels[chunk], weights, options)
        else:
            run_gemm(engine, [GemmTerm(hidden, weight.t(), bias)], Epilogue("plain", [grad]))
            launch_cross_entropy(
                scratch[: len(hidden)], labels[chunk], options, classes=classes, losses=chunk_losses,
                grad=grad if any(wanted) else None, weights=weights, grad_scale=grad_scale_for(options.matmul_dtype),
            )  # fmt: skip
        if dx is not None:
            run_gemm(engine, [GemmTerm(grad, weight)], Epilogue("plain", [dx[chunk]]))
        if halves:
            _accumulate_dweight(halves, engine, grad, hidden, accumulate=start > 0)
        if dbias is not None:
            dbias[:classes] += grad[:, :classes].sum(0, dtype=torch.float32)
    return losses, grads


def _saved_dtype(like: Tensor, options: LossOptions) -> torch.dtype:
    """Returns the dtype in which a gradient is saved for the backward. bfloat16 has the range to hold it unscaled."""
    return like.dtype if like.dtype == options.matmul_dtype == torch.bfloat16 else torch.float32


def _accumulate_dweight(halves: Sequence[Tensor], engine: str, grad: Tensor, x: Tensor, accumulate: bool) -> None:
    terms = [GemmTerm(columns.t(), x) for columns in grad.split(len(halves[0]), 1)]
    outputs = [half[: len(term.a)] for half, term in zip(halves, terms, strict=False)]
    run_gemm(engine, terms, Epilogue("plain", outputs, accumulate=accumulate))


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor
