"""An optimized copy of a model that shares its weights, for when the model itself must stay as it is."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.engines.decode.int8 import Int8Weights
from megawatt.graph import monitor
from megawatt.ops.precision import cast_for_matmul
from megawatt.patch.integrations.layers import is_adapted, is_linear
from megawatt.patch.optimize import optimize, restore


class Int8Linear(nn.Module):
    """A prompt, which does not wait for memory, gets the weights as they are."""

    def __init__(self, layer: Any, copies: Int8Weights) -> None:
        super().__init__()
        self.weight, self.bias, self.copies = layer.weight, layer.bias, copies
        self.is_transposed = not isinstance(layer, nn.Linear)

    def forward(self, x: Tensor) -> Tensor:
        from megawatt.engines.decode.int8_kernel import int8_linear

        weight = self.weight.t() if self.is_transposed else self.weight
        is_trial = monitor.this_thread.guard is not None and monitor.this_thread.tracer is None
        if x.ndim != 3 or x.shape[1] > 1 or is_trial:
            return F.linear(x, weight, self.bias)
        return int8_linear(cast_for_matmul(x), *self.copies.of(weight), self.bias)


def twin_of(model: Any, copies: Int8Weights | None = None) -> Any:
    others = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    shared = {id(x): x for x in (*model.parameters(), *model.buffers(), *others)}
    twin = restore(copy.deepcopy(model, shared))
    if copies is not None:
        adapters = {part for layer in twin.modules() if is_adapted(layer) for part in layer.children()}
        for parent in set(twin.modules()) - adapters:
            for name, child in list(parent.named_children()):
                if is_linear(child):
                    setattr(parent, name, Int8Linear(child, copies))
    return optimize(twin, skip=("generate", "loss"))
