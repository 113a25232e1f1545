"""Attention modules of transformers that take their attention function from its registry, and those of torch.nn."""

import copy
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from megawatt.patch.base import Findings, Mismatch, Patch, each_module, patch_of
from megawatt.patch.patterns import multihead

IMPLEMENTATION = "megawatt"


class AttentionPatch(Patch):
    """Points the module's config at our function. The layers of a model share one config."""

    pattern = "attention"

    def __init__(self, module: Any, stock_name: str, copies: "_ConfigCopies") -> None:
        super().__init__(module)
        self.stock_name = stock_name
        self.copies: _ConfigCopies | None = copies

    def install(self) -> None:
        super().install()
        if self.copies is not None:
            self.copies.make()
        self.copies = None
        self.switch(True)

    def remove(self) -> None:
        super().remove()
        self._rename(self.stock_name)

    def switch(self, on: bool) -> None:
        super().switch(on)
        if on:
            _register()
        # transformers' SDPA function drops a softcap, so only its eager one is such a model's true self.
        capped = getattr(self.module.config, "attn_logit_softcapping", None) is not None
        self._rename(IMPLEMENTATION if on else "eager" if capped else self.stock_name)

    def why_stock(self) -> set[str]:
        """Whisper's generate switches to eager for good, when it is asked for the times of tokens."""
        config: Any = self.module.config
        name = config._attn_implementation
        return self.fallbacks | (set() if name == IMPLEMENTATION else {f"its model has since been switched to {name}"})

    def _rename(self, name: str) -> None:
        config: Any = self.module.config
        if config._attn_implementation in (IMPLEMENTATION, "eager", "sdpa"):
            config._attn_implementation_internal = name  # the public setter would reach into sub-configs

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()
        vars(self).update(state)


class _ConfigCopies:
    """Models built from one config share it, so this one gets its own before it is changed."""

    def __init__(self, root: nn.Module) -> None:
        self.holders = [
            module for module in root.modules() if hasattr(vars(module).get("config"), "_attn_implementation")
        ]

    def make(self) -> None:
        memo: dict[int, Any] = {}
        originals = [holder.config for holder in self.holders]
        for holder, config in zip(self.holders, originals, strict=True):
            vars(holder)["config"] = copy.deepcopy(config, memo)
        self.holders = []


def find(root: nn.Module) -> Findings:
    copies = _ConfigCopies(root)
    holders = list(copies.holders)
    verdicts: dict[int, str | None] = {}

    def match(module: Any) -> Patch | None:
        names = {name for code in _code_of(type(module)) for name in code.co_names}
        if "config" not in vars(module) or "ALL_ATTENTION_FUNCTIONS" not in names:
            if _attends_by_itself(type(module), names):
                raise Mismatch("it computes attention itself, and not through the registry of transformers")
            return None
        config = module.config
        if id(config) not in verdicts:
            verdicts[id(config)] = _why_not(config, [holder for holder in holders if holder.config is config])
        if (reason := verdicts[id(config)]) is not None:
            raise Mismatch(reason)
        name = config._attn_implementation
        if name == IMPLEMENTATION:  # the config came from an optimized model
            twin = next((patch for holder in holders if (patch := patch_of(holder, "attention"))), None)
            name = twin.stock_name if isinstance(twin, AttentionPatch) else "sdpa"
        return AttentionPatch(module, name, copies)

    yield from each_module(root, "attention", match)
    yield from multihead.find(root)


def _attends_by_itself(kind: type, names: set[str]) -> bool:
    """Decides only what `explain` lists."""
    if not kind.__module__.startswith("transformers") or issubclass(kind, nn.MultiheadAttention):
        return False
    return "Attention" in kind.__name__ and bool(names & {"softmax", "Softmax", "scaled_dot_product_attention"})


def _why_not(config: Any, holders: list[nn.Module]) -> str | None:
    """Our function and our mask stand in for SDPA's, so the model must take those and treat them no differently."""
    if config._attn_implementation not in ("eager", "sdpa", IMPLEMENTATION):
        return f"it already uses {config._attn_implementation}"
    models = [holder for holder in holders if hasattr(holder, "_supports_sdpa")]
    words = {word for kind in set(map(type, holders)) for code in _code_of(kind) for word in _words_in(code.co_consts)}
    # A softcap or sinks are enough for a model to turn SDPA down, and are no obstacle to us.
    beyond_sdpa = hasattr(config, "attn_logit_softcapping") or "s_aux" in words
    flag = "_supports_flash_attn" if beyond_sdpa else "_supports_sdpa"
    if not models or not all(model._supports_sdpa or getattr(model, flag) for model in models):
        return "its model does not support SDPA, so its attention may be more than softmax(q kᵀ) v"
    if "sdpa" in words:
        return "its model has code of its own for SDPA"
    if words & {"indices", "block_indices"} and any(hasattr(holder, "indexer") for holder in holders):
        return "its model picks the keys for each query by an index"
    return None


def _words_in(constants: Iterable[Any]) -> Iterator[str]:
    """Also those of a test for one of several, of a call's keywords, and of an inner function."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset | types.CodeType):
            yield from _words_in(constant.co_consts if isinstance(constant, types.CodeType) else constant)


def _code_of(kind: type) -> Iterator[types.CodeType]:
    """The methods that a model's own file defines."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch.") or base.__module__ in ("builtins", "transformers.modeling_utils"):
            return
        for member in vars(base).values():
            if inspect.isfunction(member) and hasattr(inner := inspect.unwrap(member), "__code__"):
                yield inner.__code__


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    from megawatt.patch.hf_attention import attend
    from megawatt.patch.hf_mask import describe_mask

    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
