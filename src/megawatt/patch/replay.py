"""A patch that replays its module's own forward, with some steps fused."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from megawatt.nn.block import rate_of
from megawatt.patch.base import ForwardPatch, Mismatch, can_bypass
from megawatt.patch.trace import Fusion, Program, Step, is_flag, modes, pair, part, required_arguments, settings, trace

_FUNCTIONS = (operator.add, operator.mul, operator.getitem, pair, bool, F.dropout, F.relu, F.silu, F.gelu, F.mish)
_METHODS = ("chunk",)
_MOST_PLANS = 64


class Choice(NamedTuple):
    """A fusion, and whether the module's children allow it at this moment."""

    fusion: Fusion
    allowed: Callable[[nn.Module], bool]


class Plan(NamedTuple):
    program: Program
    choices: Sequence[Sequence[Choice]]  # for each place, the best first


class ReplayPatch(ForwardPatch):
    """Traces once for each way of being called, since a forward may branch on flags and on its own settings."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.plans: dict[tuple[Any, ...], Plan | None] = {}
        self.plan([...] * len(required_arguments(module)), {}, self.inlined())

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        """Raises Mismatch if there are none."""
        raise NotImplementedError

    def inlined(self) -> tuple[str, ...]:
        """The children whose forwards may be followed at this moment."""
        return ()

    def plan(self, args: Sequence[Any], kwargs: Mapping[str, Any], inlined: Sequence[str]) -> Plan:
        program = followed(self.module, args, kwargs, inlined)
        return Plan(program, self.find_fusions(program))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # after a graph break, it may take up this frame alone
            return self.stock(*args, **kwargs)
        flags, inlined = [value if is_flag(value) else ... for value in (*args, *kwargs.values())], self.inlined()
        inner = [(name, settings(part(self.module, name))) for name in inlined]
        key = (*flags, *kwargs, *settings(self.module), *modes(), *inner)
        if key not in self.plans:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            try:
                with _disable_current_modes():  # its probes are no part of the call
                    self.plans[key] = self.plan(args, kwargs, inlined)
            except Mismatch as mismatch:
                self.plans[key] = None
                self.note_fallback(str(mismatch))
        plan = self.plans[key]
        if plan is None:
            return self.stock(*args, **kwargs)
        fusions = []
        for choices in plan.choices:
            fusion = next((choice.fusion for choice in choices if choice.allowed(self.module)), None)
            if fusion is None:
                self.note_fallback("a part is hooked, wrapped or replaced")
            else:
                fusions.append(fusion)
        return plan.program.replay(self.module, args, kwargs, fusions)

    def __getstate__(self) -> dict[str, Any]:
        # Plans hold closures over this module's children.
        return vars(self) | {"plans": {}}


def followed(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], inlined: Sequence[str] = ()) -> Program:
    """A trace that can be replayed."""
    program = trace(module, args, kwargs, inlined=inlined)
    for step in program.steps:
        known = step.is_function(*_FUNCTIONS) or (step.kind == "method" and step.target in _METHODS)
        if not known and step.kind not in ("input", "child"):
            raise Mismatch(f"its forward uses {step.name}")
    return program


def unchanged(module: nn.Module, program: Program, *indices: int) -> Callable[[nn.Module], bool]:
    """Whether the children of these steps are still those that were traced, and calling them does nothing more."""
    names = [program.steps[index].target for index in indices if program.steps[index].kind == "child"]
    children = [(name, part(module, name)) for name in names]
    return lambda module: all(part(module, name) is child and can_bypass(child) for name, child in children)


def dropout_rate(module: nn.Module, step: Step) -> float | None:
    """None if the step is no dropout."""
    if (
        step.kind == "child"
        and step.sole_input() is not None
        and type(child := part(module, step.target)) is nn.Dropout
    ):
        return None if child.inplace else rate_of(child)
    if step.is_function(F.dropout) and step.sole_input() is not None and not step.kwargs["inplace"]:
        rate, training = step.kwargs["p"], step.kwargs["training"]
        return float(rate * training) if isinstance(rate, int | float) and isinstance(training, bool) else None
    return None
