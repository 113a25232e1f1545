"""Spares a plain call of attention the checks and the choice of backend that an earlier one like it went through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.attention.backends import dense
from megawatt.ops.attention.problem import AttentionProblem
from megawatt.runtime import private
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.replay import cache


def as_before(check: Callable[..., AttentionProblem], q: Any, k: Any, v: Any, causal: Any, scale: Any) -> Tensor | None:
    """Returns the output of a call that has come before, and None for any other. `check` validates a call."""
    if torch.compiler.is_compiling() or private.in_functorch() or private.in_jit_trace():
        return None
    if type(causal) is not bool or not (scale is None or (type(scale) is float and scale > 0)):
        return None
    for x in (q, k, v):
        if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or x.ndim != 4:
            return None
    if (key := cache.key_of(q, (q, k, v, causal, scale, q.requires_grad, k.requires_grad, v.requires_grad))) is None:
        return None
    known, should_store = cache.look_up(key := (as_before, key))
    if known is not None:
        backend, options = known
        BackendLog.note({(dense.name, backend.name)})
        out: Tensor = backend.run(AttentionProblem(q, k, v, options))[0]
        return out
    if should_store:
        problem = check(q, k, v, causal=causal, scale=scale)
        is_cast = problem.q is not q or problem.k is not k or problem.v is not v
        cache.store(key, None if is_cast else (dense.choose(problem), problem.options))
    return None
