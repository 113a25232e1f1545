"""Layers with latent attention, as DeepSeek-V3's, which go on computing with what their KV cache returns.

Its length is no size of the call, unless the cache was empty. So such a layer is traced where it begins its cache.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from megawatt.graph.call import Call
from megawatt.graph.origin import is_library
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.transformers.caches import CACHE_MODULE, caches_of


class LatentPatch(FusedPatch):
    def __init__(self, module: nn.Module, pattern: str) -> None:
        super().__init__(module, pattern)
        self._index = cache_index_of(module)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = super().call_of(args, kwargs)
        caches = caches_of(call)
        if len(caches) == 1 and _is_empty(caches[0], self._index):
            call.begin_cache(self._index)
        return call


def cache_index_of(module: nn.Module) -> Any:
    """Returns the cache's index of the latent attention within a module, or None if there is none."""
    found = (vars(x) for x in module.modules() if "kv_lora_rank" in vars(x))
    return next((own.get("layer_idx") for own in found), None) if CACHE_MODULE in sys.modules else None


def _is_empty(cache: Any, index: int) -> bool:
    """Returns whether the cache's next update of a layer will return tensors like those that it is given."""
    file = sys.modules[CACHE_MODULE]
    if type(cache) is not file.DynamicCache or not is_library(cache.update):
        return False
    if index >= len(cache.layers):
        return cache.layer_class_to_replicate is file.DynamicLayer and is_library(file.DynamicLayer.update)
    layer = cache.layers[index]
    return type(layer) is file.DynamicLayer and not layer.is_initialized and is_library(layer.update)
