"""The four norms: validation, autograd and the choice of backend."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.engines import check_precision
from megawatt.ops.matmul.operands import Operand, quantized
from megawatt.ops.norm.invertible import is_invertible
from megawatt.ops.norm.reference import normalize
from megawatt.ops.precision import result_dtype
from megawatt.ops.seed import draw_seed
from megawatt.ops.validate import check_number, check_tensor
from megawatt.runtime import recompute
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class NormOptions(NamedTuple):
    center: bool  # LayerNorm, not RMSNorm
    eps: float
    dtype: torch.dtype  # of the normed output
    sum_dtype: torch.dtype  # of x + residual, or of x alone
    x_dtype: torch.dtype
    offset: float = 0.0  # added to the weight
    dropout: float = 0.0
    invertible: bool = False  # the backward reads the output, not the input
    fork: bool = False  # x is returned too, and the backward adds its gradient
    recompute_output: bool = False
    fp8: bool = False  # the kernel also writes an FP8 copy of the output
    has_backward: bool = True  # or the rows' statistics are not stored


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """Returns x / sqrt(mean(x²) + eps) * (offset + weight), over the last dimension. x is [..., N] and weight [N]."""
    return norm(x, None, weight, None, center=False, eps=eps, offset=offset)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual), from one pass over memory."""
    check_tensor("residual", residual)
    return norm(x, residual, weight, None, center=False, eps=eps, offset=offset)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5, invertible: bool = False
) -> Tensor:
    """Applies LayerNorm over the last dimension. x is [..., N]; weight and bias are [N].

    With `invertible`, the backward works from the output, which the next layer keeps anyway, and the input is
    freed. That reads the weight on the host, and keeps the input after all if it cannot be recovered accurately.
    """
    return norm(x, None, weight, bias, center=True, eps=eps, invertible=invertible)[0]


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout: float = 0.0,
    invertible: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns (layer_norm(total), total), where total is dropout(x) + residual."""
    check_tensor("residual", residual)
    return norm(x, residual, weight, bias, center=True, eps=eps, dropout=dropout, invertible=invertible)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    center: bool,
    eps: float,
    offset: float = 0.0,
    dropout: float = 0.0,
    invertible: bool = False,
    dtype: torch.dtype | None = None,
    fork: bool = False,
    known_invertible: bool = False,
    recompute_output: bool = False,
    precision: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs any of the four norms, and returns its output and its input. `dtype` overrides the output's.

    With `fork` and no residual, the second result is a view of x whose gradient the backward kernel adds to dx.
    With `known_invertible`, the weight is not checked. With `recompute_output`, the GEMMs that read the output do not
    save it, but recompute it in their backward. Given their `precision`, the kernel also quantises it.
    """
    check_tensor("x", x, min_dims=1)
    sum_dtype = x.dtype
    if residual is not None:
        check_tensor("residual", residual, same_device_as=x, shape=x.shape)
        sum_dtype = torch.promote_types(x.dtype, residual.dtype)
    if weight is not None:
        check_tensor("weight", weight, same_device_as=x, shape=x.shape[-1:])
    if bias is not None:
        check_tensor("bias", bias, same_device_as=x, shape=x.shape[-1:])
    name = "layer_norm" if center else "rms_norm"
    dtype, eager = dtype or result_dtype(name, sum_dtype, x), not torch.compiler.is_compiling()
    has_backward = needs_gradient(x, residual, weight, bias)
    if invertible and not known_invertible and has_backward:
        known_invertible = why_no_kernel(x, weight, bias) is None and is_invertible(weight, bias, dtype)
    options = NormOptions(
        center,
        check_number("eps", eps, low=0),
        dtype,
        sum_dtype,
        x.dtype,
        check_number("offset", offset),
        check_number("dropout", dropout, low=0, high=1),
        known_invertible,
        fork and residual is None and eager,  # a custom op may not return its input
        recompute_output and not known_invertible and eager,
        precision is not None and eager and check_precision(precision, x),
        has_backward or not eager,
    )
    normed, total = DISPATCHERS[name if residual is None else f"add_{name}"](x, residual, weight, bias, options)
    return normed, x if total is None else total


def _save_for_backward(inputs: Tensors, results: Tensors, options: NormOptions) -> Tensors:
    x, residual, weight, bias, seed = inputs
    normed, total, *_, statistics = results
    return normed if options.invertible else x if residual is None else total, weight, bias, seed, statistics


def _route_gradients(grads: Tensors, needs: Sequence[bool], options: NormOptions, upstream: Tensors) -> Tensors:
    """Gives the sum's gradient to the residual, and also to x unless that has one of its own."""
    dx_own, dtotal, *dparameters = grads
    needs_dx, needs_dresidual, *_others = needs
    dx = dtotal if dx_own is None else dx_own
    if upstream[0] is None:  # only the sum was used
        dparameters = [None] * len(dparameters)
    return dx if needs_dx else None, dtotal if needs_dresidual else None, *dparameters


_kernel = KernelOp(
    "megawatt.ops.norm.kernel:norm",
    NormOptions,
    inputs=5,
    outputs=2,
    extras=3,
    returned_extras=2,
    keep=_save_for_backward,
    route=_route_gradients,
)


def _run_kernel(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: NormOptions
) -> Tensors:
    seed = draw_seed(x) if options.dropout else None
    normed, total, fp8_values, fp8_scales = _kernel(x, residual, weight, bias, seed, options)
    if fp8_values is not None:
        quantized.put(normed, Operand(fp8_values, fp8_scales))
    if options.recompute_output:
        if recompute.is_distributed():  # FSDP may have freed them by the time the next block recomputes
            weight, bias = (None if p is None else p.detach().clone() for p in (weight, bias))
        sources = x if residual is None else total, weight, bias
        recompute.offer(normed, recompute.Recipe(functools.partial(_recompute, options), sources))
    return normed, total


def _recompute(options: NormOptions, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
    return _kernel.forward(x, None, weight, bias, None, options._replace(fp8=False, has_backward=False))[0]


def _run_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: NormOptions
) -> Tensors:
    total = x if residual is None else F.dropout(x, options.dropout) + residual
    normed = normalize(total, weight, bias, center=options.center, eps=options.eps, offset=options.offset)
    return normed.to(options.dtype), total


DISPATCHERS = {
    name: Dispatcher(name, Backend("triton", _run_kernel, why_no_kernel), Backend("reference", _run_reference))
    for name in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")
}
