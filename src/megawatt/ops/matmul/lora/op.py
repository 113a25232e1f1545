"""A linear layer with a LoRA adapter."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul import reference
from megawatt.ops.matmul.engines import GemmWork, backends
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.op import prequantized, work_of
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import check_layer
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Dispatcher


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: tuple[Tensor, Tensor, float],
    dropout: float = 0.0,
    precision: str | None = None,
) -> Tensor:
    """Returns linear(x, weight, bias) + scale * dropout(x) downᵀ upᵀ, for an `adapter` of (down, up, scale).

    An fp32 adapter beside a 16-bit layer keeps fp32 for its first GEMM and its gradients.
    """
    x, weight, bias, down, up = map(cast_for_matmul, (x, weight, bias, *adapter[:2]))
    check_layer("weight", weight, "bias", bias, x)
    work = work_of(x, weight, bias, down, up, fused=True, precision=precision)
    dropped = F.dropout(x, dropout) if dropout else None
    return cast(Tensor, _adapted(work, x, weight, bias, dropped, down, up, adapter[2], precision))


def _saved_by_adapted(inputs: tuple[Tensor, ...], results: Tensors, _: AdapterOptions) -> Tensors:
    (x, weight, _bias, dropped, down, up), (_y, inner) = inputs[:6], results
    return x if dropped is None or weight.requires_grad else None, weight, dropped, down, up, inner


_adapted_kernel = KernelOp(
    "megawatt.ops.matmul.lora.launchers:adapted_linear",
    AdapterOptions,
    inputs=8,
    outputs=1,
    extras=1,
    keep=_saved_by_adapted,
    recomputes=True,
)


def _run_adapted(engine: str, work: GemmWork, x: Tensor, *arguments: Any) -> Any:
    weight, bias, dropped, down, up, scale, _ = arguments
    options = AdapterOptions(engine, work.fp8, scale)
    return _adapted_kernel(x, weight, bias, dropped, down, up, *prequantized(x, work), options)[0]


def _reference_adapted(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float,
    precision: str | None,
) -> Tensor:
    change = F.linear(F.linear((x if dropped is None else dropped).to(down.dtype), down), up) * scale
    return (reference.linear(x, weight, bias, precision=precision) + change).to(x.dtype)


_adapted = Dispatcher("linear", *backends(_run_adapted, _reference_adapted))
