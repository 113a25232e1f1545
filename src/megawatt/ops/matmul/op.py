"""matmul, linear and qkv: validation, autograd and the choice of backend."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.matmul import reference
from megawatt.ops.matmul.engines import GemmWork, backends, check_precision
from megawatt.ops.matmul.operands import quantized
from megawatt.ops.matmul.options import AdapterOptions, LayerOptions, MatmulOptions
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import check_choice, check_layer, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Dispatcher
from megawatt.runtime.modes import checkpointing


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, with the shapes and the broadcasting of `torch.matmul`."""
    a, b = cast_for_matmul(a), cast_for_matmul(b)
    check_tensor("a", a, min_dims=1)
    check_tensor("b", b, beside=a, dtypes=(a.dtype,), min_dims=1)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    pairs = zip(left.shape[-3::-1] if a.ndim > 2 else (), right.shape[-3::-1] if b.ndim > 2 else (), strict=False)
    if right.shape[-2] != a.shape[-1] or any(m != n and m != 1 and n != 1 for m, n in pairs):
        raise ValueError(f"b must have shape [..., {a.shape[-1]}, N] to follow {list(a.shape)}, got {list(b.shape)}")
    rows = max(left.shape[:-2].numel(), right.shape[:-2].numel()) * left.shape[-2]
    out: Tensor = _matmul(GemmWork((a, b), a.dtype, rows, right.shape[-1], a.shape[-1]), left, right)
    out = out.squeeze(-2) if a.ndim == 1 else out
    return out.squeeze(-1) if b.ndim == 1 else out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """activation(x weightᵀ + bias) + residual. x is [..., N], weight [out, N] and residual [..., out].

    With `precision="fp8"`, the forward and both backward products run in FP8.
    """
    x, weight, bias = map(cast_for_matmul, (x, weight, bias))
    check_tensor("x", x, min_dims=1)
    check_layer("weight", weight, "bias", bias, x)
    check_choice("activation", activation, tuple(ACTIVATIONS))
    inner, outer = split_residual(residual, x, len(weight))
    fused = activation is not None or inner is not None or needs_gradient(bias)
    work = work_of(x, weight, bias, inner, fused=fused, precision=precision)
    y: Tensor = _linear(work, x, weight, bias, inner, activation, precision)
    return y if outer is None else y + outer


def qkv(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    bq: Tensor | None = None,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Three linear layers on one x [..., N], from one product. The weights stay where they are, and may differ in size.

    The backward is one product for x, and one for the three weights.
    """
    q, k, v = projections(x, (wq, wk, wv), (bq, bk, bv))
    return q, k, v


def projections(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], precision: str | None = None
) -> Sequence[Tensor]:
    """`qkv`, for two layers or three."""
    x = cast_for_matmul(x)
    check_tensor("x", x, min_dims=1)
    layers: list[Any] = []
    for name, weight, bias in zip("qkv", map(cast_for_matmul, weights), map(cast_for_matmul, biases), strict=False):
        check_layer(f"w{name}", weight, f"b{name}", bias, x)
        layers += [weight, bias]
    work = work_of(x, *layers, fused=True, precision=precision)
    return cast(Tensors, _qkv(work, x, layers + [None] * (6 - len(layers)), precision))[: len(weights)]  # type: ignore[return-value]


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: tuple[Tensor, Tensor, float],
    dropout: float = 0.0,
    precision: str | None = None,
) -> Tensor:
    """linear(x, weight, bias) + scale * dropout(x) downᵀ upᵀ, for an `adapter` of (down, up, scale).

    An fp32 adapter beside a 16-bit layer keeps fp32 for its inner product and its gradients.
    """
    x, weight, bias, down, up = map(cast_for_matmul, (x, weight, bias, *adapter[:2]))
    check_layer("weight", weight, "bias", bias, x)
    work = work_of(x, weight, bias, down, up, fused=True, precision=precision)
    dropped = F.dropout(x, dropout) if dropout else None
    return cast(Tensor, _adapted(work, x, weight, bias, dropped, down, up, adapter[2], precision))


def work_of(x: Tensor, weight: Tensor, *others: Tensor | None, fused: bool, precision: str | None) -> GemmWork:
    fp8 = check_precision(precision, x)
    return GemmWork((x, weight, *others), x.dtype, x.shape[:-1].numel(), weight.shape[0], x.shape[-1], fused, fp8)


def split_residual(residual: Any, x: Tensor, width: int) -> tuple[Tensor | None, Tensor | None]:
    """(for the epilogue, to add afterwards). One of another dtype, as under autocast, promotes the sum."""
    if residual is None:
        return None, None
    check_tensor("residual", residual, beside=x, shape=(*x.shape[:-1], width))
    return (residual, None) if residual.dtype == x.dtype else (None, residual)


def ready_form(x: Tensor, work: GemmWork) -> Tensors:
    """The values and scales of x in FP8, if its maker has left them."""
    usable = work.fp8 and not torch.compiler.is_compiling() and not checkpointing()
    return (quantized.get(x) if usable else None) or (None, None)


def kept_input(x: Tensor | None, extras: Tensors, options: LayerOptions) -> Tensors:
    """For `Products.saved_input`."""
    return x if options.keeps_input and extras[0] is None else None, *extras


def route_residual(grads: Tensors, needs: Sequence[bool], _: LayerOptions, upstream: Tensors) -> Tensors:
    """The residual is the second input, and its gradient is the output's."""
    return grads[0], upstream[0] if needs[1] else None, *grads[2:]


def _shows_its_slope(activation: str | None, residual: Tensor | None) -> bool:
    """Then the output serves the backward as well as the sums would."""
    return activation == "relu" and residual is None


def _kept_by_linear(inputs: Tensors, results: Tensors, options: LayerOptions) -> Tensors:
    z = results[0] if _shows_its_slope(options.activation, inputs[1]) else results[1]
    return inputs[2], z, *kept_input(inputs[0], results[2:], options)


_LAUNCHERS = "megawatt.ops.matmul.launchers"
_matmul_kernel = KernelOp(
    f"{_LAUNCHERS}:matmul",
    MatmulOptions,
    inputs=2,
    outputs=1,
    keep=lambda inputs, *_: (
        inputs[0] if inputs[1].requires_grad else None,
        inputs[1] if inputs[0].requires_grad else None,
    ),
)
_linear_kernel = KernelOp(
    f"{_LAUNCHERS}:linear",
    LayerOptions,
    inputs=6,
    outputs=1,
    extras=3,
    keep=_kept_by_linear,
    route=route_residual,
    remakes=True,
)
_qkv_kernel = KernelOp(
    f"{_LAUNCHERS}:qkv",
    LayerOptions,
    inputs=9,
    outputs=3,
    extras=2,
    keep=lambda inputs, results, options: (*inputs[1:7:2], *kept_input(inputs[0], results[3:], options)),
    remakes=True,
)
_adapted_kernel = KernelOp(
    "megawatt.ops.matmul.adapter:adapted_linear",
    AdapterOptions,
    inputs=8,
    outputs=1,
    extras=1,
    keep=lambda inputs, results, _: (
        inputs[0] if inputs[3] is None or inputs[1].requires_grad else None,
        inputs[1],
        *inputs[3:6],
        results[1],
    ),
    remakes=True,
)


def _run_matmul(engine: str, _: GemmWork, a: Tensor, b: Tensor) -> Tensor:
    if engine == "vendor":
        return a @ b
    if b.ndim == 2:
        batch, a = a.shape[:-1], a if a.ndim == 2 else a.flatten(0, -2)
    else:
        outer = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        batch = torch.Size((*outer, a.shape[-2]))
        a, b = (x.expand(*outer, -1, -1).flatten(0, -3) for x in (a, b))
    out: Tensor = _matmul_kernel(a, b, MatmulOptions(engine))[0]
    return out if out.shape[:-1] == batch else out.view(*batch, b.shape[-1])


def _run_linear(
    engine: str, work: GemmWork, x: Tensor, weight: Tensor, bias: Any, residual: Any, kind: Any, _: Any
) -> Any:
    if engine == "vendor":  # PyTorch's own path is the cheapest to call
        return reference.linear(x, weight, bias, activation=kind, residual=residual)
    keeps_sums = kind is not None and not _shows_its_slope(kind, residual) and needs_gradient(x, weight, bias)
    options = LayerOptions(engine, work.fp8, kind or "identity", 0.0, needs_gradient(weight), keeps_sums)
    return _linear_kernel(x, residual, weight, bias, *ready_form(x, work), options)[0]


def _run_qkv(engine: str, work: GemmWork, x: Tensor, layers: list[Any], precision: Any) -> Any:
    if engine == "vendor" and not needs_gradient(x):
        return _reference_qkv(x, layers, precision)
    options = LayerOptions(engine, work.fp8, keeps_input=needs_gradient(*layers[::2]))
    return _qkv_kernel(x, *layers, *ready_form(x, work), options)


def _reference_qkv(x: Tensor, layers: list[Any], precision: Any) -> Any:
    pairs = zip(layers[::2], layers[1::2], strict=True)
    return [reference.linear(x, weight, bias, precision=precision) for weight, bias in pairs if weight is not None]


def _run_adapted(engine: str, work: GemmWork, *arguments: Any) -> Any:
    options = AdapterOptions(engine, work.fp8, arguments[6])
    return _adapted_kernel(*arguments[:6], *ready_form(arguments[0], work), options)[0]


def _reference_adapted(
    x: Tensor, weight: Tensor, bias: Any, dropped: Any, down: Tensor, up: Tensor, scale: float, precision: Any
) -> Tensor:
    change = F.linear(F.linear((x if dropped is None else dropped).to(down.dtype), down), up) * scale
    return (reference.linear(x, weight, bias, precision=precision) + change).to(x.dtype)


def _reference_linear(x: Tensor, weight: Tensor, bias: Any, residual: Any, kind: Any, precision: Any) -> Tensor:
    return reference.linear(x, weight, bias, activation=kind, residual=residual, precision=precision)


_matmul = Dispatcher("matmul", *backends(_run_matmul, reference.matmul))
# Forced and reported as linear. The later of the two is the one that the registry lists.
_adapted = Dispatcher("linear", *backends(_run_adapted, _reference_adapted))
_linear = Dispatcher("linear", *backends(_run_linear, _reference_linear))
_qkv = Dispatcher("qkv", *backends(_run_qkv, _reference_qkv))
