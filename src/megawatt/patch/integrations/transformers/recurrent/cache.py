"""Traces a mixer that begins its cache, as in training and for a prompt. It then only writes to the cache."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from megawatt.graph.call import Call
from megawatt.graph.origin import is_library
from megawatt.graph.tracer import Opaque, Tracer
from megawatt.patch.flat.batch import active_batch
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.transformers.caches import CACHE_MODULE, caches_of
from megawatt.patch.integrations.transformers.recurrent.boundaries import BOUNDARIES, keyword_for
from megawatt.patch.integrations.transformers.recurrent.routing import is_mixer
from megawatt.runtime.refusal import Refusal

_METHODS = ("update_conv_state", "update_recurrent_state")


class StatefulPatch(FusedPatch):
    """The patch of a module that is or holds a mixer, whose trace depends on whether the cache has a state for that."""

    def __init__(self, module: nn.Module, pattern: str) -> None:
        super().__init__(module, pattern)
        self._mixers = list(filter(is_mixer, module.modules()))
        self.keyword = keyword_for(self._mixers)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = super().call_of(args, kwargs)
        caches = caches_of(call)
        if caches and all(_is_empty(cache, vars(x).get("layer_idx")) for cache in caches for x in self._mixers):
            call.begin_states()
        return call

    def flat_call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Adds the start of each row, where a flat batch must begin the state again."""
        batch, x, given = active_batch.value, args[0], self.starts_in(kwargs)
        assert batch is not None
        if given is None and any(kwargs.get(name) is not None for name in BOUNDARIES):
            raise Refusal("its recurrent layers have other documents than its attention")
        if batch.starts is None:
            starts = (torch.arange(x.shape[1], device=x.device) == 0).repeat(x.shape[0], 1)
            batch.starts = starts if given is None else starts | given
        return self.call_of(args, kwargs | {self.keyword: batch.starts})

    def starts_in(self, kwargs: dict[str, Any]) -> Tensor | None:
        starts = kwargs.get(self.keyword)
        return starts if starts is not None and starts.dtype == torch.bool else None


class EmptyCache:
    """A traced mixer's stand-in for a cache that has no state for it. Its writes become nodes."""

    def __init__(self, tracer: Tracer, cache: Opaque) -> None:
        if not tracer.has_empty_states:
            tracer.refuse("it continues from the state in its cache")
        self._tracer, self._cache = tracer, cache

    def update_conv_state(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._store("update_conv_state", x.transpose(1, 2), args, kwargs)  # which the convolution reads too
        return x

    def update_recurrent_state(self, state: Tensor, *args: Any, **kwargs: Any) -> None:
        self._store("update_recurrent_state", state, args, kwargs)

    def _store(self, *args: Any) -> None:
        self._tracer.leaf(_store, lambda *_: (), self._cache, *args, is_effect=True, is_eager=True)

    def _answer(self, *args: Any, answer: Any, **kwargs: Any) -> Any:
        return answer

    has_previous_state = is_recording_past = functools.partialmethod(_answer, answer=False)
    get_conv_state = get_recurrent_state = functools.partialmethod(_answer, answer=None)
    get_recurrent_states_to_keep = functools.partialmethod(_answer, answer=0)

    def __getattr__(self, name: str) -> NoReturn:
        self._tracer.refuse(f"it reads the {name} of its cache")


def _store(cache: Any, method: str, x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if hasattr(cache, method):  # a dry run has no cache
        getattr(cache, method)(x.transpose(1, 2) if method == "update_conv_state" else x, *args, **kwargs)


def _is_empty(cache: Any, index: int | None) -> bool:
    """Returns whether a cache of transformers has no state for a layer, and will not record its past."""
    if type(cache).__module__ != CACHE_MODULE or index is None or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    if type(layer).__module__ != CACHE_MODULE or getattr(layer, "record_past", True):
        return False
    is_stock = all(is_library(getattr(owner, name)) for owner in (cache, layer) for name in _METHODS)
    return not any(layer.has_previous_state.values()) and is_stock
