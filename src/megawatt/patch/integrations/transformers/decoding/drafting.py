"""The drafts that a call of generate asks for: from its own prompt, or from an assistant model."""

import torch

from megawatt.engines.decode.drafts import MAX_POSITIONS, Assistant, PromptLookup
from megawatt.patch.integrations.transformers.decoding.analysis import DecodeSession, ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.analysis_cache import analyses_of
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.reader.rope import has_one_rope
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.patch.integrations.transformers.decoding.route import CallRoute
from megawatt.patch.integrations.transformers.decoding.support import has_idle_preparation, require_stock_loop
from megawatt.runtime.refusal import Refusal

_STEP_OVERHEAD, _MAX_COST = 0.1, 0.5  # of an assistant's step, in the model's steps


class Drafting:
    """The drafts of one call. They change no text, so a call that cannot have them takes plain steps: see `why_not`.

    The constructor raises Refusal for what only the stock loop can run, or refuses with an error of its own.
    """

    def __init__(self, analysis: ModelAnalysis, call: GenerateCall, request: Request, route: CallRoute) -> None:
        self._call, self._analysis, self._steps = call, analysis, request.sampling.max_new_tokens
        self._lookup, self._assistant = call.setting("prompt_lookup_num_tokens"), call.setting("assistant_model")
        if len(route.is_token) != 1 or not request.uses_cache:
            raise Refusal("drafts need a batch of 1 and a cache")
        tokens, is_token = request.prompt[0].cpu(), route.is_token[0]
        self._tokens = tokens[is_token[len(is_token) - len(tokens) :]].long()
        self._held: tuple[ModelAnalysis, DecodeSession] | None = None
        self.why_not = None
        if route.prepares or route.checks_model:
            self.why_not = "code that could change the model runs between its steps"
        elif not self._has_one_rope(analysis, int(is_token.sum())):
            self.why_not = "its rope may change with the length"
        elif self._lookup is None and (request.has_other_inputs or len(tokens) != len(is_token)):
            self.why_not = "the assistant cannot be given the whole prompt"
        elif self._lookup is None:
            self._hold_assistant()

    def drafter(self) -> Assistant | PromptLookup:
        if self._held is None:
            return PromptLookup(self._tokens.tolist(), self._lookup, self._call.setting("max_matching_ngram_size") or 2)
        (analysis, session), sizes = self._held, [_size_of(each) for each in (self._held[0], self._analysis)]
        session.engine.cache.reuse_window_pages(True)
        session.prefill(self._tokens[None].to(analysis.weight.device), [0], self._steps, False)
        cost = min(sizes[0] / sizes[1] + _STEP_OVERHEAD, _MAX_COST)
        return Assistant(session.engine, len(analysis.weight), analysis.hard_max_length, cost)

    def release(self) -> None:
        if self._held is not None:
            self._held[0].release(self._held[1])

    def _hold_assistant(self) -> None:
        assistant, length = self._assistant, len(self._tokens)
        if len({each.config.get_text_config().vocab_size for each in (assistant, self._call.model)}) != 1:
            raise Refusal("its assistant has another vocabulary")
        try:
            require_stock_loop(assistant)
            if not has_idle_preparation(assistant, length, length + self._steps):
                raise Refusal("it prepares its own inputs")
            is_int8 = getattr(assistant.generate, "precision", None) == "int8"
            analysis = analyses_of(assistant, is_int8, self._analysis.patcher).current()
            if analysis.weight.device != self._analysis.weight.device:
                raise Refusal("it is on another device")
            if length > analysis.hard_max_length or not self._has_one_rope(analysis, length):
                self.why_not = "the text is too long for the assistant"
                return
            with torch.no_grad():
                self._held = analysis, analysis.acquire(1, length, MAX_POSITIONS)
        except Refusal as refusal:
            raise Refusal(f"its assistant cannot run on our loop: {refusal}") from None

    def _has_one_rope(self, analysis: ModelAnalysis, length: int) -> bool:
        return has_one_rope(analysis.model.config, length, length + self._steps)


def _size_of(analysis: ModelAnalysis) -> int:
    return sum(x.nbytes for x in analysis.guard.tensors())
