"""Tracks the calls within which all patches run the stock code, since one further out has fallen back to it."""

from typing import Any

import torch

from megawatt.runtime import private
from megawatt.runtime.settings import ThreadSetting

EVERYWHERE = object()
# None, EVERYWHERE, or the checkpoint that it holds in.
stock_scope = ThreadSetting[Any](None)


def scope_of_a_fallback(training: bool) -> Any:
    """Returns a scope that ends at the next checkpoint, whose recomputation will not come through the fallback."""
    return current_checkpoint() if training or torch.is_grad_enabled() else EVERYWHERE


def runs_stock() -> bool:
    return (scope := stock_scope.value) is not None and (scope is EVERYWHERE or scope == current_checkpoint())


def current_checkpoint() -> tuple[Any, bool]:
    """Returns a value that changes on entering a checkpoint, reentrant or not."""
    return private.pack_hook(), private.forward_grad_is_enabled()
