"""What trainers leave on a language model: wrappers of its forward, hooks on its embedding, and checkpointing.

These functions are library code with no side effect, so a trace of the whole model may replay them.
"""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator

import torch
from torch import nn

from megawatt.graph.guard import HOOKS
from megawatt.graph.origin import closure_of
from megawatt.patch.base import ForwardPatch, stock_forward_of, why_not_bypassed
from megawatt.patch.integrations.hooks import is_input_grad_hook, is_offloaded, library_name_of
from megawatt.runtime.private import has_global_hooks

_AUTOCAST = "autocast_decorator.<locals>.decorate_autocast"
_TO_FP32 = "convert_outputs_to_fp32.<locals>.forward"
TRL_FUSED_FORWARD = "add_fused_lm_head.<locals>._fused_forward"
# By the name of a wrapper of the model's forward: the variable in its closure that holds what it calls.
_INNER = {_AUTOCAST: "func", _TO_FP32: "model_forward", TRL_FUSED_FORWARD: "original_forward"}
# What TRL's `cast_lm_head_to_fp32` puts on the head, and on an embedding that is tied to it.
_FP32_HEAD, _FP32_EMBEDDING = ".<locals>.cast_forward_to_fp32", ".<locals>.cast_outputs_to_original_dtype"


def wrappers_of(model: nn.Module) -> list[types.FunctionType] | None:
    """Returns the trainers' wrappers of the model's forward, the outermost first; or None if it has any other."""
    forward, found = stock_forward_of(model), []
    while forward is not None:
        if isinstance(forward, ForwardPatch) and forward.module is model:
            forward = forward.previous
        elif type(forward) is functools.partial and forward.func is ForwardPatch._call_on:
            forward = forward.args[0]
        elif type(forward) is types.MethodType and forward.__self__ is model:
            forward = forward.__func__
        elif (name := library_name_of(forward)) in _INNER:
            found.append(forward)
            forward = closure_of(forward)[_INNER[name]]
            forward = forward.model_forward if name == _TO_FP32 else forward
        else:
            # Accelerate's unwrapping also takes off the decorators of the class's forward.
            is_given = functools.partial(operator.is_, forward)
            return found if is_given(inspect.unwrap(type(model).forward, stop=is_given)) else None
    return found


def autocast_of(model: nn.Module) -> tuple[str, torch.dtype, bool] | None:
    """Returns the device type, the dtype and the switch of the autocast in which a wrapper runs the forward."""
    wrappers = (each for each in reversed(wrappers_of(model) or ()) if library_name_of(each) == _AUTOCAST)
    inner = next((closure_of(each)["autocast_instance"] for each in wrappers), None)
    return inner and (inner.device, inner.fast_dtype, inner._enabled)


def is_being_trained(model: nn.Module) -> bool:
    return model.training and any(x.requires_grad for x in model.parameters())


@torch.no_grad()
def why_decoding_must_call(model: nn.Module) -> str | None:
    """Returns the reason if the model or a part has a hook or a wrapper that must run for each token."""
    for path, module in model.named_modules():
        state = why_not_bypassed(module)
        if state == "wrapped" and (_has_fp32_forward(module) if path else wrappers_of(module) is not None):
            continue
        if state is not None and not (state == "hooked" and _has_only_embedding_hooks(module)):
            return f"{f'its part {path}' if path else 'it'} is {state}"
    return None


@contextlib.contextmanager
def without_checkpointing(modules: list[nn.Module]) -> Iterator[None]:
    """Turns checkpointing off for a while. Before transformers 5.27 it drops the cache, even with no gradients."""
    switched = [own for own in map(vars, modules) if own.get("gradient_checkpointing") is True]
    for own in switched:
        own["gradient_checkpointing"] = False
    try:
        yield
    finally:
        for own in switched:
            own["gradient_checkpointing"] = True


def _has_fp32_forward(module: nn.Module) -> bool:
    return library_name_of(stock_forward_of(module)).endswith(_FP32_HEAD)


def _has_only_embedding_hooks(module: nn.Module) -> bool:
    after, *others = (vars(module)[name] for name in HOOKS)
    casts = [hook for hook in after.values() if not is_input_grad_hook(hook)]
    if not casts or any(others) or has_global_hooks() or is_offloaded(module) or stock_forward_of(module):
        return False
    return all(library_name_of(hook).endswith(_FP32_EMBEDDING) for hook in casts)
