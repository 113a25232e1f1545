"""linear_cross_entropy, a chunk of tokens at a time. The three matrix products are the vendor's.

A chunk's logits are turned into their own gradient in place, and at once multiplied out into the gradients of x
and of the weight. These stay in fp32 and unscaled until the backward knows the upstream gradient, so that
fp16 loss scaling loses nothing. A per-token loss has an upstream gradient for each token, so its backward
computes the logits again.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.loss.kernel import launch_cross_entropy, scaled
from megawatt.ops.loss.op import LossOptions
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import ceil_div, launches_skipped
from megawatt.tiles.rows import as_rows

# cuBLAS runs at a sixth of its speed on rows that are not 16-byte aligned.
_CLASS_ALIGNMENT = 16
# Lifts probabilities of 1e-8 clear of fp16's subnormals, and leaves room for a z-loss.
_FP16_LIFT = 4096.0
_CHUNK_BYTES = 900 << 20


def chunk_tokens(tokens: int, row_bytes: int) -> int:
    """As many as the budget allows, since each chunk costs a pass over the weight's fp32 gradient; but at most half."""
    return max(min(_CHUNK_BYTES // row_bytes // 256, ceil_div(tokens, 512)), 1) * 256


def linear_cross_entropy_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensors:
    wanted = options.early_dx, options.early_dweight, options.early_dbias
    losses, *grads = _sweep(x, weight, bias, target, None, wanted, options)
    assert losses is not None
    return losses if options.per_token else losses.sum(), *grads


def linear_cross_entropy_backward(
    dloss: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    needs: Sequence[bool],
    options: LossOptions,
) -> Tensors:
    if options.per_token:
        # The kernel gets weights of at most 1, which cannot overflow fp16.
        live = torch.where(target != options.ignore_index, dloss, 0).flatten()
        dloss = F.pad(live.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
        _, dx, dweight, dbias = _sweep(x, weight, bias, target, live / dloss, needs[:3], options)
    else:
        # The mean over no labels sends an infinite gradient to sums that are all zero.
        dloss = torch.where((target != options.ignore_index).any(), dloss, 0)
    scale = dloss * (options.logit_scale / _lift(options))

    def finished(grad: Tensor | None, like: Tensor | None, needed: bool) -> Tensor | None:
        return None if grad is None or like is None or not needed else scaled(grad, scale, like)

    return finished(dx, x, needs[0]), finished(dweight, weight, needs[1]), finished(dbias, bias, needs[2]), None


def _lift(options: LossOptions) -> float:
    return _FP16_LIFT if options.product_dtype == torch.float16 else 1.0


def _sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    wanted: Sequence[bool],
    options: LossOptions,
) -> Tensors:
    """Each token's loss, and the wanted gradients of their weighted sum, lifted and without logit_scale."""
    tokens, classes = target.numel(), weight.shape[0]
    width = ceil_div(classes, _CLASS_ALIGNMENT) * _CLASS_ALIGNMENT
    losses = x.new_empty(target.shape, dtype=torch.float32)
    dx = losses.new_empty(x.shape) if wanted[0] else None
    dweight = losses.new_empty((width, x.shape[-1])) if wanted[1] else None
    dbias = losses.new_zeros(width) if wanted[2] else None
    if launches_skipped():
        return losses, dx, dweight, dbias
    if tokens == 0 and dweight is not None:
        dweight.zero_()

    rows, labels = as_rows(x), target.flatten()
    weight = _padded(weight.to(options.product_dtype), width)
    bias = None if bias is None else _padded(bias.to(options.product_dtype), width)
    step = chunk_tokens(tokens, width * weight.itemsize)
    scratch = weight.new_empty((min(step, tokens), width))
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        hidden = rows[chunk].to(options.product_dtype)
        logits = scratch[: hidden.shape[0]]
        if bias is None:
            torch.mm(hidden, weight.t(), out=logits)
        else:
            torch.addmm(bias, hidden, weight.t(), out=logits)
        launch_cross_entropy(
            logits, labels[chunk], options, classes=classes, losses=losses.view(-1)[chunk],
            grad=logits if any(wanted) else None, weights=None if token_weights is None else token_weights[chunk],
            grad_scale=_lift(options),
        )  # fmt: skip
        if dx is not None:
            _add_product(as_rows(dx)[chunk], logits, weight, overwrite=True)
        if dweight is not None:
            _add_product(dweight, logits.t(), hidden, overwrite=start == 0)
        if dbias is not None:
            dbias += logits.sum(0, dtype=torch.float32)
    return losses, dx, dweight, dbias


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool) -> None:
    """total += a @ b in fp32, without rounding the product to the dtype of its factors."""
    beta = 0 if overwrite else 1
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=beta, out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=beta, out=total)
