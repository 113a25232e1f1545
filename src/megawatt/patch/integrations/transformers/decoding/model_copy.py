"""An optimized copy of a model that shares its weights, for when the model itself must stay as it is."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.engines.decode.int8 import Int8Weights
from megawatt.graph import monitor
from megawatt.graph.sharing import Labelled
from megawatt.graph.tracer import active_tracer
from megawatt.ops.matmul.formats.op import packed_linear
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.integrations.layers import is_adapted, is_linear


class Patcher(NamedTuple):
    """The functions `optimize` and `restore`, which are passed in since their module imports this one."""

    optimize: Callable[..., nn.Module]
    restore: Callable[[nn.Module], nn.Module]


class Int8Linear(nn.Module):
    """A layer that reads int8 weights, for steps. A prompt is not memory-bound, and runs on the original model."""

    def __init__(self, layer: Any, int8_weights: Int8Weights) -> None:
        super().__init__()
        self.weight, self.bias, self.int8_weights = layer.weight, layer.bias, int8_weights
        self.is_transposed = not isinstance(layer, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.t() if self.is_transposed else self.weight
        if (tracer := active_tracer.value) is not None:
            return tracer.leaf(_linear, _like_output, Labelled(self.int8_weights, ()), x, weight, self.bias)
        if monitor.active_guard.value is not None:  # a capture check, which must quantise nothing
            return F.linear(x, weight, self.bias)
        return _linear(Labelled(self.int8_weights, ()), x, weight, self.bias)


def _linear(weights: Labelled, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim != 3:  # a router, or a few of the tokens
        return F.linear(x, weight, bias)
    return packed_linear(x, weights.value.get(weight), bias)


def _like_output(_: Any, x: Any, weight: Any, *rest: Any) -> Tensor:
    zeros = torch.zeros((*x.shape[:-1], weight.shape[0]), dtype=x.dtype, device=x.device)
    return zeros.to(matmul_dtype(zeros))


def optimized_copy(model: nn.Module, patcher: Patcher, int8_weights: Int8Weights | None) -> nn.Module:
    others = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    shared = {id(x): x for x in (*model.parameters(), *model.buffers(), *others)}
    clone = patcher.restore(copy.deepcopy(model, shared))
    vars(clone).pop("forward", None)  # a trainer's wrapper would call the original
    for own in (vars(module) for module in clone.modules() if "gradient_checkpointing" in vars(module)):
        own["gradient_checkpointing"] = False
    if int8_weights is not None:
        adapters = {part for layer in clone.modules() if is_adapted(layer) for part in layer.children()}
        for parent in set(clone.modules()) - adapters:
            for name, child in list(parent.named_children()):
                if is_linear(child):
                    setattr(parent, name, Int8Linear(child, int8_weights))
    return patcher.optimize(clone, skip=("generate", "loss"))
