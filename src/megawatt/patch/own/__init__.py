"""The pattern for a model that the user wrote, whose functions reach the rules wherever its modules divide them."""

from collections.abc import Container, Iterable, Iterator

from torch import nn

from megawatt.graph.origin import is_library
from megawatt.patch.base import Findings, ForwardPatch, Patch, Skipped, has_own_forward, peek_record
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.layers import is_of_a_model_library
from megawatt.patch.own.functions import FunctionsPatch
from megawatt.patch.own.sizes import matrices_of, vocabulary_of
from megawatt.patch.own.traced import OwnPatch

PATTERN = "own"
# Their patches do more for them than a trace would.
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def find(root: nn.Module, chosen: Container[str], others: Iterable[Patch | Skipped]) -> Findings:
    """Yields the findings for the user's modules, and those of `others` that they do not replace."""
    others = list(others)
    found = {} if PATTERN not in chosen else {patch.module: patch for patch in _Finder(chosen, others).visit(root)}
    yield from (each for each in others if not (each.module in found and _is_plain_block(each)))
    yield from found.values()


class _Finder:
    def __init__(self, chosen: Container[str], others: Iterable[Patch | Skipped]) -> None:
        self._chosen, self._patches = chosen, dict[nn.Module, list[Patch]]()
        for patch in (each for each in others if isinstance(each, ForwardPatch)):
            self._patches.setdefault(patch.module, []).append(patch)

    def visit(
        self, module: nn.Module, is_outermost: bool = True, is_stacked: bool = False, in_library: bool = False
    ) -> Iterator[Patch]:
        installed = [x for x in getattr(peek_record(module), "patches", {}).values() if isinstance(x, ForwardPatch)]
        patches = [*self._patches.get(module, ()), *installed]
        if any(patch.pattern == "resnet" for patch in patches):
            return
        in_library |= is_of_a_model_library(module)
        is_free = not installed and all(map(_is_plain_block, patches)) and not has_own_forward(module)
        if is_users := _is_users(module, is_outermost):
            if (
                is_free
                and self._can_trace(module)
                and not (in_library and (patches or is_stacked or _has_stack(module)))
            ):
                is_block = (is_stacked or patches) and "block" in self._chosen
                yield OwnPatch(module, "block" if is_block else PATTERN, is_outermost)
            elif is_free and not patches and _has_head(module):
                yield FunctionsPatch(module)
        for child in module.children():
            is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
            yield from self.visit(child, is_outermost and not (is_users or in_library), is_stack, in_library)

    def _can_trace(self, module: nn.Module) -> bool:
        parts = list(module.modules())
        has_rivals = any(patch.pattern == "resnet" for part in parts for patch in self._patches.get(part, ()))
        return not has_rivals and len(matrices_of(module)) > 1 and not any(map(_has_patches_of_its_own, parts))


def _is_users(module: nn.Module, is_outermost: bool) -> bool:
    """Returns whether the user wrote its forward, or put modules of their own in a row as the whole model."""
    if type(module) is nn.Sequential and is_outermost:
        return any(_is_users(part, False) and matrices_of(part) for part in module.modules())
    return not is_library(type(module).forward)


def _has_patches_of_its_own(part: nn.Module) -> bool:
    is_attention = isinstance(part, nn.MultiheadAttention) and type(part).forward is not nn.MultiheadAttention.forward
    is_ours = type(part).__module__.startswith("megawatt.nn")
    return is_attention or is_ours or isinstance(part, _LAYERS) or is_of_a_model_library(part)


def _has_head(module: nn.Module) -> bool:
    vocabulary = vocabulary_of(module)
    return any(isinstance(child, nn.Linear) and child.out_features in vocabulary for child in module.children())


def _has_stack(module: nn.Module) -> bool:
    return any(isinstance(part, nn.ModuleList) for part in module.modules())


def _is_plain_block(finding: Patch | Skipped) -> bool:
    return type(finding) is FusedPatch and finding.pattern == "block"
