"""The model's own Python for a prompt or a step, called as the stock loop calls it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from megawatt.patch.integrations.trainers import without_checkpointing
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall, cache_in
from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES
from megawatt.patch.integrations.transformers.experts_switch import for_decoding


class StockForward:
    def __init__(self, call: GenerateCall, modules: list[nn.Module]) -> None:
        self._model, self._prepared, self._modules = call.model, call.prepared, modules
        self.arguments, self._length = dict(call.prepared.model_kwargs), call.prepared.input_ids.shape[1]

    @property
    def cache(self) -> Any:
        return cache_in(self.arguments)

    def prefill(self) -> Tensor:
        with without_checkpointing(self._modules):
            return self._after(self._model._prefill(self._prepared.input_ids, self._prepared.config, self.arguments))

    def inputs(self, input_ids: Tensor, cache: Any) -> dict[str, Any]:
        """Returns the forward's arguments for the last of these tokens. Our steps may have run since the last call."""
        while self._length < input_ids.shape[1]:
            self._update({})
        arguments = with_cache(self.arguments, cache)
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **arguments)  # type: ignore[no-any-return]

    def step(self, inputs: dict[str, Any]) -> Tensor:
        with without_checkpointing(self._modules), for_decoding(self._model):
            return self._after(self._model(**inputs, return_dict=True))

    def _after(self, outputs: Any) -> Tensor:
        self._update(outputs)
        return outputs.logits[:, -1].contiguous()  # type: ignore[no-any-return]

    def _update(self, outputs: Any) -> None:
        self.arguments = self._model._update_model_kwargs_for_generation(outputs, self.arguments)
        self._length += 1


class DeferredCache(DynamicCache):  # type: ignore[misc]
    """Stands for a cache that lacks our latest tokens. Anything but its length has them stored first, by `complete`."""

    is_compileable = False

    def __init__(self, length: int, layers: int, complete: Callable[[], Any]) -> None:
        self.__dict__.update(completed=None, _length=length, _layers=layers, _complete=complete)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._length if self.completed is None else self.completed.get_seq_length(*args, **kwargs)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self._layers  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target(), name, value)

    def _target(self) -> Any:
        self.__dict__["completed"] = self._complete()
        return self.completed


def with_cache(arguments: dict[str, Any], cache: Any) -> dict[str, Any]:
    return arguments | {name: cache for name in CACHE_NAMES if name in arguments}
