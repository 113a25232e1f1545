"""The modules of diffusion models that are worth recording. What is fused in one follows from what it then does."""

import inspect
from collections.abc import Container, Iterable, Iterator

from torch import nn

from megawatt.patch.base import Findings, Patch, Refusal, has_own_forward, patch_of
from megawatt.patch.diffusion.graph import GraphPatch
from megawatt.patch.diffusion.recorded import (
    FeedForwardPatch,
    ProcessorPatch,
    RecordedPatch,
    ResnetPatch,
    TransformerPatch,
)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def find(root: nn.Module, chosen: Container[str], others: Iterable[Patch | Refusal]) -> Findings:
    """Also passes on the `others` that are not about the same thing."""
    kinds = {module: [kind] for module in root.modules() if (kind := _block_kind(module))}
    for module in _denoisers(root):
        kinds.setdefault(module, []).append(GraphPatch)
    ours = {part for module in kinds if is_diffusers(module) for part in module.modules()}
    # Their callers take any layout.
    inner = {part for module in kinds if _takes_any_layout(module) for part in list(module.modules())[1:]}
    for finding in others:
        if finding.module not in ours or (isinstance(finding, Patch) and finding.pattern == "norm"):
            yield finding
    for module, found in kinds.items():
        for kind in found:
            if kind.pattern in chosen and patch_of(module, kind.pattern) is None:
                if has_own_forward(module):
                    yield Refusal(module, kind.pattern, "its forward has been replaced")
                else:
                    yield kind(module, keeps_layout=module not in inner, moves_weights=_takes_any_layout(module))


def is_diffusers(module: nn.Module, name: str | None = None) -> bool:
    return any(
        kind.__module__.startswith("diffusers.") and name in (None, kind.__name__) for kind in type(module).__mro__
    )


def _denoisers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    if is_diffusers(module, "ModelMixin") and "timestep" in inspect.signature(type(module).forward).parameters:
        yield module
    else:
        yield from dict.fromkeys(found for child in module.children() for found in _denoisers(child))


def _block_kind(module: nn.Module) -> type[RecordedPatch] | None:
    if type(module).forward is nn.Module.forward:
        return None
    children = list(module.children())
    has_groups = any(isinstance(child, nn.GroupNorm) for child in children)
    if is_diffusers(module):
        if _has_processor(module):
            return ProcessorPatch
        if is_diffusers(module, "FeedForward"):
            return FeedForwardPatch
        if any(map(_has_processor, children)) or (has_groups and hasattr(module, "transformer_blocks")):
            return TransformerPatch
    if not has_groups or not any(isinstance(part, _CONVOLUTIONS) for part in module.modules()):
        return None
    # Other patterns do more for these than a recording would.
    rivals = (
        type(part).__module__.startswith(("megawatt.", "torch.nn.modules.transformer")) for part in module.modules()
    )
    attends = any(isinstance(part, nn.MultiheadAttention) or "config" in vars(part) for part in module.modules())
    return None if any(rivals) or attends else ResnetPatch


def _has_processor(module: nn.Module) -> bool:
    return hasattr(module, "set_processor") and hasattr(module, "processor")


def _takes_any_layout(module: nn.Module) -> bool:
    """A user's own code may take a view that only a contiguous tensor has."""
    libraries = {type(part).__module__.partition(".")[0] for part in module.modules()}
    return "diffusers" in libraries and libraries <= {"diffusers", "torch", "peft"}
