"""Dequantises a weight for one op. That op's backward dequantises it again, so only the packed form lasts."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.formats import reference
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.ops.precision import cast_for_matmul
from megawatt.runtime import private, recompute
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.replay.cache import planned


def dequantize(weight: QuantizedWeight) -> Tensor:
    """Returns the weight, [rows, cols], with a recipe that ops keep in its place."""
    dense: Tensor = _dequantize(weight)
    return dense


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns F.linear(x, weight, bias). Unlike that, it does not save a weight that came from `dequantize`."""
    if torch.compiler.is_compiling() or not recompute.is_temporary_weight(weight) or not x.requires_grad:
        return F.linear(x, weight, bias)
    # On more axes the result would be a view made within the function, into which autograd lets nobody write.
    rows = cast_for_matmul(x).reshape(x.shape[:-1].numel(), x.shape[-1])
    y: Tensor = _apply(rows, weight, cast_for_matmul(bias))
    return y.view(*x.shape[:-1], y.shape[1])


class MegawattFrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.saved, ctx.recompute_info = recompute.pack([weight])
        return F.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight: Any = recompute.unpack(ctx.saved, ctx.recompute_info)[0]
        return dy @ weight, None, dy.sum(0) if ctx.needs_input_grad[2] else None


_apply = private.bare_apply(MegawattFrozenLinear)


@functools.cache
def _launcher() -> Callable[..., Any]:
    return planned(importlib.import_module("megawatt.ops.matmul.formats.kernel").dequantize)


def _run_kernel(weight: QuantizedWeight) -> Any:
    return _launcher()(*weight)[0]


def _with_recipe(run: Callable[[QuantizedWeight], Tensor], weight: QuantizedWeight) -> Tensor:
    dense = run(weight)
    if torch.is_grad_enabled():
        recompute.offer_weight(dense, functools.partial(run, weight))
    return dense


_dequantize = Dispatcher(
    "dequantize",
    Backend("triton", functools.partial(_with_recipe, _run_kernel), lambda weight: why_no_kernel(weight.scales)),
    Backend("reference", functools.partial(_with_recipe, reference.dequantize)),
)
