"""Our cache as a model's forward sees it, for one prompt, chunk or step. In a trace, each access becomes a node."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import cache_utils

from megawatt.engines.decode.chunks import ChunkView
from megawatt.engines.decode.views import CacheView, PromptView, StepView
from megawatt.graph.call import OPAQUE
from megawatt.graph.tracer import Opaque, active_tracer
from megawatt.patch.integrations.transformers.mask import RowOffsets, SpanMask
from megawatt.patch.integrations.transformers.paged import paged_pair
from megawatt.runtime import private
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.aten import storage_of

OPAQUE[PromptView] = OPAQUE[ChunkView] = OPAQUE[StepView] = {}
APPEND, STATE = "append", "cached_state"  # kinds of node


class StateShape(NamedTuple):
    sizes: tuple[int, ...]  # of one row
    dtype: torch.dtype


# By layer, and by the method of `StepView` that reads it. A prompt notes them, and the trace of a step needs them.
StateShapes = dict[tuple[int, Callable[..., Tensor]], StateShape]


class _LayerStates(dict[int, Tensor]):
    """A layer's `conv_states` or `recurrent_states`, read when the model asks for them."""

    def __init__(self, read: Callable[[int], Tensor | None]) -> None:
        self._read = read

    def __missing__(self, index: int) -> Tensor | None:
        return self._read(index)


class _AdaptedLayer(NamedTuple):
    is_sliding: bool
    conv_states: _LayerStates
    recurrent_states: _LayerStates
    record_past: bool = False


class _CacheAdapter(cache_utils.Cache):  # type: ignore[misc]
    """Our cache with the interface of transformers'. `view` is a view of it or, in a trace, a placeholder for one."""

    is_compileable = offloading = False
    is_initialized: bool  # every layer holds the state of earlier tokens

    def __init__(self, view: Any, sliding: Sequence[bool], shapes: StateShapes, mask: Tensor) -> None:
        self.view, self._sliding, self._shapes, self._mask = view, sliding, shapes, mask
        self._tracer = active_tracer.value
        self._updates, self._states = Counter[int](), dict[Any, Tensor]()

    @property
    def layers(self) -> list[_AdaptedLayer]:
        tail, state = self.get_conv_state, self.get_recurrent_state
        return [
            _AdaptedLayer(is_sliding, _LayerStates(partial(tail, index)), _LayerStates(partial(state, index)))
            for index, is_sliding in enumerate(self._sliding)
        ]

    def check_use(self, layers: Sequence[int]) -> None:
        """Raises Refusal unless the forward has updated the keys of just these layers, once each."""
        if self._updates != Counter(layers):
            raise Refusal("its layers do not each use the cache once, as under gradient checkpointing in training")

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.is_initialized

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self._mask.shape[1], 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._read(layer_idx, StepView.tail, state_idx) if self.is_initialized else None

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._read(layer_idx, StepView.state, state_idx) if self.is_initialized else None

    def increase_count(self, *_: Any) -> None:
        pass

    def _call(self, function: Callable[..., Any], fake: Callable[..., Any], *args: Any, **facts: Any) -> Any:
        if self._tracer is None:
            return function(self.view, *args)
        return self._tracer.leaf(function, fake, self.view, *args, **facts)

    def _write(self, function: Callable[..., Any], *args: Any) -> None:
        self._call(function, lambda *_: (), *args, is_effect=True)

    def _read(self, layer: int, method: Callable[..., Tensor], index: int) -> Tensor:
        _require_one_state(index)
        if (key := (layer, method)) not in self._states:
            self._states[key] = self._call(method, partial(self._like_state, key), layer, kind=STATE)
            if self._tracer is not None:
                with private.no_torch_functions():
                    # Only a node of ours may write into it, and needs no copy to do so.
                    self._tracer.ops.foreign.add(storage_of(self._states[key]))
                    self._tracer.unshared.add(self._tracer.value_of(self._states[key]))
        return self._states[key]

    def _like_state(self, key: Any, *_: Any) -> Tensor:
        return self._mask.new_zeros((len(self._mask), *self._shapes[key].sizes), dtype=self._shapes[key].dtype)

    def _span_mask(self, window: int | None, dtype: torch.dtype, attention_mask: Tensor | None) -> Any:
        if attention_mask is None or not self._is_our_mask(attention_mask):
            raise Refusal("it changes or drops its attention_mask")
        if self._tracer is None:
            return _mask_of(window, dtype, self.view)[0]
        (mask,) = self._tracer.unpack(self.view, partial(_mask_of, window, dtype), 1)
        return Opaque(self._tracer, self._tracer.value_of(mask), SpanMask)

    def _is_our_mask(self, mask: Tensor) -> bool:
        """Returns whether this is the mask that the model was given, or a view like it, as GPT-2 makes."""
        with private.no_torch_functions():
            layouts = {(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (mask, self._mask)}
            return len(layouts) == 1


class PromptAdapter(_CacheAdapter):
    is_initialized = False

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def get_query_offset(self, *_: Any, **__: Any) -> int | RowOffsets:
        return 0 if self._tracer is None else RowOffsets(self._span_mask)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._updates[layer_idx] += 1
        self._write(PromptView.append, layer_idx, key_states, value_states)
        return key_states, value_states

    def update_conv_state(
        self, x: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        _require_one_state(state_idx)
        if conv_kernel_size is None:
            raise Refusal("it does not tell its cache the size of its convolution")
        self._shapes[layer_idx, StepView.tail] = StateShape((x.shape[1], conv_kernel_size), x.dtype)
        self._write(PromptView.store_tail, layer_idx, x.transpose(1, 2), conv_kernel_size)
        return x

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        _require_one_state(state_idx)
        dtype = torch.promote_types(state.dtype, torch.float32)
        self._shapes[layer_idx, StepView.state] = StateShape(tuple(state.shape[1:]), dtype)
        self._write(PromptView.store_state, layer_idx, state)
        return state


class StepAdapter(_CacheAdapter):
    is_initialized = True

    def get_seq_length(self, *_: Any, **__: Any) -> RowOffsets:
        return RowOffsets(self._span_mask)

    get_query_offset = get_seq_length

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._updates[layer_idx] += 1
        self._check_keys(key_states, value_states)
        pair = self._call(
            append_and_read, self._like_pair, layer_idx, key_states, value_states, kind=APPEND, is_effect=True
        )
        return tuple(pair)

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        inputs = torch.cat((self._read(layer_idx, StepView.tail, state_idx), x), 2)
        self._write(_store_tail, layer_idx, inputs)
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        _require_one_state(state_idx)
        self._write(StepView.store_state, layer_idx, state)
        return state

    def _check_keys(self, *pair: Tensor) -> None:
        if any((x.shape[0], x.shape[2]) != (self._mask.shape[0], 1) for x in pair):
            raise Refusal("a step of it makes more than one key for each row")

    def _like_pair(self, _view: Any, _layer: int, *new: Any) -> tuple[Tensor, ...]:
        length = self._mask.shape[1]
        return tuple(self._mask.new_zeros((*x.shape[:2], length, x.shape[3]), dtype=x.dtype) for x in new)


class ChunkAdapter(StepAdapter):
    """The cache of a chunk, whose one row holds the tokens of several. Only attention's spans keep them apart."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.mask_windows: set[int | None] = set()

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal("it has recurrent layers")

    update_conv_state = update_recurrent_state = _read

    def _check_keys(self, *pair: Tensor) -> None:
        if any(x.shape[0] != 1 for x in pair):
            raise Refusal("it makes several rows of keys for one row of tokens")

    def _span_mask(self, window: int | None, *args: Any) -> Any:
        self.mask_windows.add(window)
        return super()._span_mask(window, *args)


def append_and_read(view: StepView | ChunkView, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    view.append(layer, k, v)
    return cached_pair(view, layer, k, v)


def cached_pair(view: StepView | ChunkView, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns all of a layer's keys and values, in the dtypes of `k` and `v`. A step reads them where they lie."""
    if isinstance(view, StepView):
        return paged_pair(view, layer, k, v)
    keys, values = (view.gather(layer, pages) for pages in view.cache.pages[layer])
    return keys.to(k.dtype), values.to(v.dtype)


def _store_tail(step: StepView, layer: int, inputs: Tensor) -> None:
    step.tail(layer).copy_(inputs[:, :, 1:])


def _mask_of(window: int | None, dtype: torch.dtype, view: CacheView) -> tuple[SpanMask]:
    return (SpanMask(view.spans(window), None, False, view.length, dtype),)


def _require_one_state(index: int) -> None:
    if index:
        raise Refusal("one of its layers has several recurrent states")
