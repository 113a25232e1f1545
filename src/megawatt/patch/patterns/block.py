"""A residual sum that goes straight into a norm, and what else can be fused in the module that has one."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from megawatt.patch.base import (
    Findings,
    Mismatch,
    Patch,
    can_bypass,
    each_module,
    is_plain,
    patch_of,
    require_class_forward,
)
from megawatt.patch.patterns import encoder_layer, mlp
from megawatt.patch.patterns.norm import Norm, looks_like_norm
from megawatt.patch.patterns.projections import is_adapted
from megawatt.patch.replay import Choice, ReplayPatch, dropout_rate, followed, unchanged
from megawatt.patch.trace import Fusion, Program, part, required_arguments


class NothingToFuse(Mismatch):
    pass


class BlockPatch(ReplayPatch):
    """Follows its simple children's forwards too, since an MLP and the sum after it may lie in different modules."""

    pattern = "block"

    def __init__(self, module: nn.Module) -> None:
        self.simple = dict(_simple_children(module))
        super().__init__(module)

    def inlined(self) -> tuple[str, ...]:
        children = self.module._modules
        return tuple(
            name
            for name, (child, is_mlp) in self.simple.items()
            if children.get(name) is child and can_bypass(child) and (not is_mlp or patch_of(child, "mlp"))
        )

    def owners(self) -> Iterator[nn.Module]:
        yield self.module
        yield from (child for child, is_mlp in self.simple.values() if not is_mlp)
        yield from (child for child in self.module.children() if "Attention" in type(child).__name__)

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        sums, forks = [], []
        for index, step in enumerate(program.steps):
            source = step.sole_input()
            if (
                step.kind != "child"
                or step.kwargs
                or source is None
                or not looks_like_norm(part(self.module, step.target))
            ):
                continue
            others = set(program.users(source)) - {index}
            if source == index - 1 and program.steps[source].is_sum():
                # The sum can be freed if nothing else reads it, and if the caller cannot write into the output.
                invertible = not others and -1 not in program.users(index)
                sums.append(list(_add_norms(self, program, index, invertible)))
            elif others and all(other > index and program.steps[other].is_sum() for other in others):
                forks.append([_fork_norm(self, program, index, source)])
        if not sums:
            raise NothingToFuse("no residual sum goes straight into a norm")
        taken = [index for choices in sums for index in choices[0].fusion.steps]
        return sums + forks + mlp.mlp_places(self, program, taken)


def find(root: nn.Module) -> Findings:
    return each_module(root, "block", _match)


def _match(module: nn.Module) -> Patch | None:
    if (patch := encoder_layer.match(module)) is not None:
        return patch
    children = list(module.children())
    branches = sum(bool(child._modules) and not isinstance(child, nn.ModuleList) for child in children)
    if len(children) < 2 or any(isinstance(child, nn.ModuleList) for child in children):
        return None
    has_norm = any(map(looks_like_norm, children))
    if not has_norm and not any(any(map(looks_like_norm, child.children())) for child in children):
        return None
    try:
        require_class_forward(module)
        patch = BlockPatch(module)
    except Mismatch as mismatch:
        # Attention with a norm on its heads has no branches, and is not a block that was left alone.
        if branches < 2 or not has_norm or isinstance(mismatch, NothingToFuse):
            return None
        raise
    # A child with the norm is a block by itself. Its parent adds only an MLP that spans two children.
    return patch if has_norm or len(patch.simple) > 1 else None


def _simple_children(module: nn.Module) -> Iterator[tuple[str, tuple[nn.Module, bool]]]:
    """Those that only call a few layers, each with whether it is the mlp pattern's."""
    for name, child in module.named_children():
        flat = all(not layer._modules or is_adapted(layer) for layer in child.children())
        if child._modules and flat and not child._parameters and not is_adapted(child):
            try:
                require_class_forward(child)
                followed(child, [...] * len(required_arguments(child)), {})
                yield name, (child, mlp.match(child) is not None)
            except Mismatch:
                continue


def _add_norms(patch: Patch, program: Program, index: int, invertible: bool) -> Iterator[Choice]:
    """With a dropout before the sum first."""
    module = patch.module
    norm, terms = Norm(part(module, program.steps[index].target)), [ref.index for ref in program.steps[index - 1].args]

    def choice(branch: int, residual: int, dropout: int | None) -> Choice:
        def run(module: nn.Module, values: list[Any]) -> bool:
            a, b = values[branch], values[residual]
            if not (norm.takes(a) and is_plain(b) and a.shape == b.shape and a.device == b.device):
                return False
            rate = 0.0 if dropout is None else dropout_rate(module, program.steps[dropout])
            values[index], values[index - 1] = norm(
                a, b, dropout=rate or 0.0, invertible=invertible, remade=True, precision=patch.precision
            )
            return True

        steps = (index - 1, index) if dropout is None else (dropout, index - 1, index)
        return Choice(Fusion(steps, run), unchanged(module, program, *steps))

    for dropped, residual in (terms, terms[::-1]):
        step = program.steps[dropped]
        if dropout_rate(module, step) is not None and program.sole_user(dropped) and dropped != residual:
            yield choice(step.args[0].index, residual, dropped)
            break
    yield choice(terms[0], terms[1], None)


def _fork_norm(patch: Patch, program: Program, index: int, source: int) -> Choice:
    """Its backward adds the residual's gradient in passing."""
    module = patch.module
    norm = Norm(part(module, program.steps[index].target))

    def run(_: nn.Module, values: list[Any]) -> bool:
        if takes := norm.takes(values[source]):
            values[index], values[source] = norm(values[source], fork=True, remade=True, precision=patch.precision)
        return takes

    return Choice(Fusion((index,), run), unchanged(module, program, index))
