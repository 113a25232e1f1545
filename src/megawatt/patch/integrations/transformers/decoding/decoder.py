"""Decoder."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.loop import Engine, advance
from megawatt.ops.validate import INDEX_DTYPES, check_choice, check_tensor
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, starts_of
from megawatt.patch.integrations.transformers.decoding.reading import AnalysisCache, ModelAnalysis, check_kind
from megawatt.patch.integrations.transformers.decoding.request import request_of
from megawatt.patch.integrations.transformers.decoding.run import Generation
from megawatt.runtime.refusal import Refusal


class _Stepping(threading.local):
    engine: Engine | None = None
    reading: ModelAnalysis


class Decoder:
    """Generates tokens from a causal language model of transformers, whose own weights it reads.

    With `precision="int8"`, steps read a copy of the linear layers in int8, which each prompt brings up to date.
    It leaves the model as it is, and several threads may use it at once.
    """

    def __init__(self, model: Any, *, precision: str | None = None) -> None:
        check_choice("precision", precision, (None, "int8"))
        if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
            model = model.get_base_model()
        if not (hasattr(type(model), "can_generate") and model.can_generate()):
            raise TypeError(f"model must be a causal language model of transformers, got {type(model).__name__}")
        self._model, self._stepping = model, _Stepping()
        self._reader = AnalysisCache(model, precision == "int8", runs_any_code=True)
        with _refusing():
            check_kind(model)

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
        """The prompt and the new tokens, [B, T]. The options, and their defaults, are those of the model's generate."""
        streamer = options.pop("streamer", None)
        return self._start(input_ids, attention_mask, options).finish(streamer)

    def stream(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Iterator[Tensor]:
        """Each step's tokens, [B]."""
        return self._start(input_ids, attention_mask, options).stream()

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Begins a batch, padded on the left, for this thread's `step`. Returns the next fp32 logits, [B, V]."""
        stepping = self._stepping
        with _refusing():
            reading = self._reader.current()
            starts = starts_of(input_ids, attention_mask, len(reading.weight), reading.limit)
            last, stepping.engine = stepping.engine, None
            if last is not None and stepping.reading is reading:
                reading.take_back(last)
            stepping.reading = reading
            stepping.engine, logits = reading.prefilled(input_ids.to(reading.weight.device, torch.int64), starts, 1)
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Adds a token to each row, [B]. Returns the next fp32 logits, [B, V]. It does not wait for the device."""
        if (engine := self._stepping.engine) is None:
            raise RuntimeError("step needs a prefill before it, in the same thread")
        reading, batch = self._stepping.reading, len(engine.cache.starts)
        check_tensor("tokens", tokens, dtypes=INDEX_DTYPES)
        if tokens.shape not in ((batch,), (batch, 1)):
            raise ValueError(f"tokens must have shape [{batch}], got {list(tokens.shape)}")
        if tokens.is_cpu:
            starts_of(tokens.reshape(batch, 1), None, len(reading.weight), 1)
        check_length(engine.cache.longest_row + 1, reading.hard_limit)
        return advance(engine, tokens.to(reading.weight.device, torch.int64).reshape(batch).contiguous())

    def _start(self, prompt: Any, mask: Any, options: dict[str, Any]) -> Generation:
        with _refusing():
            reading = self._reader.current()
            starts_of(prompt, mask, len(reading.weight), reading.limit)
            prompt = prompt.to(reading.weight.device, torch.int64)
            options |= {
                "inputs": prompt,
                "attention_mask": torch.ones_like(prompt) if mask is None else mask.to(prompt),
            }
            return Generation(reading, request_of(self._model, options))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"Decoder cannot run this, since {refusal}; the model's own generate can") from None
