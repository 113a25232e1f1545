"""The patch of a language model's head, which returns deferred logits while a forward with labels is running."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import ForwardPatch, has_own_forward
from megawatt.patch.flat.hidden import like_plain
from megawatt.patch.integrations import hooks, sharding
from megawatt.patch.integrations.layers import is_compressed
from megawatt.patch.integrations.transformers.label_count import LabelCount
from megawatt.patch.logits import Head
from megawatt.patch.patterns.fp8 import takes
from megawatt.runtime.backend_log import BackendLog


@dataclass
class LossStep:
    patch: "HeadPatch"
    live: LabelCount | None
    ops_before: int | None  # BackendLog.count() at the start, if the loss is so small that it follows the layers
    on_read: Callable[[], None] | None
    head: Head | None = None
    is_fused: bool = False


class _LossState(threading.local):
    step: LossStep | None = None


this_thread = _LossState()


def head_reads_only_labels() -> bool:
    """Returns whether a forward is running whose loss is fused, and whose head shows its input to no hook."""
    return this_thread.step is not None and not this_thread.step.patch.module._forward_pre_hooks


class HeadPatch(ForwardPatch):
    pattern = "head"
    steps = 0  # that are running in any thread. torch.compile can guard on this, and not on a thread's own state.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        step, layer = this_thread.step, self.module
        if (
            step is None
            or step.patch is not self
            or step.head
            or len(args) != 1
            or not takes(layer, like_plain(args[0]))
        ):
            return self.stock(*args, **kwargs)
        if step.ops_before == BackendLog.count():  # every layer fell back to stock code
            return self.stock(*args, **kwargs)
        parameters: Any = layer.weight, layer.bias
        if layer._forward_hooks:  # FSDP's, which frees the weight before the loss needs it
            parameters = (None if x is None else x.clone() for x in parameters)
        # The caller gets the input too, as the last hidden state, and may write into it.
        step.head = Head((args[0].clone(), *parameters), matmul_dtype(args[0]), step.on_read)
        return step.head.logits()

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self.forward) if self.steps else self.stock
        return run(*args, **kwargs)


def why_not_plain(head: nn.Module) -> str | None:
    if is_compressed(head):
        return "the head is quantised"
    if (library := sharding.gatherer_of(head)) is not None:
        return f"{library} frees the head's weight before the loss needs it"
    if type(head).forward is not nn.Linear.forward or has_own_forward(head) or is_parametrized(head):
        return f"the head is not a plain Linear ({type(head).__module__}.{type(head).__name__})"
    found = (*head._forward_hooks.values(), *head._backward_hooks.values(), *head._backward_pre_hooks.values())
    return None if all(map(hooks.is_sharding, found)) else "a hook on the head wants its logits"
