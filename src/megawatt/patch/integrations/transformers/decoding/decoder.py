"""The public `Decoder`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megawatt.engines.decode.loop import MAX_RESERVED, run_step
from megawatt.ops.validate import INDEX_DTYPES, check_choice, check_tensor
from megawatt.patch.integrations.transformers.decoding.analysis import DecodeSession, ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.analysis_cache import AnalysisCache
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.memory import freeing_on_out_of_memory
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, check_shapes, padding_lengths
from megawatt.patch.integrations.transformers.decoding.support import check_supported
from megawatt.patch.optimize import optimize, restore
from megawatt.runtime.refusal import Refusal

if TYPE_CHECKING:
    from megawatt.patch.integrations.transformers.decoding.generation import Generation


class _StepState(threading.local):
    session: DecodeSession | None = None
    analysis: ModelAnalysis

    def free(self) -> None:
        self.session = None
        self.analysis.idle.clear()

    def step(self, tokens: Tensor) -> Tensor:
        assert self.session is not None
        return run_step(self.session.engine, tokens, list(range(len(tokens)))).to(torch.float32, copy=True)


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
        self._model, self._step_state = model, _StepState()
        self._analyses = AnalysisCache(model, precision == "int8", Patcher(optimize, restore), allow_eager=True)
        with _refusal_as_value_error():
            check_supported(model)

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
        """Returns the prompt and the new tokens, [B, T]. The options and defaults are those of the model's generate."""
        return self._start(input_ids, attention_mask, options, False).finish()

    def stream(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Iterator[Tensor]:
        """Yields each step's tokens, [B]."""
        return self._start(input_ids, attention_mask, options, True).stream()

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Begins a batch, padded on the left, for this thread's `step`. Returns the next fp32 logits, [B, V]."""
        state = self._step_state
        with _refusal_as_value_error():
            analysis = self._analyses.current()
            starts = padding_lengths(input_ids, attention_mask, len(analysis.weight), analysis.max_length)
            if state.session is not None and state.analysis is analysis:
                analysis.release(state.session)
            state.session, state.analysis = None, analysis
            prompt = input_ids.to(analysis.weight.device, torch.int64)
            with freeing_on_out_of_memory(state.free, lambda: f"on prompts of shape {list(prompt.shape)}"):
                return self._begin(prompt, starts)

    def step(self, tokens: Tensor) -> Tensor:
        """Adds a token to each row, [B]. Returns the next fp32 logits, [B, V]. It does not wait for the device."""
        if (state := self._step_state).session is None:
            raise RuntimeError("step needs a prefill before it, in the same thread")
        analysis, lengths = state.analysis, state.session.engine.cache.lengths
        batch, length = len(lengths), max(lengths)
        check_tensor("tokens", tokens, dtypes=INDEX_DTYPES)
        if tokens.shape not in ((batch,), (batch, 1)):
            raise ValueError(f"tokens must have shape [{batch}], got {list(tokens.shape)}")
        if tokens.is_cpu:
            padding_lengths(tokens.reshape(batch, 1), None, len(analysis.weight), 1)
        check_length(length + 1, analysis.hard_max_length)
        with freeing_on_out_of_memory(state.free, lambda: f"in a step of {batch} sequence(s), after {length} tokens"):
            return state.step(tokens.to(analysis.weight.device, torch.int64).reshape(batch).contiguous())

    def _begin(self, prompt: Tensor, starts: list[int]) -> Tensor:
        session = self._step_state.analysis.acquire(*prompt.shape)
        logits, _ = session.prefill(prompt, starts, MAX_RESERVED, False)
        self._step_state.session = session
        return logits.to(torch.float32, copy=True)

    def _start(self, prompt: Tensor, mask: Tensor | None, options: dict[str, Any], streams: bool) -> "Generation":
        from megawatt.patch.integrations.transformers.decoding.start import start_generation

        check_shapes(prompt, mask)
        prompt = prompt.to(self._model.get_input_embeddings().weight.device, torch.int64)
        options |= {"inputs": prompt, "attention_mask": torch.ones_like(prompt) if mask is None else mask.to(prompt)}
        with _refusal_as_value_error():
            return start_generation(self._analyses, GenerateCall(self._model, options, streams, stays_in_context=True))


@contextlib.contextmanager
def _refusal_as_value_error() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"Decoder cannot run this, since {refusal}; the model's own generate can") from None
