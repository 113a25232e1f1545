"""An optimized copy of a model that shares its weights, for when the model itself must stay as it is."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.engines.decode.int8 import Int8Weights
from megawatt.graph import monitor
from megawatt.graph.tracer import active_tracer
from megawatt.ops.precision import cast_for_matmul
from megawatt.patch.integrations.layers import is_adapted, is_linear


class Patcher(NamedTuple):
    """`optimize` and `restore`. They are passed in, since their module imports this one."""

    optimize: Callable[..., nn.Module]
    restore: Callable[[nn.Module], nn.Module]


class Int8Linear(nn.Module):
    """Reads int8 weights in a decode step. A prompt is not memory-bound, and reads the original weights."""

    def __init__(self, layer: Any, int8_weights: Int8Weights) -> None:
        super().__init__()
        self.weight, self.bias, self.int8_weights = layer.weight, layer.bias, int8_weights
        self.is_transposed = not isinstance(layer, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        from megawatt.engines.decode.int8_kernel import int8_linear

        weight = self.weight.t() if self.is_transposed else self.weight
        is_capture_check = monitor.active_guard.value is not None and active_tracer.value is None
        if x.ndim != 3 or x.shape[1] > 1 or is_capture_check:
            return F.linear(x, weight, self.bias)
        return int8_linear(cast_for_matmul(x), *self.int8_weights.get(weight)[1:3], self.bias)


def optimized_copy(model: nn.Module, patcher: Patcher, int8_weights: Int8Weights | None) -> nn.Module:
    others = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    shared = {id(x): x for x in (*model.parameters(), *model.buffers(), *others)}
    clone = patcher.restore(copy.deepcopy(model, shared))
    if int8_weights is not None:
        adapters = {part for layer in clone.modules() if is_adapted(layer) for part in layer.children()}
        for parent in set(clone.modules()) - adapters:
            for name, child in list(parent.named_children()):
                if is_linear(child):
                    setattr(parent, name, Int8Linear(child, int8_weights))
    return patcher.optimize(clone, skip=("generate", "loss"))
