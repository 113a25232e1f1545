"""What the one-token ops share: each updates a state in place, and has no backward."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


def check_updatable(op: str, state: Tensor, *inputs: Tensor | None) -> None:
    if needs_gradient(state, *inputs):
        raise RuntimeError(f"{op} has no backward: call it under torch.no_grad(), or train with {op[: -len('_step')]}")
    for size, stride in zip(state.shape, state.stride(), strict=True):
        if size > 1 and stride == 0 and state.numel() > 0:
            raise ValueError(f"state is updated in place and must not be expanded, got strides {list(state.stride())}")


def step_dispatcher(op: str, module: str, reference: Callable[..., Tensor]) -> Dispatcher:
    """Returns the backends of `op`, whose launcher has that name in `module`. Both take the state first."""

    @functools.cache
    def launcher() -> Any:
        return getattr(importlib.import_module(module), op)

    def run_kernel(state: Tensor, *args: Any) -> Tensor:
        output = launcher()(state, *args)
        torch.autograd.graph.increment_version(state)
        return cast(Tensor, output)

    return Dispatcher(op, Backend("triton", run_kernel, _why_no_step_kernel), Backend("reference", reference))


def _why_no_step_kernel(*args: Any) -> str | None:
    if torch.compiler.is_compiling():
        return "torch.compile must see the write to the state, so it fuses the reference"
    return why_no_kernel(*args)
