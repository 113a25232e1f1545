"""The caches of transformers: the layout that it would build for a model, and copies between one of them and ours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from megawatt.engines.decode.append import append
from megawatt.engines.decode.append_inputs import PageSlots
from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.prompts import Padding
from megawatt.ops.precision import accumulator_dtype
from megawatt.runtime.refusal import Refusal

_KNOWN_LAYERS = (
    "DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer", "DummyLayer",
)  # fmt: skip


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


class StockCache:
    """A cache of transformers that ours continues. Its columns count padding too, and `columns` of them are filled."""

    def __init__(self, stock: Any, layout: CacheLayout) -> None:
        """Wraps the caller's cache. Raises Refusal for a cache that may do more than store what it is given."""
        kinds, known = set(map(type, stock.layers)), {getattr(cache_utils, name, None) for name in _KNOWN_LAYERS}
        if type(stock) not in (cache_utils.DynamicCache, cache_utils.StaticCache) or not kinds <= known:
            raise Refusal(f"it was given a cache of another kind ({type(stock).__name__})")
        if stock.offloading or any(getattr(layer, "record_past", False) for layer in stock.layers):
            raise Refusal("its cache offloads, or records its past")
        windows = {at: _window_of(layer) for at, layer in enumerate(stock.layers) if getattr(layer, "is_sliding", 0)}
        # A static layer that is shorter than its window, or has none, limits the text.
        sizes = {at: layer.max_cache_len for at, layer in enumerate(stock.layers) if hasattr(layer, "max_cache_len")}
        limits = {at: size for at, size in sizes.items() if at not in windows or size < layout.windows.get(at, 0)}
        has_its_windows = all(at in limits or layout.windows.get(at) == size for at, size in windows.items())
        # A cache that was made without a config gains its layers as they are used.
        if len(stock.layers) not in (0, len(layout.sliding), len(layout.keyed)) or not has_its_windows:
            raise Refusal("its cache has other layers than the model")
        self.stock, self.columns, self.capacity = stock, int(stock.get_seq_length()), min(limits.values(), default=None)
        self._windows = {} if sizes else windows  # of the layers that need only their last keys
        self.needs_all_keys = self._windows != layout.windows
        self._keyed = layout.keyed

    def holds_rows(self, rows: int, device: torch.device) -> bool:
        keys = (getattr(self.stock.layers[at], "keys", None) for at in self._keyed)
        return all(x is not None and x.ndim == 4 and (len(x), x.device) == (rows, device) for x in keys)

    def load(self, cache: DecodeCache, is_token: Tensor, room: int) -> None:
        """Begins our cache with the columns that `is_token`, bool [rows, columns] on the host, marks."""
        slots = torch.where(is_token, is_token.cumsum(1) - 1, -1).to(cache.device, non_blocking=True)
        lengths, last_slots = is_token.sum(1).tolist(), dict[int, Tensor]()
        cache.begin(dict(enumerate(lengths)), room)
        for at in self._keyed:
            layer = self.stock.layers[at]
            k, v = layer.keys[:, :, : self.columns], layer.values[:, :, : self.columns]
            if (count := k.shape[2]) not in last_slots:
                last_slots[count] = slots[:, -count:].contiguous()
            append(PageSlots(*cache.allocate_pages(at, k, v), last_slots[count], cache.page_table(at)), k, v)
        for at, layer in enumerate(self.stock.layers):
            if (tail := getattr(layer, "conv_states", {}).get(0)) is not None:
                cache.allocate_tail(at, tail.shape[1], tail.shape[2], tail.dtype)[_latest(cache)] = tail
            if (state := getattr(layer, "recurrent_states", {}).get(0)) is not None:
                history = cache.allocate_state(at, state.shape[1:], accumulator_dtype(state.dtype))
                history[_latest(cache)] = state.to(history.dtype)

    def store(self, cache: DecodeCache, padding: Padding, columns: int) -> None:
        """Adds our cache's last tokens, up to this many columns. A row that has too few is padded on the left."""
        if columns == self.columns:
            return
        stock, places = self.stock, dict[tuple[int, int | None], tuple[Tensor, Tensor, Any]]()
        for at, tails in cache.tails.items():
            stock.update_conv_state(tails[_latest(cache)], at, conv_kernel_size=tails.shape[3])
            if hasattr(stock.layers[at], "cumulative_length_linear"):
                stock.layers[at].cumulative_length_linear.fill_(columns)
        for at, states in cache.states.items():
            stock.update_recurrent_state(states[_latest(cache)], at)
        for at in sorted(cache.pages):
            first = max(columns - self._windows.get(at, columns + 1) + 1, self.columns)
            if (key := (first, cache.windows.get(at))) not in places:
                new = torch.arange(first, columns, device=cache.device)
                slots = new - (columns - cache.indices(cache.lengths)[:, None])
                places[key] = new, slots[:, None, :, None] < 0, cache.page_index(at, slots.clamp(min=0))
            new, is_padding, index = places[key]
            pair = [x[index].transpose(1, 2) for x in cache.pages[at]]
            if at in padding:
                kept = (x[:, :, new.clamp(max=x.shape[2] - 1)] for x in padding[at])
                pair = [torch.where(is_padding, x, y) for x, y in zip(kept, pair, strict=True)]
            stock.update(*(x.to(cache.key_dtypes[at]) for x in pair), at)
            if at in self._windows:
                stock.layers[at].cumulative_length = columns
        self.columns = columns


def _window_of(layer: Any) -> int:
    return layer.sliding_window if hasattr(layer, "sliding_window") else layer.max_cache_len  # type: ignore[no-any-return]


def _latest(cache: DecodeCache) -> tuple[Tensor, Tensor]:
    """Returns the index of each row's current state, in a history."""
    places = [[length % cache.history for length in cache.lengths], list(range(len(cache.lengths)))]
    return cache.indices(places).unbind()  # type: ignore[return-value]
