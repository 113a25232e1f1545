"""Runs the linear layers of attention and of MLPs in FP8, for calls in which no trace takes them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from megawatt.nn.linear import project
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import ForwardPatch, Patch, has_own_forward, is_plain
from megawatt.patch.integrations.layers import is_adapted, is_linear


class Fp8Patch(ForwardPatch):
    pattern = "fp8"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if not takes(self.module, x):
            return self.stock(*args, **kwargs)
        weight: Any = self.module.weight
        return project(x, weight if isinstance(self.module, nn.Linear) else weight.t(), self.module.bias, "fp8")  # type: ignore[arg-type]

    compiled = forward


def takes(layer: Any, x: Any) -> bool:
    """Returns whether our GEMM can take a plain linear layer with x. If not, the layer's own error should show."""
    tensors = [x, layer.weight, *([] if layer.bias is None else [layer.bias])]
    if not all(is_plain(each) and each.device == x.device for each in tensors) or not x.ndim:
        return False
    width = layer.weight.shape[isinstance(layer, nn.Linear)]
    return width == x.shape[-1] and all(matmul_dtype(each) == matmul_dtype(x) for each in tensors)


def find(patches: Iterable[Patch]) -> Iterator[Fp8Patch]:
    owners = (patch.module for patch in patches if patch.pattern in ("attention", "mlp"))
    layers = (child.base_layer if is_adapted(child) else child for owner in owners for child in owner.children())
    return (Fp8Patch(layer) for layer in dict.fromkeys(layers) if is_linear(layer) and not has_own_forward(layer))  # type: ignore[arg-type]
