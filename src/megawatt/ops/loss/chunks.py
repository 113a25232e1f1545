"""linear_cross_entropy, a chunk of tokens at a time.

A chunk's logits become their own gradient, which is at once multiplied out into the gradients of x and of the weight.
These are summed in fp32, and stay unscaled until the backward knows the upstream gradient, so that fp16 loss scaling
loses nothing. A per-token loss has an upstream gradient for each token, so its backward computes the logits again.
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
_CLASS_ALIGNMENT = 16
# Lifts probabilities of 1e-8 clear of fp16's subnormals, and leaves room for a z-loss.
_FP16_LIFT = 4096.0
# Each chunk costs a pass over the weight's fp32 gradient. Our Hopper kernel hides that behind _FEWEST_TOKENS' product.
_CHUNK_BYTES = {"sm90": 400 << 20, "triton": 900 << 20, "vendor": 900 << 20}
_FEWEST_TOKENS = 2048


class _Sums(NamedTuple):
    """Gradients that are lifted, and lack logit_scale and the upstream gradient. Each is None if it is not wanted."""

    dx: Any
    factors: Tensor | None  # that the rows of dx lack too
    upper: Any  # the weight's, in halves, with zeros after the last class
    lower: Any
    dbias: Any


def chunk_tokens(tokens: int, row_bytes: int, engine: str) -> int:
    """As many as the budget allows, but at most half."""
    most = max(_CHUNK_BYTES[engine] // row_bytes, min(_FEWEST_TOKENS, _CHUNK_BYTES["vendor"] // row_bytes))
    return max(min(most // 256, ceil_div(tokens, 512)), 1) * 256


def linear_cross_entropy_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensors:
    wanted = options.early_dx, options.early_dweight, options.early_dbias
    losses, sums = _sweep(x, weight, bias, target, None, wanted, options)
    if sums.upper is not None:
        # With one half narrowed, the backward's result takes no more room than a chunk did.
        sums = sums._replace(upper=sums.upper.to(_sum_dtype(weight, options)))
    return losses if options.per_token else losses.sum(), *sums


def linear_cross_entropy_backward(
    dloss: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> Tensors:
    *kept, needs, options = rest
    if options.per_token:
        # The kernel gets weights of at most 1, which cannot overflow fp16.
        live = torch.where(target != options.ignore_index, dloss, 0).flatten()
        dloss = F.pad(live.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
        sums = _sweep(x, weight, bias, target, live / dloss, needs[:3], options)[1]
    else:
        # The mean over no labels sends an infinite gradient to sums that are all zero.
        dloss, sums = torch.where((target != options.ignore_index).any(), dloss, 0), _Sums(*kept)
    scale = dloss * (options.logit_scale / _lift(options))
    dx, dweight, dbias = (
        None if like is None or not needed else like.new_empty(like.shape)
        for like, needed in zip((x, weight, bias), needs, strict=False)
    )
    if dx is not None:
        fill_scaled(as_rows(dx), sums.dx, scale, sums.factors)
    if dweight is not None:
        half = len(sums.upper)
        fill_scaled(dweight[:half], sums.upper, scale)
        fill_scaled(dweight[half:], sums.lower, scale)
    if dbias is not None:
        fill_scaled(dbias[None], sums.dbias[None], scale)
    return dx, dweight, dbias


def _lift(options: LossOptions) -> float:
    return _FP16_LIFT if options.matmul_dtype == torch.float16 else 1.0


def _sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    wanted: Sequence[bool],
    options: LossOptions,
) -> tuple[Tensor, _Sums]:
    """Each token's loss, and the wanted gradients of their weighted sum."""
    tokens, (classes, width), engine = target.numel(), weight.shape, options.engine
    padded = ceil_div(classes, _CLASS_ALIGNMENT) * _CLASS_ALIGNMENT
    losses = x.new_empty(target.shape, dtype=torch.float32)
    dx = empty_matrix(x, tokens, width, _sum_dtype(x, options)) if wanted[0] else None
    factors = losses.new_empty(tokens) if fused_exp.takes(bias, options) else None
    dbias = losses.new_zeros(padded) if wanted[2] else None
    halves = [empty_matrix(losses, padded // 2, width) for _ in range(2 * wanted[1])]
    sums = _Sums._make((dx, factors, *(halves or (None, None)), dbias))
    if launches_skipped() or tokens == 0:
        for half in halves:
            half.zero_()
        return losses, sums
    if target.is_cpu:
        check_labels(target, classes, options.ignore_index)  # the interpreter skips a kernel's assertions

    rows, labels = as_rows(x), target.flatten()
    weight, bias = weight.to(options.matmul_dtype), None if bias is None else bias.to(options.matmul_dtype)
    if engine == "vendor":
        weight, bias = _padded(weight, padded), None if bias is None else _padded(bias, padded)
    weight = aligned_either_way(weight)
    step = chunk_tokens(tokens, padded * weight.itemsize, engine)
    scratch = weight.new_empty((min(step, tokens), padded))
    if classes < padded:
        scratch[:, classes:].zero_()  # as the loss kernel expects
        for at, half in enumerate(halves):
            half[max(classes - at * len(half), 0) :].zero_()
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        hidden, weights = rows[chunk].to(options.matmul_dtype), None if token_weights is None else token_weights[chunk]
        own_losses, grad = losses.view(-1)[chunk], scratch[: len(hidden), : len(weight)]
        if factors is not None:
            results = grad, own_losses, factors[chunk]
            hidden = fused_exp.chunk_gradient(*results, hidden, weight, labels[chunk], weights, options)
        else:
            run_gemm(engine, [GemmTerm(hidden, weight.t(), bias)], Epilogue("plain", [grad]))
            launch_cross_entropy(
                scratch[: len(hidden)], labels[chunk], options, classes=classes, losses=own_losses,
                grad=grad if any(wanted) else None, weights=weights, grad_scale=_lift(options),
            )  # fmt: skip
        if dx is not None:
            run_gemm(engine, [GemmTerm(grad, weight)], Epilogue("plain", [dx[chunk]]))
        if halves:
            _add_to_halves(halves, engine, grad, hidden, started=start > 0)
        if dbias is not None:
            dbias[:classes] += grad[:, :classes].sum(0, dtype=torch.float32)
    return losses, sums


def _sum_dtype(like: Tensor, options: LossOptions) -> torch.dtype:
    """In which a finished sum waits for the backward. bfloat16 has the range to wait unscaled."""
    return like.dtype if like.dtype == options.matmul_dtype == torch.bfloat16 else torch.float32


def _add_to_halves(halves: Sequence[Tensor], engine: str, grad: Tensor, x: Tensor, started: bool) -> None:
    terms = [GemmTerm(columns.t(), x) for columns in grad.split(len(halves[0]), 1)]
    outputs = [half[: len(term.a)] for half, term in zip(halves, terms, strict=False)]
    run_gemm(engine, terms, Epilogue("plain", outputs, accumulate=started))


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor
