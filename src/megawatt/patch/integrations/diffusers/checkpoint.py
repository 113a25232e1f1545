"""Lets a denoiser's traced blocks be their own activation checkpoints, in the place of the one that diffusers gives."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.proxy import Proxy
from megawatt.patch.base import why_not_bypassed
from megawatt.patch.integrations import hooks
from megawatt.patch.integrations.diffusers.part import PartPatch
from megawatt.runtime.modes import checkpointing, may_be_reentrant

_DEFAULT = "ModelMixin.enable_gradient_checkpointing.<locals>._gradient_checkpointing_func"


def checkpoints_blocks(denoiser: nn.Module) -> bool:
    """Returns whether this call checkpoints with diffusers' own function, and under no checkpoint further out."""
    own = vars(denoiser)
    if not (own.get("gradient_checkpointing") and torch.is_grad_enabled()) or checkpointing() or may_be_reentrant(True):
        return False
    return hooks.library_name_of(own.get(hooks.CHECKPOINT)) == _DEFAULT


def own_checkpoints(denoiser: nn.Module) -> contextlib.AbstractContextManager[None]:
    return hooks.with_attribute(denoiser, hooks.CHECKPOINT, _BlockCheckpoint(vars(denoiser)[hooks.CHECKPOINT]))


class _BlockCheckpoint(Proxy):
    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target

    def __call__(self, block: Any, *args: Any) -> Any:
        patch, result = getattr(block, "forward", None), None
        if type(patch) is PartPatch and patch.module is block and patch.pattern == "block":
            is_plain = args and isinstance(args[0], Tensor) and torch.is_grad_enabled() and _only_runs_forward(block)
            result = patch.checkpointed(args, {}) if is_plain else None
        return self.target(block, *args) if result is None else result


def _only_runs_forward(block: nn.Module) -> bool:
    return type(block).__call__ is nn.Module.__call__ and why_not_bypassed(block) is None
