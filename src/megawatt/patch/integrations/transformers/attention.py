"""Attention modules of transformers that take their attention function from its registry."""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from megawatt.graph.filling import SliceFilling
from megawatt.graph.origin import with_inner_code
from megawatt.graph.proxy import target_of
from megawatt.graph.tracer import active_tracer
from megawatt.patch.base import Findings, ForwardPatch, Patch, each_module, has_own_forward, patch_of
from megawatt.patch.bypass import Bypass
from megawatt.patch.flat.batch import active_batch
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.transformers.config import IMPLEMENTATION, ConfigView, register
from megawatt.patch.integrations.transformers.shared_kv import SharedKVPatch, shares_kv
from megawatt.runtime.refusal import Refusal

HELPERS = ("projections", "mask")


class AttentionPatch(Patch):
    """A patch that gives an attention module the view of its config, which the layers of a model share."""

    pattern = "attention"

    def __init__(self, module: nn.Module, view: ConfigView) -> None:
        super().__init__(module)
        self.view = view

    def install(self) -> None:
        super().install()
        register()
        vars(self.module)["config"] = self.view

    def remove(self) -> None:
        super().remove()
        drop_view(self.module)

    def switch(self, on: bool) -> None:
        super().switch(on)
        self.view.switch(on)

    def why_stock(self) -> set[str]:
        why_no_fp8 = self.attention_precision and "its attention is not in FP8, which is for denoisers"
        return self.fallbacks | set(filter(None, [self.view.why_stock(), why_no_fp8]))


class ProjectionsPatch(FusedPatch):
    """A patch that traces an attention module, which may put its keys together in an empty tensor."""

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        if (tracer := active_tracer.value) is None:
            return super().monitored(*args, **kwargs)
        with SliceFilling(tracer):
            return super().monitored(*args, **kwargs)


class MaskPatch(ForwardPatch):
    """A patch that gives the view of the config to a model that makes masks, for the length of its forward."""

    pattern = "mask"

    def __init__(self, module: nn.Module, view: ConfigView) -> None:
        super().__init__(module)
        self.view, self.bypass = view, Bypass(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A model of text and images hands its language model dense masks, which a flat batch cannot use.
        masks = None if torch.compiler.is_compiling() else kwargs.get("attention_mask")
        if type(masks) is dict and active_batch.value is not None and self.view.implementation() == IMPLEMENTATION:
            from megawatt.patch.integrations.transformers.mask import with_spans

            is_eager = self.view.target._attn_implementation == "eager"
            kwargs["attention_mask"] = {kind: with_spans(mask, is_eager) for kind, mask in masks.items()}
        return self.bypass.run(self.monitored, args, kwargs)

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        own, view = vars(self.module), self.view
        if own["config"] is view.target:
            own["config"] = view
        try:
            return self.stock(*args, **kwargs)
        finally:
            own["config"] = target_of(own["config"])

    def switch(self, on: bool) -> None:
        """Does nothing: the view is switched with the attention modules, whose masks must go on matching them."""

    def remove(self) -> None:
        super().remove()
        self.enabled = False
        drop_view(self.module)


def find(root: nn.Module) -> Findings:
    holders = _holders_in(root)
    views: dict[int, ConfigView | str] = {
        id(x.config.target): x.config for x in holders if type(x.config) is ConfigView
    }

    def match(module: Any) -> Patch | None:
        names = _names_in(type(module))
        if "config" not in vars(module) or "ALL_ATTENTION_FUNCTIONS" not in names:
            if _attends_by_itself(type(module), names):
                raise Refusal("it computes attention itself, and not through the registry of transformers")
            return None
        config = target_of(module.config)
        if id(config) not in views:
            sharing = [holder for holder in holders if target_of(holder.config) is config]
            files = {file for holder in sharing if (file := _file_of_eager(type(holder)))}
            attending = (holder for holder in sharing if _uses_registry(type(holder)))
            has_sinks = all(getattr(holder, "sinks", None) is not None for holder in attending)
            views[id(config)] = _why_not(config, sharing) or ConfigView(config, files, has_sinks)
        if isinstance(view := views[id(config)], str):
            raise Refusal(view)
        return AttentionPatch(module, view)

    return each_module(root, "attention", match)


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    """Yields what the attention and rope patches need: a trace of each of their modules, and our masks."""
    views = {}
    for module in root.modules():
        if isinstance(patch := patch_of(module, "attention"), AttentionPatch):
            views[id(patch.view.target)] = patch.view
        if (isinstance(patch, AttentionPatch) or patch_of(module, "rope")) and not has_own_forward(module):
            yield (SharedKVPatch if shares_kv(module) else ProjectionsPatch)(module, "projections")
    for holder in _holders_in(root):
        makes_masks = any(name.startswith("create_") and name.endswith("_mask") for name in _names_in(type(holder)))
        if makes_masks and id(holder.config) in views:
            yield MaskPatch(holder, views[id(holder.config)])


def drop_view(module: nn.Module) -> None:
    """Gives a module its config back, also one that was built from another's view and has no patch."""
    if type(config := vars(module).get("config")) is ConfigView:
        vars(module)["config"] = config.target


def runs_our_attention(model: nn.Module) -> bool:
    configs = [x.config for x in _holders_in(model) if _uses_registry(type(x))]
    return bool(configs) and all(type(x) is ConfigView and x.implementation() == IMPLEMENTATION for x in configs)


def _holders_in(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if hasattr(vars(module).get("config"), "_attn_implementation")]


def _names_in(kind: type) -> set[str]:
    return {name for code in _code_of(kind) for name in code.co_names}


def _uses_registry(kind: type) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in(kind)


def _file_of_eager(kind: type) -> str | None:
    bases = (base for base in kind.__mro__ if "eager_attention_forward" in vars(inspect.getmodule(base) or base))
    return next((base.__module__ for base in bases if _uses_registry(base)), None)


def _attends_by_itself(kind: type, names: set[str]) -> bool:
    """Returns whether a class seems to compute attention without the registry. Only `explain` depends on it."""
    if not kind.__module__.startswith("transformers") or issubclass(kind, nn.MultiheadAttention):
        return False
    return "Attention" in kind.__name__ and bool(names & {"softmax", "Softmax", "scaled_dot_product_attention"})


def _why_not(config: Any, holders: list[nn.Module]) -> str | None:
    """Returns why our attention and mask cannot replace SDPA's: the model lacks SDPA, or treats it specially."""
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"it already uses {config._attn_implementation}"
    models = [holder for holder in holders if hasattr(holder, "_supports_sdpa")]
    strings = _strings_of(holders)
    # A softcap or sinks are enough for a model to turn SDPA down, and are no obstacle to us.
    beyond_sdpa = hasattr(config, "attn_logit_softcapping") or "s_aux" in strings
    flag = "_supports_flash_attn" if beyond_sdpa else "_supports_sdpa"
    if not models or not all(model._supports_sdpa or getattr(model, flag) for model in models):
        return "its model does not support SDPA, so its attention may be more than softmax(q kᵀ) v"
    # The model itself is told its stock name, and gets masks that equal SDPA's.
    if "sdpa" in _strings_of(holder for holder in holders if holder not in models):
        return "its model has code of its own for SDPA"
    if strings & {"indices", "block_indices"} and any(hasattr(holder, "indexer") for holder in holders):
        return "its model picks the keys for each query by an index"
    return None


def _strings_of(modules: Iterable[nn.Module]) -> set[str]:
    return {x for kind in set(map(type, modules)) for code in _code_of(kind) for x in _strings_in(code.co_consts)}


def _strings_in(constants: Iterable[Any]) -> Iterator[str]:
    """Yields the strings, also those in a tuple or a set."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)


def _code_of(kind: type) -> Iterator[types.CodeType]:
    """Yields the code of the methods that a model's own file defines, and of the functions within them."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch.") or base.__module__ in ("builtins", "transformers.modeling_utils"):
            return
        for member in vars(base).values():
            if inspect.isfunction(member) and hasattr(inner := inspect.unwrap(member), "__code__"):
                yield from with_inner_code(inner.__code__)
