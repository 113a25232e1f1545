"""The hooks and wrappers that other libraries leave on modules."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from megawatt.graph.origin import closure_of, is_library_hook, origin_of
from megawatt.graph.proxy import Proxy
from megawatt.patch.integrations.collector import name_collected_by

CHECKPOINT = "_gradient_checkpointing_func"


def forward_slot(module: nn.Module) -> tuple[dict[str, Any], str]:
    """Returns the dict and the key that hold the forward which the hooks of accelerate and diffusers end in.

    accelerate's calls `_old_forward`. Each of diffusers' has an object with the `forward` that it calls, unless that is
    the hook's own, which then calls the `original_forward`.
    """
    own: Any = vars(module)
    name = "_old_forward" if "_old_forward" in own and "_hf_hook" in own else "forward"
    while is_library_hook(forward := own.get(name)) and "function_reference" in closure_of(forward.func):
        own = vars(closure_of(forward.func)["function_reference"])
        name = "original_forward" if _is_new_forward(own["forward"]) else "forward"
    return own, name


def _is_new_forward(forward: Any) -> bool:
    return type(forward) is functools.partial and hasattr(getattr(forward.func, "__self__", None), "fn_ref")


class Slot(NamedTuple):
    owner: Any
    name: str


def forwards_within_parallelism(module: nn.Module) -> list[Slot]:
    """Returns the places from which transformers' wrapper of a sharded module calls the class's forward.

    Those are the wrapper's closure, and the objects in it that dispatch tokens to the experts.
    """
    wrapper: Any = vars(module).get("forward")
    if not _is_of_parallelism(wrapper):
        return []
    forward, found = type(module).forward.__get__(module), []
    slots = [Slot(cell, "cell_contents") for cell in getattr(wrapper, "__closure__", None) or ()]
    for slot in slots:
        if inspect.ismethod(value := getattr(*slot)) and value == forward:
            found.append(slot)
        elif _is_of_parallelism(type(value)) and not any(value is owner for owner, _ in slots):
            slots += [Slot(value, name) for name in getattr(value, "__dict__", ())]
    return found


def _is_of_parallelism(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.distributed.")


def is_offloaded(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def is_group_offloaded(module: nn.Module) -> bool:
    return any(kind.__name__ == "GroupOffloadingHook" for kind in kinds_of_hooks(module))


def has_mixed_precision_wrapper(module: nn.Module) -> bool:
    """Returns whether accelerate has wrapped the forward, which only turns on autocast and casts the results."""
    return "_original_forward" in vars(module)


def checkpoints_in_forward(module: nn.Module) -> bool:
    """Returns whether the class's forward begins a checkpoint. Before transformers 5.27, its `__call__` does."""
    if not (vars(module).get("gradient_checkpointing") and module.training and torch.is_grad_enabled()):
        return False
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_name == "forward_with_checkpointing" and CHECKPOINT in vars(module)


def has_our_checkpoint(module: nn.Module) -> bool:
    return isinstance(vars(module)[CHECKPOINT], Proxy)


def checkpointing_around(forward: Callable[..., Any], module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Makes the checkpoint that a class's forward begins run `forward`, in the place of the class's own code."""

    def inside(*args: Any, **kwargs: Any) -> Any:
        with with_attribute(module, "gradient_checkpointing", False):
            return forward(*args, **kwargs)

    def checkpoint(function: functools.partial[Any], *args: Any) -> Any:
        with with_attribute(module, CHECKPOINT, target):
            return target(functools.partial(inside, **function.keywords), *args)

    target = vars(module)[CHECKPOINT]
    return with_attribute(module, CHECKPOINT, checkpoint)


@contextlib.contextmanager
def with_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before, vars(module)[name] = vars(module)[name], value
    try:
        yield
    finally:
        vars(module)[name] = before


def library_name_of(function: Any) -> str:
    """Returns the name under which a library defined a function, whatever that wraps; or "" if none did."""
    is_library = (
        type(function) is types.FunctionType and origin_of(function.__code__, function.__globals__) == "library"
    )
    return function.__code__.co_qualname if is_library else ""


def is_input_grad_hook(hook: Any) -> bool:
    """Returns whether this is the hook of transformers or PEFT that makes an embedding's output require a gradient."""
    return library_name_of(hook).removesuffix("s").endswith(".<locals>.make_inputs_require_grad")


def is_decompression(hook: Any) -> bool:
    """Returns whether this is the hook by which compressed-tensors expands a model's weights. It changes no result."""
    return _is_of_compressed_tensors(hook, "ct_decompress_hook")


def is_compressed_forward(module: nn.Module, forward: Any) -> bool:
    """Returns whether this is the forward that compressed-tensors gives a linear layer of a quantised checkpoint."""
    is_own = getattr(forward, "__self__", None) is module and type(module).forward is nn.Linear.forward
    is_loaded = vars(module).get("quantization_status") in ("compressed", "decompressed")
    return is_own and is_loaded and _is_of_compressed_tensors(getattr(forward, "__func__", None), "quantized_forward")


def _is_of_compressed_tensors(function: Any, name: str) -> bool:
    if not isinstance(function, types.FunctionType) or function.__code__.co_name != name:
        return False
    return str(function.__globals__.get("__name__")).startswith("compressed_tensors.")


def has_diffusers_hooks(module: nn.Module) -> bool:
    """Returns whether the module has hooks of diffusers. A pipeline's cache_context leaves an empty registry."""
    return bool(getattr(vars(module).get("_diffusers_hook"), "hooks", None))


def library_hooks_of(module: nn.Module) -> list[Any]:
    """Returns the module's own hooks of diffusers and of accelerate."""
    found, own = list(getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()), vars(module).get("_hf_hook")
    return found if own is None else [*found, *getattr(own, "hooks", [own])]


def kinds_of_hooks(module: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, library_hooks_of(module)))


def hooks_see_output(module: nn.Module) -> bool:
    """Returns whether the module has a forward hook other than those that shard it or collect its outputs."""
    return not all(name_collected_by(hook) or is_sharding(hook) for hook in module._forward_hooks.values())


def is_sharding(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")
