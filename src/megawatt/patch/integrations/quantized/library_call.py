"""A node that calls a library's quantised layer in every replay, so that the ops around it can still be fused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.sharing import Labelled
from megawatt.graph.tracer import Tracer
from megawatt.runtime.ir import Value
from megawatt.runtime.launch_modes import compile_pool
from megawatt.runtime.refusal import Refusal


def trace_library_call(
    tracer: Tracer, function: Callable[..., Tensor], fake: Callable[..., Tensor], *args: Any
) -> Tensor:
    """Adds function(*args) as a node that no rule matches and no launch plan holds."""
    return tracer.leaf(_call, lambda _, *nodes: fake(*nodes), Labelled(function, None), *args, is_eager=True)


def like_linear(width: int, x: Value, *_: Any) -> Tensor:
    return torch.zeros((*x.shape[:-1], width), dtype=x.dtype, device=x.device)


def _call(function: Labelled, *args: Any) -> Any:
    if compile_pool.value is not None:  # a dry run would hand the library uninitialised values
        raise Refusal
    return function.value(*args)
