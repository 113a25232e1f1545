"""`optimize`, which installs the patches, and `restore`, which removes them."""

import contextlib
import warnings
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from megawatt.ops.matmul.engines import check_precision
from megawatt.ops.validate import check_choice
from megawatt.patch import own
from megawatt.patch.base import Patch, Skipped, drop_record, patch_of, peek_record, record_of
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations import quantized, sharding
from megawatt.patch.integrations.diffusers import layout
from megawatt.patch.integrations.diffusers import patterns as diffusion
from megawatt.patch.integrations.transformers import (
    attention,
    expert_adapters,
    experts,
    generate,
    loss,
    rope,
    stack,
    walks,
)
from megawatt.patch.integrations.transformers.batching import entry as batching
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.patch.integrations.transformers.head import HeadPatch
from megawatt.patch.integrations.transformers.recurrent import mixer, packing
from megawatt.patch.own.functions import FunctionsPatch
from megawatt.patch.patterns import block, fp8, mlp, multihead, norm

Model = TypeVar("Model")

FINDERS = {
    "norm": [norm.find],
    "rope": [rope.find],
    "attention": [attention.find, multihead.find],
    "mlp": [mlp.find],
    "experts": [experts.find],
    "recurrent": [mixer.find],
    "block": [block.find],
    "loss": [loss.find],
    "generate": [lambda root: generate.find(root, optimize, restore)],
}
_FP8 = ("fp8", "fp8+attention")
PATTERNS = (*FINDERS, own.PATTERN, "resnet", "graph")
# They serve the patterns, and are made anew by each call.
HELPERS = (
    *attention.HELPERS,
    stack.StackPatch.pattern,
    packing.PackingPatch.pattern,
    walks.WalksPatch.pattern,
    batching.BatchingPatch.pattern,
    expert_adapters.NoticeAdaptersPatch.pattern,
    fp8.Fp8Patch.pattern,
    *quantized.HELPERS,
)


def optimize(
    model: Model,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    strict: bool = False,
    precision: str | None = None,
) -> Model:
    """Puts the parts of `model` that it recognises on fused kernels, in place, and returns it.

    `only` and `skip` take one or several pattern names; `skip` also undoes a pattern from an earlier call. With
    `strict`, a recognised part that has to be left alone is an error, and nothing is changed.
    `precision="fp8"` runs the GEMMs of attention, mixers, MLPs and experts in FP8, and `"fp8+attention"` a
    denoiser's attention too; of a pipeline they take only the denoisers. `precision="int8"` has generate read its
    weights in int8. Each call sets it anew.
    """
    skipped = _names("skip", skip or ())
    chosen = [name for name in (PATTERNS if only is None else _names("only", only)) if name not in skipped]
    root = as_module(model)
    check_choice("precision", precision, (None, *_FP8, "int8"))
    if precision in _FP8:
        check_precision("fp8", next((x for x in root.parameters() if x.is_cuda), next(root.parameters(), None)))
    findings = findings_in(root, chosen)
    generators = [patch for patch in (*findings, *patches_of(root)) if patch.pattern == "generate"]
    if precision == "int8" and ("generate" in skipped or not generators):
        raise ValueError("precision='int8' is for generate, and this model has none that megawatt takes")
    refusals = [finding for finding in findings if isinstance(finding, Skipped)]
    if strict and refusals:
        paths = {module: path for path, module in root.named_modules()}
        lines = [f"  {paths[module] or type(module).__name__} ({pattern}): {why}" for module, pattern, why in refusals]
        raise RuntimeError("\n".join([f"strict=True, and {len(lines)} part(s) would be left alone:", *lines[:10]]))

    earlier = {name for patch in patches_of(root, helpers=True) for name in getattr(patch, "patterns", ())}
    for module in root.modules():
        _undo(module, (*HELPERS, *skipped))
    for finding in findings:
        if isinstance(finding, Skipped):
            record_of(finding.module).refusals[finding.pattern] = finding.reason
        else:
            finding.install()
            record_of(finding.module).refusals.pop(finding.pattern, None)
    patches, others = patches_of(root), set() if model is root else diffusion.beside_denoisers(root)
    in_fp8 = set(root.modules()) - others if precision in _FP8 else set()
    with sharding.as_before_sharding(root):
        helpers = [
            *attention.helpers_in(root),
            *stack.helpers_in(root),
            *packing.helpers_in(root),
            *walks.helpers_in(root),
            *batching.helpers_in(patches, Patcher(optimize, restore)),
            *expert_adapters.helpers_in(root),
            *fp8.find([patch for patch in patches if patch.module in in_fp8]),
            *quantized.helpers_in(root, patches),
        ]
    for helper in helpers:
        helper.install()
    for patch in patches_of(root, helpers=True):
        if patch.pattern == "generate":
            patch.precision = precision if precision == "int8" else None
        else:
            patch.precision = "fp8" if patch.module in in_fp8 else None
            patch.attention_precision = patch.precision if precision == "fp8+attention" else None
        if isinstance(patch, FusedPatch | FunctionsPatch):
            patch.set_patterns(frozenset(earlier.union(chosen).difference(skipped)))
        if isinstance(patch, FusedPatch):
            patch.floor.is_rare = patch.module in others
    if root is not model:
        layout.mark_loops(model, True)
    if not patches:
        warnings.warn("megawatt.optimize changed nothing; megawatt.explain(model) says why", stacklevel=2)
    return model


def findings_in(root: nn.Module, patterns: Container[str]) -> list[Patch | Skipped]:
    """Returns what `optimize` would patch and leave, and changes nothing."""
    found = (each for name, finders in FINDERS.items() if name in patterns for find in finders for each in find(root))
    with sharding.as_before_sharding(root):
        return list(own.find(root, patterns, diffusion.find(root, patterns, found)))


def restore(model: Model) -> Model:
    """Undoes `optimize`, and returns the model."""
    modules = list((root := as_module(model)).modules())
    for module in modules:
        _undo(module, (*HELPERS, *PATTERNS))
    for module in modules:
        # A copy of a head, as PEFT makes, has the head's patch and no pattern that owns it.
        _undo(module, (HeadPatch.pattern,))
        drop_record(module)
        attention.drop_view(module)
    if root is not model:
        layout.mark_loops(model, False)
    return model


def as_module(model: Any) -> nn.Module:
    """Returns the model itself, or the networks of a pipeline."""
    if isinstance(model, nn.Module):
        return model
    parts = getattr(model, "components", None)
    if not isinstance(parts, dict):
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}")
    return nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})


def patches_of(root: nn.Module, *, helpers: bool = False) -> list[Patch]:
    names = (*PATTERNS, *HELPERS) if helpers else PATTERNS
    return [patch for module in root.modules() for name in names if (patch := patch_of(module, name)) is not None]


@contextlib.contextmanager
def suspended(root: nn.Module) -> Iterator[None]:
    """Switches all patches off for a while, so that the stock code runs."""
    patches = patches_of(root, helpers=True)
    for patch in patches:
        patch.switch(False)
    try:
        yield
    finally:
        for patch in patches:
            patch.switch(True)


def _undo(module: nn.Module, patterns: Iterable[str]) -> None:
    if (record := peek_record(module)) is not None:
        # The latest first, since it may wrap an earlier one.
        for name in [name for name in reversed(record.patches) if name in patterns]:
            record.patches[name].remove()
        record.refusals = {name: reason for name, reason in record.refusals.items() if name not in patterns}


def _names(argument: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if name not in PATTERNS:
            raise ValueError(f"{argument} must name some of {', '.join(PATTERNS)}, got {name!r}")
    return names
