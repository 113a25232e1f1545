"""Which kinds of model our loop can run."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from megawatt.graph.composite import composite_of
from megawatt.graph.origin import Stock, is_library
from megawatt.runtime.refusal import Refusal

CACHE_NAMES = ("cache", "past_key_values")  # the second is that of older releases of transformers
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_LAYER_TYPES = {"full_attention", "sliding_attention", "moe", "mlp", *_RECURRENT_LAYERS}
_PREPARE = "prepare_inputs_for_generation"
# A model that overrides one of these needs more from the loop than ours does.
_LOOP_METHODS = ("generate", "_update_model_kwargs_for_generation", "_prefill", "_sample")
# All that a library's own preparation may name, if it is only to choose how many logits are computed, or to drop inputs
# that a call on text alone does not have.
_IDLE_NAMES = frozenset({
    "super", _PREPARE, "config", "get", "pop", "use_cache", "is_first_iteration", "logits_to_keep",
    "num_logits_to_keep", "token_type_ids", "mm_token_type_ids", "per_layer_inputs",
})  # fmt: skip
# And if it also drops the cache when the text first grows past the original context, as Phi-3's does.
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_RESTART_NAMES = frozenset({_ORIGINAL_LENGTH, "hasattr", "shape", "get_seq_length", "next_sequence_length"})


def check_supported(model: Any) -> None:
    """Raises Refusal for a kind of model that no engine runs."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", 0):
        raise Refusal("it is not a decoder of text alone")
    kinds = set(getattr(config, "layer_types", None) or ())
    has_other_state = getattr(model, "_is_stateful", False) and kinds.isdisjoint(_RECURRENT_LAYERS)
    if has_other_state or not model._supports_default_dynamic_cache() or not kinds <= _LAYER_TYPES:
        raise Refusal("it has layers with another state than keys, values and a recurrence's")
    decoder = model if config is model.config else model.get_decoder()
    if any(vars(each).get("is_causal") is False for each in (config, *decoder.modules())):
        raise Refusal("its attention is not causal")
    file = type(decoder).__module__
    masks_window = hasattr(sys.modules.get(file), "create_sliding_window_causal_mask")
    if getattr(config, "sliding_window", None) and not masks_window and file.startswith("transformers"):
        raise Refusal("its window is kept by the stock cache alone")
    cache_name(model)
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise Refusal("its weights are not all on one device")
    if any(kind is not torch.nn.Parameter and not composite_of(kind) for kind in set(map(type, model.parameters()))):
        raise Refusal("its weights are sharded, or quantised in a format that we do not know")


def cache_name(model: Any) -> str:
    arguments = inspect.signature(type(model).forward).parameters
    name = next((name for name in CACHE_NAMES if name in arguments), None)
    if name is None or "position_ids" not in arguments:
        raise Refusal("its forward takes no positions, or no cache")
    return name


def require_stock_loop(model: Any) -> None:
    """Raises Refusal if the stock loop would run code of the model's own that ours has no equal of."""
    for name in _LOOP_METHODS:
        if not is_stock(getattr(type(model) if name == "generate" else model, name, None), name):
            raise Refusal(f"the model has a {name} of its own")
        if (reason := _stock_method(name).why_rebound()) is not None:
            raise Refusal(reason)
    if getattr(vars(model).get(_PREPARE), "__self__", model) is not model:  # as in PEFT's prompt learning
        raise Refusal("a wrapper prepares its inputs")


def has_users_preparation(model: Any) -> bool:
    is_rebound = _PREPARE in vars(model) or _stock_method(_PREPARE).why_rebound() is not None
    return is_rebound or not all(map(is_library, _own_preparations(type(model))))


def has_idle_preparation(model: Any, first_length: int, last_length: int) -> bool:
    """Returns whether `prepare_inputs_for_generation` does no more than stock's, for a text that grows so far."""
    if has_users_preparation(model):
        return False
    names = set[str]().union(*map(_names_in, _own_preparations(type(model))))
    if _ORIGINAL_LENGTH not in names:
        return names <= _IDLE_NAMES
    original = getattr(model.config, _ORIGINAL_LENGTH, sys.maxsize)
    return names <= _IDLE_NAMES | _RESTART_NAMES and not first_length <= original < last_length - 1


def is_stock(method: Any, name: str) -> bool:
    return getattr(method, "__qualname__", None) == f"GenerationMixin.{name}" and is_library(method)


@functools.cache
def _stock_method(name: str) -> Stock:
    from transformers import GenerationMixin

    return Stock.of(GenerationMixin, name)


def _own_preparations(kind: type) -> Iterator[Any]:
    methods = (vars(base)[_PREPARE] for base in kind.__mro__ if _PREPARE in vars(base))
    return (method for method in methods if not is_stock(method, _PREPARE))


def _names_in(method: Any) -> set[str]:
    """Returns the attributes, globals and keys that a function names."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None:
        return set()
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())}
