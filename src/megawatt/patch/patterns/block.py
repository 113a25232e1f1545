"""A residual sum that goes straight into a norm."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from megawatt.patch.base import Findings, Mismatch, Patch, can_bypass, each_module, is_plain, require_class_forward
from megawatt.patch.patterns.norm import Norm, looks_like_norm
from megawatt.patch.patterns.projections import ProjectionPatch, projections_of, sharing_inputs
from megawatt.patch.replay import Choice, ReplayPatch
from megawatt.patch.trace import Fusion, Program, Ref, Step


class NothingToFuse(Mismatch):
    pass


class BlockPatch(ReplayPatch):
    """Also takes into other kernels the sums of gradients that autograd would make for a tensor with many readers."""

    pattern = "block"

    def install(self) -> None:
        super().install()
        self.projections = [
            ProjectionPatch(layer) for child in self.module.children() for layer in projections_of(child)
        ]
        for patch in self.projections:
            patch.install()

    def remove(self) -> None:
        super().remove()
        for patch in self.projections:
            patch.remove()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with sharing_inputs():
            return super().forward(*args, **kwargs)

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        sums, forks = [], []
        for index, step in enumerate(program.steps):
            source = step.sole_input()
            if (
                step.kind != "child"
                or step.kwargs
                or source is None
                or not looks_like_norm(getattr(self.module, step.target))
            ):
                continue
            norm, others = partial(Norm, getattr(self.module, step.target)), set(program.users(source)) - {index}
            if source == index - 1 and _is_sum(program.steps[source]):
                sums.append([_add_norm(step.target, norm(), index, *(ref.index for ref in program.steps[source].args))])
            elif others and all(other > index and _is_sum(program.steps[other]) for other in others):
                forks.append([_fork_norm(step.target, norm(), index, source)])
        if not sums:
            raise NothingToFuse("no residual sum goes straight into a norm")
        return sums + forks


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

    return Choice(Fusion((index - 1, index), run), partial(_unchanged, name, norm))


def _fork_norm(name: str, norm: Norm, index: int, source: int) -> Choice:
    def run(_: nn.Module, values: list[Any]) -> None:
        if norm.takes(values[source]):
            values[index], values[source] = norm(values[source], fork=True)
        else:
            values[index] = norm.module(values[source])

    return Choice(Fusion((index,), run), partial(_unchanged, name, norm))


def _unchanged(name: str, norm: Norm, block: nn.Module) -> bool:
    return block._modules.get(name) is norm.module and can_bypass(norm.module)


def _is_sum(step: Step) -> bool:
    return step.is_function(operator.add) and all(type(arg) is Ref for arg in step.args)
