"""A residual sum that goes straight into a norm."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from megawatt.patch.base import Findings, Mismatch, Patch, can_bypass, each_module, is_plain, require_class_forward
from megawatt.patch.patterns.norm import Norm, looks_like_norm
from megawatt.patch.replay import Choice, ReplayPatch
from megawatt.patch.trace import Fusion, Program, Ref


class NothingToFuse(Mismatch):
    pass


class BlockPatch(ReplayPatch):
    pattern = "block"

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        places = []
        for index, step in enumerate(program.steps):
            if step.kind != "child" or step.kwargs or step.sole_input() != index - 1:
                continue
            child, before = getattr(self.module, step.target), program.steps[index - 1]
            if looks_like_norm(child) and before.is_function(operator.add) and all(type(a) is Ref for a in before.args):
                places.append([_add_norm(step.target, Norm(child), index, *(ref.index for ref in before.args))])
        if not places:
            raise NothingToFuse("no residual sum goes straight into a norm")
        return places


def find(root: nn.Module) -> Findings:
    return each_module(root, "block", _match)


def _match(module: nn.Module) -> Patch | None:
    children = list(module.children())
    branches = sum(bool(child._modules) and not isinstance(child, nn.ModuleList) for child in children)
    is_stack = any(isinstance(child, nn.ModuleList) for child in children)
    if is_stack or len(children) < 2 or not any(map(looks_like_norm, children)):
        return None
    try:
        require_class_forward(module)
        return BlockPatch(module)
    except Mismatch as mismatch:
        # Attention with a norm on its heads has no branches, and is not a block that was left alone.
        if branches < 2 or isinstance(mismatch, NothingToFuse):
            return None
        raise


def _add_norm(name: str, norm: Norm, index: int, left: int, right: int) -> Choice:
    def run(_: nn.Module, values: list[Any]) -> None:
        a, b = values[left], values[right]
        if norm.takes(a) and is_plain(b) and a.shape == b.shape and a.device == b.device:
            values[index], values[index - 1] = norm(a, b)
        else:
            values[index - 1] = a + b
            values[index] = norm.module(values[index - 1])

    def allowed(module: nn.Module) -> bool:
        return module._modules.get(name) is norm.module and can_bypass(norm.module)

    return Choice(Fusion((index - 1, index), run), allowed)
