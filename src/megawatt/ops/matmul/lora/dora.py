"""Linear layers with DoRA adapters, which rescale each output of a LoRA layer by a magnitude over its weight's norm."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.lora.options import DoraOptions
from megawatt.ops.matmul.lora.reference import AdaptedLayer, Adapters
from megawatt.ops.matmul.op import linear, route_residual
from megawatt.ops.precision import upcast
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend


def dora_linears(
    lora: Callable[..., Sequence[Tensor]],
    x: Tensor,
    layers: Sequence[AdaptedLayer],
    magnitudes: Sequence[Tensor],
    adapters: Adapters,
    precision: str | None,
) -> list[Tensor]:
    """Returns the outputs of layers that share x, given a form of `adapted_linears`. The norms take no gradient.

    DoRA's dropout reaches the base weight too, so a layer with it has a second GEMM for the part that was dropped.
    """
    unbiased, whole = [layer._replace(bias=None) for layer in layers], Adapters(adapters.scale)
    if adapters.dropout:
        kept = [F.dropout(x, adapters.dropout) for _ in layers]
        products = [lora(each, [layer], whole, None, precision)[0] for each, layer in zip(kept, unbiased, strict=True)]
        addends = [linear(x - each, *layer[:2], precision=precision) for each, layer in zip(kept, layers, strict=True)]
    else:
        products = list(lora(x, unbiased, whole, None, precision))
        addends = [b if b is None else b.expand(z.shape) for z, (_, b, *_) in zip(products, layers, strict=True)]  # type: ignore[misc]
    return [_rescaled(*each, adapters.scale) for each in zip(products, addends, magnitudes, layers, strict=True)]


def _rescaled(z: Tensor, addend: Tensor | None, magnitude: Tensor, layer: AdaptedLayer, scale: float) -> Tensor:
    weight, down, up = layer.weight.detach(), layer.down.detach(), layer.up.detach()
    if forced_backend("linear") != "reference" and why_no_kernel(z, addend, magnitude, weight, down, up) is None:
        y: Tensor = _kernel(z, addend, magnitude, weight, down, up, DoraOptions(scale))[0]
        return y
    y = z * (magnitude / torch.linalg.vector_norm(upcast(weight) + scale * (up @ down), dim=1))
    return (y if addend is None else y + addend).to(z.dtype)


_kernel = KernelOp(
    "megawatt.ops.matmul.lora.kernel.dora:dora",
    DoraOptions,
    inputs=6,
    outputs=1,
    extras=1,
    keep=lambda inputs, results, _: (inputs[0], inputs[2], results[1]),
    route=route_residual,
)
