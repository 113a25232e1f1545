"""Runs the model's own forward over our KV cache."""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from megawatt.engines.decode.cache import KVCache
from megawatt.graph.monitor import Unmonitored
from megawatt.patch.integrations.transformers.experts_switch import for_decoding
from megawatt.patch.integrations.transformers.mask import left_padding
from megawatt.runtime.backends import within_an_op
from megawatt.runtime.refusal import Refusal


class _CacheLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """One layer of our KV cache as transformers sees it, for one call: a prompt, or a token that goes into `slot`."""

    is_sliding = False  # the mask applies any sliding window

    def __init__(self, cache: KVCache, index: int, slot: Tensor | None) -> None:
        super().__init__()
        self.cache, self.index, self.slot, self.updates = cache, index, slot, 0
        self.is_compileable = slot is not None

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        self.updates += 1
        if self.slot is not None:
            return tuple(self.cache.append(self.index, key_states, value_states, self.slot))
        self.cache.fill(self.index, key_states, value_states)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length if self.slot is None else self.cache.capacity, 0

    def get_seq_length(self) -> int | Tensor:
        return 0 if self.slot is None else self.slot[0]

    def get_max_length(self) -> int:
        return self.cache.capacity


class ModelForward:
    def __init__(self, model: Any, cache_name: str) -> None:
        self.model, self.options = model, {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        self.cache_name = cache_name
        self.lock = threading.Lock()  # a step switches the model's experts

    def __call__(self, cache: KVCache, tokens: Tensor, slot: Tensor | None) -> Tensor:
        slots = torch.arange(tokens.shape[1], device=tokens.device) if slot is None else slot
        layers = [_CacheLayer(cache, index, slot) for index in range(self.model.config.num_hidden_layers)]
        kv_length = layers[0].get_mask_sizes(tokens.shape[1])[0]
        experts = contextlib.nullcontext() if slot is None else for_decoding(self.model)
        with self.lock, within_an_op.set_to(True), Unmonitored(experts):
            logits: Tensor = self.model(
                input_ids=tokens,
                attention_mask=left_padding(cache.starts, kv_length) if cache.is_padded else None,
                position_ids=(slots - cache.starts[:, None]).clamp(min=0),
                use_cache=True,
                return_dict=True,
                **self.options | {self.cache_name: cache_utils.Cache(layers)},
            ).logits
        if any(layer.updates != 1 for layer in layers):
            raise Refusal("its layers do not each use the cache once, as under gradient checkpointing in training")
        return logits[:, -1].float().contiguous()


def stock_cache(config: Any, cache: KVCache, length: int) -> Any:
    """Returns a copy of the first `length` tokens' keys and values, as the stock loop would return it."""
    stock = cache_utils.DynamicCache(config=config)
    for index, (keys, values) in sorted(cache.layers.items()):
        stock.update(keys[:, :, :length], values[:, :, :length], index)
    return stock
