"""A patch that replays its module's own forward, with some steps fused."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from megawatt.patch.base import ForwardPatch, Mismatch
from megawatt.patch.trace import Fusion, Program, is_flag, modes, pair, required_arguments, settings, trace

_FUNCTIONS = (operator.add, operator.mul, operator.getitem, pair, bool, F.dropout, F.relu, F.silu, F.gelu)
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
        self.plan([...] * len(required_arguments(module)), {})

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        """Raises Mismatch if there are none."""
        raise NotImplementedError

    def plan(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
        program = trace(self.module, args, kwargs)
        for step in program.steps:
            known = step.is_function(*_FUNCTIONS) or (step.kind == "method" and step.target in _METHODS)
            if not known and step.kind not in ("input", "child"):
                raise Mismatch(f"its forward uses {step.name}")
        return Plan(program, self.find_fusions(program))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        flags = [value if is_flag(value) else ... for value in (*args, *kwargs.values())]
        key = (*flags, *kwargs, *settings(self.module), *modes())
        if key not in self.plans:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            try:
                self.plans[key] = self.plan(args, kwargs)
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
