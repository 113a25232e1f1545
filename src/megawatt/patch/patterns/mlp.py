"""The pattern for a module that is an MLP, plain or gated."""

import inspect

from torch import nn

from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.patch.fused import FusedPatch, Prover
from megawatt.patch.integrations.layers import is_adapted, widths_of
from megawatt.patch.integrations.transformers.recurrent.routing import is_mixer
from megawatt.runtime.refusal import Refusal


def find(root: nn.Module) -> Findings:
    prover = Prover()

    def match(module: nn.Module) -> Patch | None:
        layers = {name: widths for name, child in module.named_children() if (widths := widths_of(child))}
        is_flat = all(not child._modules or is_adapted(child) for child in module.children())
        if len(layers) < 2 or not is_flat or is_adapted(module) or is_mixer(module) or not _takes_one_argument(module):
            return None
        # Any two layers with an activation between them are no MLP in a Transformer's sense.
        width = min(inputs for inputs, _ in layers.values())
        is_gated = any(name.startswith("gate_") for name in layers)
        if not is_gated and not any(inputs > outputs == width for inputs, outputs in layers.values()):
            return None
        width = next((layers[name][0] for name in layers if name.startswith("gate_")), width)
        patch = FusedPatch(module, "mlp")
        try:
            require_class_forward(module)
            if not (any(map(is_adapted, module.children())) or prover.fuses(patch, width)):
                raise Refusal("its forward has no SiLU, GELU, ReLU or Mish between its layers")
        except Refusal:
            if is_gated:
                raise
            return None
        return patch

    return each_module(root, "mlp", match)


def _takes_one_argument(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) == 1
