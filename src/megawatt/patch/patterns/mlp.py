"""A gated MLP: activation(gate) * up, with the products around it where they are plain."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt import ops
from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.patch.base import (
    Findings,
    Mismatch,
    Patch,
    can_bypass,
    each_module,
    is_plain,
    require_class_forward,
    stand_in,
)
from megawatt.patch.replay import Choice, ReplayPatch
from megawatt.patch.trace import Fusion, Program, Ref, Step, required_arguments


class MlpPatch(ReplayPatch):
    pattern = "mlp"

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        for product, step in enumerate(program.steps):
            if not step.is_function(operator.mul) or not all(type(arg) is Ref for arg in step.args):
                continue
            for activated, up in ((ref.index for ref in order) for order in (step.args, step.args[::-1])):
                gate = program.steps[activated].sole_input()
                kind = None if gate is None else _activation(self.module, program.steps[activated])
                if gate is not None and kind is not None and program.users(activated) == [product] and up != activated:
                    return [_choices(self.module, program, kind, gate, activated, up, product)]
        raise Mismatch("its forward has no product with a SiLU or a GELU")


def find(root: nn.Module) -> Findings:
    return each_module(root, "mlp", _match)


def _match(module: nn.Module) -> Patch | None:
    projections = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    if len(projections) < 2 or len(required_arguments(module)) != 1:
        return None
    try:
        require_class_forward(module)
        return MlpPatch(module)
    except Mismatch:
        if any(name.startswith("gate_") for name in projections):
            raise
        return None


def _activation(module: nn.Module, step: Step) -> str | None:
    """Names the step's function by its values, which tells the exact GELU from its tanh form."""
    function = step.target
    if step.kind == "child":
        child = getattr(module, step.target)
        if child._parameters or child._modules or "forward" in vars(child):
            return None
        function = stand_in(child).forward
    elif step.kind != "function":
        return None
    x = torch.cat([torch.linspace(-span, span, 32, dtype=torch.float64, device="cpu") for span in (4, 300)]).view(
        2, 4, 8
    )
    try:
        with torch.random.fork_rng([]):
            theirs = function(x.clone(), **step.kwargs)
        return next(
            name for name in ("silu", "gelu", "gelu_tanh") if torch.allclose(theirs, ACTIVATIONS[name](x), 1e-7, 1e-7)
        )
    except Exception:
        return None


def _choices(
    module: nn.Module, program: Program, kind: str, gate: int, activated: int, up: int, product: int
) -> list[Choice]:
    steps = program.steps
    name = steps[activated].target if steps[activated].kind == "child" else None
    activation = None if name is None else getattr(module, name)

    def activation_unchanged(module: nn.Module) -> bool:
        return activation is None or (module._modules.get(name) is activation and can_bypass(activation))  # type: ignore[arg-type]

    def gated(a: Tensor, b: Tensor) -> Tensor:
        if not (is_plain(a) and is_plain(b) and a.shape == b.shape and a.device == b.device):
            return ACTIVATIONS[kind](a) * b
        return ops.swiglu(a, b) if kind == "silu" else ops.geglu(a, b, approximate="none" if kind == "gelu" else "tanh")

    def run_gate(_: nn.Module, values: list[Any]) -> None:
        values[product] = gated(values[gate], values[up])

    choices = [Choice(Fusion((activated, product), run_gate), activation_unchanged)]
    down, *others = program.users(product) or [-1]
    source = steps[gate].sole_input()
    if others or down < 0 or source is None or steps[up].sole_input() != source or steps[down].sole_input() != product:
        return choices
    layers = [steps[index] for index in (gate, up, down)]
    if any(step.kind != "child" or step.kwargs for step in layers) or any(
        len(program.users(at)) > 1 for at in (gate, up)
    ):
        return choices

    def run_whole(module: nn.Module, values: list[Any]) -> None:
        x, (to_gate, to_up, to_out) = values[source], (getattr(module, step.target) for step in layers)
        if is_plain(x) and to_gate.weight.shape == to_up.weight.shape:
            values[down] = ops.gated_mlp(x, to_gate.weight, to_up.weight, to_out.weight, activation=kind)
        else:
            values[down] = to_out(gated(to_gate(x), to_up(x)))

    def all_plain(module: nn.Module) -> bool:
        return activation_unchanged(module) and all(
            _is_bare_linear(module._modules.get(step.target)) for step in layers
        )

    return [Choice(Fusion((gate, activated, up, product, down), run_whole), all_plain), *choices]


def _is_bare_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and layer.bias is None and is_plain(layer.weight) and can_bypass(layer)
