"""Lets a traced layer be its own activation checkpoint, in the place of the one that transformers gives it."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megawatt.graph.proxy import Proxy
from megawatt.graph.tracer import active_tracer
from megawatt.patch.flat.hidden import plain
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations import collector

_OFFLOADING = re.compile(r"PreTrainedModel\.\w+\.<locals>\.checkpoint_func")


def is_known(function: Any) -> bool:
    """Returns whether a layer's checkpoint function is PyTorch's, with no option that changes what it does."""
    if type(function) is not functools.partial or function.args or function.keywords.keys() - {"use_reentrant"}:
        return False
    return function.func is checkpoint or bool(_OFFLOADING.fullmatch(getattr(function.func, "__qualname__", "")))


class LayerCheckpoint(Proxy):
    """A checkpoint function for a layer that has no hook. Whatever it cannot replay goes to the stock one."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        patch = _patch_behind(function)
        if isinstance(patch, FusedPatch) and args and isinstance(x := args[0], Tensor):
            # The trace of a layer whose forward checkpoints gets here too.
            if not torch.is_grad_enabled() or active_tracer.value is not None:
                return function(*args)
            # A reentrant checkpoint gives no gradient to router logits, nor to its weights if its input has none.
            is_reentrant = self.target.keywords.get("use_reentrant") is not False
            if x.requires_grad or not is_reentrant:
                with self._offloading(x), collector.intercepting() as logits:
                    result = patch.checkpointed(args, function.keywords)  # type: ignore[attr-defined]
                collector.add_router_logits(each.detach() if is_reentrant else each for each in logits)
                if result is not None:
                    return result
        return self.target(function, *map(plain, args))

    def _offloading(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        if self.target.func is checkpoint:
            return contextlib.nullcontext()
        return torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=x.device.type)


def _patch_behind(function: Any) -> Any:
    """Returns the forward of the layer that a checkpoint runs, through its `__call__` or its class's forward."""
    if type(function) is not functools.partial:
        return None
    if getattr(function.func, "__func__", None) is nn.Module.__call__:
        return vars(function.func.__self__).get("forward")  # type: ignore[attr-defined]
    is_forward = function.args and function.func is getattr(type(function.args[0]).forward, "__wrapped__", None)
    return vars(function.args[0]).get("forward") if is_forward else None
