"""The cache that transformers would build for a model: its layout, and our cache's contents in that form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.prompts import Padding


class CacheLayout(NamedTuple):
    sliding: list[bool]  # of each layer
    windows: dict[int, int]
    keyed: list[int]  # the layers that store keys and values

    @classmethod
    def of(cls, config: Any) -> "CacheLayout":
        layers = cache_utils.DynamicCache(config=config).layers
        sliding = [bool(getattr(layer, "is_sliding", False)) for layer in layers]
        windows = {at: layer.sliding_window for at, layer in enumerate(layers) if sliding[at]}
        keyed = [at for at, layer in enumerate(layers) if isinstance(layer, cache_utils.CacheLayerMixin)]
        return cls(sliding, windows, keyed)


def stock_cache(config: Any, cache: DecodeCache, padding: Padding, length: int) -> Any:
    """Returns a copy of the cache as the stock loop would return it, with each row padded on the left to `length`."""
    stock = cache_utils.DynamicCache(config=config)
    lengths = torch.tensor(cache.lengths, device=cache.device)
    for index, tails in cache.tails.items():
        stock.update_conv_state(_latest(tails, lengths), index, conv_kernel_size=tails.shape[3])
        if hasattr(stock.layers[index], "cumulative_length_linear"):
            stock.layers[index].cumulative_length_linear.fill_(length)
    for index, states in cache.states.items():
        stock.update_recurrent_state(_latest(states, lengths), index)
    for index in cache.pages:
        first = max(length - cache.windows.get(index, length + 1) + 1, 0)
        columns = torch.arange(first, length, device=cache.device)
        positions = columns - (length - lengths[:, None])
        pair = cache.read(index, positions.clamp(min=0))
        if index in padding:
            is_padding, columns = positions[:, None, :, None] < 0, columns.clamp(max=padding[index][0].shape[2] - 1)
            pair = tuple(
                torch.where(is_padding, x[:, :, columns], y) for x, y in zip(padding[index], pair, strict=True)
            )  # type: ignore[assignment]
        stock.update(*(x.to(cache.key_dtypes[index]) for x in pair), index)
        if index in cache.windows:
            stock.layers[index].cumulative_length = length
    return stock


def _latest(history: Tensor, lengths: Tensor) -> Tensor:
    return history[lengths % len(history), torch.arange(len(lengths), device=lengths.device)]
