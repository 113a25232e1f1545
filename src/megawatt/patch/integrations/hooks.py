"""The hooks and wrappers that other libraries leave on modules."""

import sys
from typing import Any

import torch
from torch import nn

from megawatt.graph.guard import Proxy

CHECKPOINT = "_gradient_checkpointing_func"


def forward_slot(module: nn.Module) -> str:
    """Returns the attribute to patch. accelerate's hook lives in `forward`, and calls `_old_forward`."""
    return "_old_forward" if is_offloaded(module) and "_old_forward" in vars(module) else "forward"


def is_offloaded(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def has_mixed_precision_wrapper(module: nn.Module) -> bool:
    """Returns whether accelerate has wrapped the forward, which only turns on autocast and casts the results."""
    return "_original_forward" in vars(module)


def calls_our_checkpoint(module: nn.Module) -> bool:
    """Returns whether the class's forward will call our checkpoint function. Before 5.27, its `__call__` does that."""
    own = vars(module)
    if not (isinstance(own.get(CHECKPOINT), Proxy) and own.get("gradient_checkpointing") and torch.is_grad_enabled()):
        return False
    code = getattr(type(module).forward, "__code__", None)
    return module.training and code is not None and code.co_name == "forward_with_checkpointing"


def has_diffusers_hooks(module: nn.Module) -> bool:
    """Returns whether the module has hooks of diffusers. A pipeline's cache_context leaves an empty registry."""
    return bool(getattr(vars(module).get("_diffusers_hook"), "hooks", None))


def collected_outputs() -> str:
    """Returns the names of the outputs, such as attentions, that transformers is collecting through hooks right now."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return sys.intern(" ".join((capturing and capturing._active_collector.get()) or ()))


def is_idle(hook: Any) -> bool:
    """Returns whether a hook is one that transformers left behind, for an output that it is not collecting now."""
    if not _is_collector(hook):
        return False
    return hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents not in collected_outputs().split()


def hooks_see_output(module: nn.Module) -> bool:
    """Returns whether the module has a forward hook other than those that shard it or collect its outputs."""
    return not all(_is_collector(hook) or is_sharding(hook) for hook in module._forward_hooks.values())


def is_sharding(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")


def _is_collector(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
