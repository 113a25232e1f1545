"""linear_cross_entropy, a chunk of tokens at a time.

A chunk's logits become their own gradient, which is at once multiplied out into the gradients of x and of the weight.
These are summed in fp32, and stay unscaled until the backward knows the upstream gradient, so that fp16 loss scaling
loses nothing. A per-token loss has an upstream gradient for each token, so its backward computes the logits again.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.loss import powers
from megawatt.ops.loss.kernel import launch_cross_entropy, scaled
from megawatt.ops.loss.op import LossOptions, check_labels
from megawatt.ops.matmul.kernel.align import aligned_either_way
from megawatt.ops.matmul.product import Epilogue, Term, empty_matrix, multiply
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import ceil_div, launches_skipped
from megawatt.tiles.rows import as_rows

# cuBLAS runs at a sixth of its speed on rows that are not 16-byte aligned.
_CLASS_ALIGNMENT = 16
# Lifts probabilities of 1e-8 clear of fp16's subnormals, and leaves room for a z-loss.
_FP16_LIFT = 4096.0
# Each chunk costs a pass over the weight's fp32 gradient, which only our Hopper kernel hides behind its product.
_CHUNK_BYTES = {"sm90": 400 << 20, "triton": 900 << 20, "vendor": 900 << 20}
_FEWEST_TOKENS = 1536


def chunk_tokens(tokens: int, row_bytes: int, engine: str) -> int:
    """As many as the budget allows, but at most half."""
    most = max(_CHUNK_BYTES[engine] // row_bytes, min(_FEWEST_TOKENS, _CHUNK_BYTES["vendor"] // row_bytes))
    return max(min(most // 256, ceil_div(tokens, 512)), 1) * 256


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
    tokens, (classes, width), engine = target.numel(), weight.shape, options.engine
    padded = ceil_div(classes, _CLASS_ALIGNMENT) * _CLASS_ALIGNMENT
    losses = x.new_empty(target.shape, dtype=torch.float32)
    dx = x.new_empty(x.shape, dtype=_sum_dtype(x, options)) if wanted[0] else None
    dbias = losses.new_zeros(padded) if wanted[2] else None
    dweight = _WeightGradient(weight, padded, _sum_dtype(weight, options)) if wanted[1] else None
    if launches_skipped() or tokens == 0:
        return losses, dx, None if dweight is None else dweight.total(), dbias
    if target.is_cpu:
        check_labels(target, classes, options.ignore_index)  # the interpreter skips a kernel's assertions

    rows, labels = as_rows(x), target.flatten()
    weight, bias = weight.to(options.product_dtype), None if bias is None else bias.to(options.product_dtype)
    if engine == "vendor":
        weight, bias = _padded(weight, padded), None if bias is None else _padded(bias, padded)
    weight = aligned_either_way(weight)
    step = chunk_tokens(tokens, padded * weight.itemsize, engine)
    scratch = weight.new_empty((min(step, tokens), padded))
    if classes < padded:
        scratch[:, classes:] = 0  # as the loss kernel expects
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        hidden, weights = rows[chunk].to(options.product_dtype), None if token_weights is None else token_weights[chunk]
        own_losses, grad, factors = losses.view(-1)[chunk], scratch[: len(hidden), : len(weight)], None
        if powers.takes(bias, options):
            factors, hidden = powers.chunk_gradient(grad, hidden, weight, labels[chunk], weights, own_losses, options)
        else:
            multiply(engine, [Term(hidden, weight.t(), bias)], Epilogue("plain", [grad]))
            launch_cross_entropy(
                scratch[: len(hidden)], labels[chunk], options, classes=classes, losses=own_losses,
                grad=grad if any(wanted) else None, weights=weights, grad_scale=_lift(options),
            )  # fmt: skip
        if dx is not None:
            sums = empty_matrix(losses, len(hidden), width)
            multiply(engine, [Term(grad, weight)], Epilogue("plain", [sums]))
            torch.mul(sums, 1 if factors is None else factors[:, None], out=as_rows(dx)[chunk])
        if dweight is not None:
            dweight.add(engine, grad, hidden)
        if dbias is not None:
            dbias[:classes] += grad[:, :classes].sum(0, dtype=torch.float32)
    del scratch, grad
    return losses, dx, None if dweight is None else dweight.total(), dbias


def _sum_dtype(like: Tensor, options: LossOptions) -> torch.dtype:
    """In which a finished sum waits for the backward. bfloat16 has the range to wait unscaled."""
    return like.dtype if like.dtype == options.product_dtype == torch.bfloat16 else torch.float32


class _WeightGradient:
    """Summed in fp32. If it ends in 16 bits it is summed in two halves, and the result takes the first's memory."""

    def __init__(self, weight: Tensor, padded: int, dtype: torch.dtype) -> None:
        self.dtype, self.started = dtype, False
        count = 2 if dtype.itemsize == 2 else 1
        self.parts = [empty_matrix(weight, padded // count, weight.shape[1], torch.float32) for _ in range(count)]

    def add(self, engine: str, grad: Tensor, x: Tensor) -> None:
        terms = [Term(columns.t(), x) for columns in grad.split(len(self.parts[0]), 1)]
        outputs = [part[: len(term.a)] for part, term in zip(self.parts, terms, strict=False)]
        multiply(engine, terms, Epilogue("plain", outputs, accumulate=self.started))
        self.started = True

    def total(self) -> Tensor:
        """Contiguous, with unset rows after the last class."""
        parts = [(part if self.started else part.zero_()).contiguous() for part in self.parts]
        if len(parts) == 1:
            return parts[0]
        whole = parts[0].flatten().view(self.dtype).view(2, *parts[0].shape)
        whole[0], whole[1] = parts[0].to(self.dtype), parts[1]
        return whole


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing)) if missing else tensor
