"""The config that attention modules and mask functions see: the model's own, with our name for its attention.

The model's config is left as it is. So whatever reads, saves or switches the attention's name sees stock's, and a
change to the config reaches the model as ever.
"""

import copy
import functools
import sys
import types
from typing import Any

import torch
import torch.nn.functional as F

from megawatt.graph import monitor
from megawatt.graph.origin import Stock, origin_of
from megawatt.graph.proxy import Proxy
from megawatt.patch.stock_scope import runs_stock
from megawatt.runtime import private
from megawatt.runtime.modes import is_transformed

IMPLEMENTATION = "megawatt"


class ConfigView(Proxy):
    """A proxy of a config. `files` names the Python modules whose attention classes use it.

    `has_sinks` says that every one of its attention modules has them.
    """

    def __init__(self, config: Any, files: set[str], has_sinks: bool) -> None:
        vars(self).update(target=config, has_sinks=has_sinks, _files=files, _is_on=True)

    @property
    def _attn_implementation(self) -> str:
        if torch.compiler.is_compiling():
            return self.implementation()
        name: str = monitor.depends_on(self.implementation)
        reader = sys._getframe(1)
        if name == IMPLEMENTATION and not _only_looks_up(reader, stock := self.target._attn_implementation):
            return str(stock)
        return name

    def implementation(self) -> str:
        stock: str = self.target._attn_implementation
        if not self._is_on:
            # transformers' SDPA function drops a softcap, so only its eager one is right for such a model.
            return "eager" if stock == "sdpa" and getattr(self.target, "attn_logit_softcapping", None) else stock
        if torch.compiler.is_compiling():
            is_ours = not private.is_exporting() and F.scaled_dot_product_attention is private.SDPA
            return IMPLEMENTATION if is_ours and stock in ("sdpa", "eager") else stock
        if runs_stock() and not (stock == "sdpa" and vars(self.target).get("attn_logit_softcapping")):
            return stock
        needs_stock = self._why_stock(stock) or (monitor.active_guard.value is None and is_transformed())
        return stock if needs_stock else IMPLEMENTATION

    def why_stock(self) -> str | None:
        return self._why_stock(self.target._attn_implementation)

    def _why_stock(self, stock: str) -> str | None:
        """Returns why the stock attention must run, if it must. Context parallelism, for one, rebinds SDPA."""
        if stock == "sdpa":
            return why_sdpa_is_rebound()
        if stock != "eager":
            return f"its model has since been switched to {stock}"
        return next(filter(None, (_stock_eager(file).why_rebound() for file in self._files)), None)

    def switch(self, on: bool) -> None:
        vars(self)["_is_on"] = on

    def __getattr__(self, name: str) -> Any:
        if name == "target" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.target, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self) if torch.compiler.is_compiling() else type(self.target)

    def __iter__(self) -> Any:
        return iter(self.target)

    def __copy__(self) -> Any:
        return copy.copy(self.target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (ConfigView,), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()
        vars(self).update(state)

    def __repr__(self) -> str:
        return repr(self.target)


def _only_looks_up(reader: types.FrameType, stock: str) -> bool:
    """Returns whether code that reads the attention's name uses it as a key of a registry, and is right with ours.

    The user's code may also branch on the name, or have an eager function of its own.
    """
    code, scope = reader.f_code, reader.f_globals
    if "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return scope.get("__name__") == "transformers.masking_utils" and "ALL_MASK_ATTENTION_FUNCTIONS" in code.co_names
    return (stock == "sdpa" and stock not in code.co_consts) or origin_of(code, scope) == "library"


def why_sdpa_is_rebound() -> str | None:
    return _stock_sdpa().why_rebound()


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    from megawatt.patch.integrations.transformers.attend import attend
    from megawatt.patch.integrations.transformers.mask import describe_mask

    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


@functools.cache
def _stock_sdpa() -> Stock:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return Stock("sdpa_attention_forward", functools.partial(ALL_ATTENTION_FUNCTIONS.__getitem__, "sdpa"))


@functools.cache
def _stock_eager(file: str) -> Stock:
    return Stock.of(sys.modules[file], "eager_attention_forward")
