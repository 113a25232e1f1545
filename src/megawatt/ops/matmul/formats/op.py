"""Multiplies by a quantised weight, of which only the packed form lasts.

Few rows read it as it is. Otherwise it is dequantised for one op, and again for that op's backward.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.formats import reference
from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight
from megawatt.ops.precision import cast_for_matmul, matmul_dtype
from megawatt.runtime import private, recompute
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import KERNEL_DTYPES, why_no_kernel, why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import may_be_reentrant
from megawatt.runtime.replay.cache import planned

# Dequantising moves 4.5 bytes for each 4-bit element. Up to here, widening it for each 64 rows takes less time.
MAX_FEW_ROWS = 128


def may_read_packed(x: Tensor) -> bool:
    """Returns whether a call on x needs no gradient, and may take the kernel for few rows."""
    # Both passes of a reentrant checkpoint must take the same path.
    if torch.is_grad_enabled() or may_be_reentrant(True) or forced_backend("dequantize") == "reference":
        return False
    return why_no_triton(x) is None and matmul_dtype(x) in KERNEL_DTYPES and x.numel() > 0


def fits_packed(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> bool:
    """Returns whether `packed_linear` takes these. What does not fit is left to F.linear, for its error."""
    form, devices = weight.format, {each.device for each in (x, weight.scales, bias) if each is not None}
    has_bytes = form.cols * weight.bits % 8 == 0  # each row starts at a whole byte
    fits = x.shape[-1:] == (form.cols,) and matmul_dtype(x) == form.dtype and len(devices) == 1
    return has_bytes and fits and (bias is None or (bias.shape, matmul_dtype(bias)) == ((form.rows,), form.dtype))


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Returns F.linear(x, dequantised weight, bias), for any number of rows."""
    if x.shape[:-1].numel() <= MAX_FEW_ROWS and may_read_packed(x) and fits_packed(x, weight, bias):
        return packed_linear(x, weight, bias)
    return plain_linear(x, dequantize(weight), bias)


def quantize_input(x: Tensor, quantization: InputQuantization) -> Tensor:
    """Returns x rounded to e4m3, in its own dtype."""
    rounded: Tensor = _quantize_input(x.detach(), quantization) if x.numel() else x
    return rounded


def packed_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Returns F.linear(x, dequantised weight, bias) with no dense copy of the weight, and no gradient."""
    y: Tensor = _packed_linear(cast_for_matmul(x), weight, cast_for_matmul(bias))
    return y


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
def _launcher(module: str, name: str) -> Callable[..., Any]:
    return planned(getattr(importlib.import_module(f"megawatt.ops.matmul.formats.kernel.{module}"), name))


def _run_kernel(weight: QuantizedWeight) -> Any:
    return _launcher("dequantize", "dequantize")(*weight)[0]


def _run_gemm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Any:
    return _launcher("few_rows", "linear")(x, bias, *weight)[0]


def _run_input_kernel(x: Tensor, quantization: InputQuantization) -> Any:
    return _launcher("inputs", "quantize_input")(x, *quantization)[0]


def _why_no_input_kernel(x: Tensor, quantization: InputQuantization) -> str | None:
    group, scale = quantization
    if x.shape[-1] % (group or 1) or (scale is not None and (scale.dtype, scale.device) != (x.dtype, x.device)):
        return "the input does not fit its groups, or the dtype and the device of its scale"
    return why_no_kernel(x, scale)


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
_packed_linear = Dispatcher(
    "quantized_linear",
    Backend("triton", _run_gemm, lambda x, weight, bias: why_no_kernel(x, weight.scales, bias)),
    Backend("reference", reference.quantized_linear),
)
_quantize_input = Dispatcher(
    "quantize_input",
    Backend("triton", _run_input_kernel, _why_no_input_kernel),
    Backend("reference", reference.quantize_input),
)
