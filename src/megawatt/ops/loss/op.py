"""The losses: validation, autograd and the choice of backend."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.loss import reference
from megawatt.ops.loss.labels import check_labels
from megawatt.ops.loss.options import LossOptions
from megawatt.ops.matmul.engines import GemmWork, backends
from megawatt.ops.precision import matmul_dtype
from megawatt.ops.validate import INDEX_DTYPES, check_choice, check_number, check_softcap, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.replay.precompile import precompile

# Gathering the tokens that are not ignored costs about this fraction of the GEMMs' time.
_GATHER_COST = 0.02
# The engines share few kernels, so a choice by the real count would compile in the middle of a run.
NOMINAL_TOKENS = 2048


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
    """Returns the fp32 loss of logits [..., V] against class indices [...].

    `softcap` first maps the logits to softcap * tanh(logits / softcap). `z_loss` adds that multiple of each
    token's squared log-sum-exp.
    """
    check_tensor("logits", logits, min_dims=1)
    options = _check_options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    check_target(target, logits, logits.shape[-1], ignore_index)
    return cast(Tensor, _cross_entropy(logits, target, reduction, options))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Returns cross_entropy(linear(x, weight, bias) * logit_scale, target), holding one chunk of the logits at a time.

    x is [..., N], weight [V, N], bias [V] and target [...]. In fp16, logits that are smaller than the fp32 sum of the
    weight's gradient may be held whole in its place.
    """
    check_head(x, weight, bias)
    options = _check_options(ignore_index, reduction, label_smoothing, softcap, z_loss)._replace(
        logit_scale=check_number("logit_scale", logit_scale), matmul_dtype=matmul_dtype(x)
    )
    check_target(target, x, weight.shape[0], ignore_index)
    if reduction != "none" and _on_host(target):
        x, target = without_ignored(x, target, ignore_index, int((target != ignore_index).sum()))
    tensors, (classes, width) = (x, weight, bias, target), weight.shape
    work = GemmWork(tensors, options.matmul_dtype, NOMINAL_TOKENS, classes, width, fused=True, pads=True)
    work = work._replace(keeps_logits=_logits_are_smaller(weight, target.numel(), options))
    return cast(Tensor, _linear_cross_entropy(work, x, weight, bias, target, reduction, options))


def without_ignored(x: Tensor, target: Tensor, ignore_index: int, live: int) -> tuple[Tensor, Tensor]:
    """Drops the tokens whose label is ignored, given the number that are not. Does not wait for the device."""
    if live > (1 - _GATHER_COST) * target.numel():
        return x, target
    target = target.flatten()
    kept = torch.nonzero_static(target != ignore_index, size=live).flatten()
    return x.reshape(target.numel(), x.shape[-1]).index_select(0, kept), target[kept]


def _logits_are_smaller(weight: Tensor, tokens: int, options: LossOptions) -> bool:
    """Returns whether the fp16 logits are smaller than the weight's fp32 gradient.

    With so few tokens, the passes over that gradient would cost a tenth of the time.
    """
    classes, width = weight.shape
    is_plain = options.matmul_dtype == torch.float16 and options.logit_scale == 1 and classes % 8 == width % 8 == 0
    return is_plain and needs_gradient(weight) and NOMINAL_TOKENS <= tokens <= 2 * width


def _check_options(
    ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None, z_loss: float
) -> LossOptions:
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, got {type(ignore_index).__name__}")
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    return LossOptions(
        ignore_index,
        check_number("label_smoothing", label_smoothing, low=0, high=1),
        check_softcap(softcap),
        check_number("z_loss", z_loss, low=0),
    )


def check_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_tensor("x", x, min_dims=1)
    check_tensor("weight", weight, same_device_as=x)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape [classes, {x.shape[-1]}], got {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, same_device_as=x, shape=weight.shape[:1])
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and matmul_dtype(tensor) != matmul_dtype(x):
            raise TypeError(f"{name} must have dtype {x.dtype} as x does, got {tensor.dtype}")


def check_target(target: Tensor, source: Tensor, classes: int, ignore_index: int) -> None:
    check_tensor("target", target, same_device_as=source, shape=source.shape[:-1], dtypes=INDEX_DTYPES)
    if classes == 0:
        raise ValueError("the logits must have at least 1 class, got 0")
    if _on_host(target):
        check_labels(target, classes, ignore_index)


def _on_host(target: Tensor) -> bool:
    return target.is_cpu and not torch.compiler.is_compiling()


def _keep(inputs: Tensors, results: Tensors, _: LossOptions) -> Tensors:
    return *inputs, *results[1:]


_kernel = KernelOp("megawatt.ops.loss.kernel:cross_entropy", LossOptions, inputs=2, outputs=1, extras=1, keep=_keep)
_linear_kernel = KernelOp(
    "megawatt.ops.loss.chunks:linear_cross_entropy", LossOptions, inputs=4, outputs=1, extras=5, keep=_keep
)


def _run_kernel(logits: Tensor, target: Tensor, reduction: str, options: LossOptions) -> Tensor:
    return reference.reduce_losses(_kernel(logits, target, options)[0], target, options.ignore_index, reduction)


def _run_linear_kernel(
    engine: str,
    work: GemmWork,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    options: LossOptions,
) -> Tensor:
    if engine == "vendor" and work.keeps_logits:
        return _run_kernel(F.linear(x, weight, bias), target, reduction, options)
    options = options._replace(engine=engine)
    if reduction == "none":
        return cast(Tensor, _linear_kernel(x, weight, bias, target, options._replace(per_token=True))[0])
    options = options._replace(
        early_dx=needs_gradient(x), early_dweight=needs_gradient(weight), early_dbias=needs_gradient(bias)
    )
    if not torch.compiler.is_compiling():
        kind = "linear_cross_entropy", engine, x.dtype, options.early_dx, x.ndim
        # Once ignored tokens are dropped, each step has another count, and so other tiles in its last chunk.
        counts = range(len(x) // 2, len(x), len(x) // 24 + 1) if x.ndim == 2 else ()
        others = ((x[:count], weight, bias, target[:count], options) for count in counts)
        precompile(kind, _linear_kernel, (x, weight, bias, target, options), others)
    total: Tensor = _linear_kernel(x, weight, bias, target, options)[0]
    return reference.mean_of(total, target, options.ignore_index) if reduction == "mean" else total


def _run_reference(logits: Tensor, target: Tensor, reduction: str, options: LossOptions) -> Tensor:
    return reference.cross_entropy(logits, target, reduction=reduction, **_reference_options(options))


def _run_linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: str, options: LossOptions
) -> Tensor:
    return reference.linear_cross_entropy(
        x,
        weight,
        target,
        bias=bias,
        logit_scale=options.logit_scale,
        reduction=reduction,
        **_reference_options(options),
    )


def _reference_options(options: LossOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("ignore_index", "label_smoothing", "softcap", "z_loss")}


_cross_entropy = Dispatcher(
    "cross_entropy", Backend("triton", _run_kernel, why_no_kernel), Backend("reference", _run_reference)
)
_linear_cross_entropy = Dispatcher("linear_cross_entropy", *backends(_run_linear_kernel, _run_linear_reference))
