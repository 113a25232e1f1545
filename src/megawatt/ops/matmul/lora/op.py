"""Linear layers with LoRA adapters: autograd and the choice of backend."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.engines import GemmWork, backends
from megawatt.ops.matmul.gemm import MAX_TERMS
from megawatt.ops.matmul.lora import reference
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.lora.reference import AdaptedLayer, Adapters
from megawatt.ops.matmul.op import prequantized, route_residual, work_of
from megawatt.ops.precision import cast_for_matmul, matmul_dtype
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Dispatcher
from megawatt.runtime.launch_modes import launches_are_free
from megawatt.runtime.modes import may_be_reentrant

_LAUNCHERS, _STREAMING = "megawatt.ops.matmul.lora.launchers", "megawatt.ops.matmul.lora.kernel.streaming"
# cuBLAS would take the adapter's term in another pass over the output, so our GEMM pays from less work than usual.
_WORTH_IN_GEMMS = 16


def adapted_linears(
    x: Tensor,
    layers: Sequence[AdaptedLayer],
    adapters: Adapters,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Sequence[Tensor]:
    """Returns linear(x, weight, bias) + scale * dropout(x) downᵀ upᵀ for each of up to three layers of one rank.

    Each layer has a dropout mask of its own. A lone layer may have a `residual`, of its output's dtype. Outside
    autocast, an fp32 adapter beside a 16-bit layer keeps fp32 for its first GEMM and its gradients.
    """
    x = cast_for_matmul(x)
    layers = [AdaptedLayer(cast_for_matmul(weight), cast_for_matmul(bias), *pair) for weight, bias, *pair in layers]
    work = work_of(x, layers[0].weight, *itertools.chain(*layers), residual, fused=True, precision=precision)
    outputs: Sequence[Tensor] = _adapted(work._replace(gemms=_WORTH_IN_GEMMS), x, layers, adapters, residual, precision)
    return outputs


def _keep(inputs: Tensors, results: Tensors, _options: AdapterOptions) -> Tensors:
    (x, _residual, seed, *parameters), (*_, narrow, wide) = inputs, results
    return x, seed, narrow if wide is None else wide, *(each for at, each in enumerate(parameters) if at % 4 != 1)


_kernel = KernelOp(
    f"{_LAUNCHERS}:adapted_linears",
    AdapterOptions,
    inputs=3 + 4 * MAX_TERMS,
    outputs=MAX_TERMS,
    extras=MAX_TERMS + 2,
    returned_extras=MAX_TERMS + 1,
    keep=_keep,
    route=route_residual,
    recomputes=True,
)


def _run(
    engine: str,
    work: GemmWork,
    x: Tensor,
    layers: Sequence[AdaptedLayer],
    adapters: Adapters,
    residual: Tensor | None,
    _: str | None,
) -> Any:
    scale, dropout, seed, first_mask = adapters
    may_split = launches_are_free() and not (torch.is_grad_enabled() or may_be_reentrant(True))
    options = AdapterOptions(engine, work.fp8, scale, dropout, first_mask, matmul_dtype(layers[0].down), may_split)
    if may_split and engine == "triton":
        streaming = importlib.import_module(_STREAMING)
        if (tiles := streaming.tiles_for(x, layers, options)) is not None:
            return streaming.streamed_linears(x, layers, seed, residual, options, tiles)
    parameters = *itertools.chain(*layers), *[None] * 4 * (MAX_TERMS - len(layers))
    *results, inner = _kernel(x, residual, seed, *parameters, options)
    # A checkpoint stops recomputing once all is saved, and so skips a layer's last GEMM if it comes after that.
    fill_output, x_fp8 = importlib.import_module(_LAUNCHERS).fill_output, prequantized(x, work)
    with torch.no_grad():
        for at, (weight, bias, _down, up) in enumerate(layers):
            y, cast_up = results[at].detach(), results[MAX_TERMS + at]
            fill_output(y, x, *x_fp8, weight, bias, inner[at], up if cast_up is None else cast_up, residual, options)
    return results[: len(layers)]


_adapted = Dispatcher("linear", *backends(_run, reference.adapted_linears))  # forced and reported as linear
