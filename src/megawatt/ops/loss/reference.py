"""The losses in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import upcast


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    logits = upcast(logits).reshape(target.numel(), logits.shape[-1])
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    labels = target.flatten().long()
    losses = F.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if z_loss:
        losses = losses + torch.where(labels != ignore_index, z_loss * logits.logsumexp(-1).square(), 0)
    return reduce_losses(losses.view(target.shape), target, ignore_index, reduction)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, logit_scale: float = 1.0, **options: Any
) -> Tensor:
    logits = F.linear(x, weight, bias)
    return cross_entropy(logits if logit_scale == 1 else upcast(logits) * logit_scale, target, **options)


def reduce_losses(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return mean_of(losses.sum(), target, ignore_index) if reduction == "mean" else losses.sum()


def mean_of(total: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Divides by the number of labels that are not ignored. The result is NaN if all are, as in PyTorch."""
    return total / (target != ignore_index).sum()
