"""The per-token results of a head, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.logprobs.options import IGNORE_INDEX
from megawatt.ops.precision import upcast


def token_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    log_p = (logits_of(x, weight, bias, logit_scale, softcap) / temperature).log_softmax(-1)
    return (
        (_at_target(log_p, target), _unless_ignored(_entropy(log_p), target))
        if return_entropy
        else _at_target(log_p, target)
    )


def token_statistics(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Returns the log-probability, the entropy, log Σp², the mean logit, and whether the target is the argmax."""
    log_p = logits.log_softmax(-1)
    floats = _entropy(log_p), (2 * log_p.detach()).logsumexp(-1), logits.detach().mean(-1)
    return _at_target(log_p, target), *(_unless_ignored(x, target) for x in floats), logits.argmax(-1) == target


def token_divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns the generalised Jensen-Shannon divergence, or at either end a KL one, and the student's entropy."""
    student, teacher = logits.log_softmax(-1), teacher_logits.detach().log_softmax(-1)
    if beta in (0, 1):
        divergence = _kl(student, teacher) if beta else _kl(teacher, student)
    else:
        mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        divergence = beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
    return divergence, _entropy(student.detach())


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None) -> Tensor:
    logits = upcast(F.linear(x, weight, bias)) * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _at_target(log_p: Tensor, target: Tensor) -> Tensor:
    return _unless_ignored(log_p.gather(-1, _unless_ignored(target, target).long()[..., None])[..., 0], target)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * torch.where(log_p.isneginf(), 0, log_p)).sum(-1)


def _unless_ignored(values: Tensor, target: Tensor) -> Tensor:
    return torch.where(target != IGNORE_INDEX, values, 0)
