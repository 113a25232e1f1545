"""What the ops over a head share on their way to a launcher: the backends, and launches that are never recorded."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.logprobs.reference import logits_of
from megawatt.ops.loss.op import NOMINAL_TOKENS
from megawatt.ops.matmul.engines import GemmWork, backends
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Dispatcher
from megawatt.runtime.observer import observed


class UnplannedOp(KernelOp):
    """A `KernelOp` without launch plans, for a token count that seldom repeats and a few long launches."""

    def _launcher(self, direction: str) -> Callable[..., Tensors]:
        launcher = getattr(importlib.import_module(self.module), f"{self.name}_{direction}")
        return lambda *arguments: observed(launcher, arguments)


def head_dispatcher(name: str, run: Callable[..., Any], reference: Callable[..., Any]) -> Dispatcher:
    """Returns the backends without the Hopper GEMM, whose tiles follow the token count and would compile mid-run."""
    return Dispatcher(name, *(backend for backend in backends(run, reference) if backend.name != "sm90"))


def head_work(tensors: Tensors, dtype: torch.dtype) -> GemmWork:
    """Describes a call whose first tensors are x and the weight, whatever its token count."""
    weight: Any = tensors[1]
    return GemmWork(tensors, dtype, NOMINAL_TOKENS, weight.shape[0], weight.shape[1], pads=True)


def trains_only_x(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return needs_gradient(x) and not needs_gradient(weight, bias)


def reference_logits(operands: Sequence[Any], dtype: torch.dtype, logit_scale: float, softcap: float | None) -> Tensor:
    x, weight, bias = operands
    return logits_of(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), logit_scale, softcap)
