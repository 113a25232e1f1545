"""One call of generate, from its prompt to its result."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from megawatt.engines.decode.drafts import MAX_POSITIONS, DraftLoop
from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.engines.decode.loop import DecodeLoop, LoopOptions
from megawatt.engines.decode.samplers import sampler_for
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.drafting import Drafting
from megawatt.patch.integrations.transformers.decoding.memory import freeing_on_out_of_memory
from megawatt.patch.integrations.transformers.decoding.prompt import check_length
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.patch.integrations.transformers.decoding.route import note_change, route_of
from megawatt.patch.integrations.transformers.decoding.sequences import MODEL_CHANGED, Sequences
from megawatt.patch.integrations.transformers.decoding.stepwise import Rules, stepwise


class Generation:
    """Runs one call of generate on our loop.

    Only the constructor raises Refusal. An interrupted call keeps its session, so no later call reuses it.

    `confirm` is called before any of the model's own Python runs, and raises if that must not.
    """

    def __init__(
        self, analysis: ModelAnalysis, call: GenerateCall, request: Request, confirm: Callable[[], None]
    ) -> None:
        self.analysis, self._call, self._request = analysis, call, request
        self._route = route = route_of(analysis, call, request)
        self._keeps_cache = route.kept is not None or (request.returns_dict and request.uses_cache)
        self.rows, self._received = len(route.is_token), 0
        self._rules: Rules | None = None
        with self._freeing_on_out_of_memory(), torch.no_grad():
            self.drafting = Drafting(analysis, call, request, route) if call.has_drafts else None
            self._drafts = self.drafting is not None and self.drafting.why_not is None
            history = MAX_POSITIONS + 1 if self._drafts else 1  # an interrupt may undo a whole step
            self.session = analysis.acquire(self.rows, route.is_token.shape[1], history)
            self.sequences = Sequences(analysis, self.session, call, route, request.sampling.max_new_tokens - 1)
            self._loop = self._new_loop(self._prefill(confirm))

    def launch_ahead(self) -> None:
        if isinstance(self._loop, DecodeLoop):
            with self._freeing_on_out_of_memory():
                self._loop.launch_ahead()

    def stream(self) -> Iterator[Tensor]:
        with self._running():
            yield from (on_device for on_device, _ in self._steps())

    @torch.no_grad()
    def finish(self) -> Any:
        """Generates to the end, and returns what the stock loop would."""
        with self._running():
            sequences = self._sequences(self._call.streamer)
            if not self._request.returns_dict:
                return sequences
            outputs = (self._rules.scores, self._rules.logits) if self._rules else (None, None)
            # By position, since releases of transformers differ in their name for the cache.
            return GenerateDecoderOnlyOutput(sequences, *outputs, None, None, self._stock_cache())

    def _prefill(self, confirm: Callable[[], None]) -> Tensor:
        route, sequences = self._route, self.sequences
        if route.is_plain and sequences.why_stock is None:
            if route.starts is not None:
                prompt = self._request.prompt.to(self.analysis.weight.device, torch.int64)
                return sequences.begin(prompt, route.starts, self._keeps_cache)
            if (logits := sequences.begin_after_cache()) is not None:
                return logits
        confirm()
        return sequences.begin_with_stock_prompt()

    def _new_loop(self, logits: Tensor) -> Iterable[tuple[Tensor, list[int]]]:
        route, request, engine = self._route, self._request, self.session.engine
        needs_python = request.has_rules or route.prepares or route.checks_model or self.sequences.why_stock
        if needs_python or not (request.sampling.penalises_padding or route.starts):
            self._rules = Rules(self._call)
        elif request.sampling.do_sample and not logits.amax(1).isfinite().all():  # as a diverged model's are
            raise RuntimeError("cannot sample, since the prompt's logits contain nan or inf")
        if self.drafting is not None and self._drafts and self.sequences.why_stock is None:
            with torch.inference_mode(False), torch.no_grad():
                choose = self._rules.choose_one if self._rules else None
                return DraftLoop(engine, self._sampler(logits), logits, self.drafting.drafter(), choose)  # type: ignore[arg-type]
        if self._rules is not None:
            return stepwise(self._rules, logits, self.sequences.step)
        # No step after the last can be undone in a recurrent state.
        runs_ahead = not (self._keeps_cache and bool(engine.cache.tails or engine.cache.states))
        # A column that has ended is free in the megakernel. A rope may depend on the longest row, ended or not.
        feeds_finished = self._keeps_cache or not self.analysis.has_static_rope
        shrinks = isinstance(engine, GraphEngine) and not feeds_finished
        with torch.inference_mode(False), torch.no_grad():  # a stream may be read in another mode
            options = LoopOptions(self._call.streams, runs_ahead, feeds_finished, shrinks)
            return DecodeLoop(engine, self._sampler(logits), logits, options)

    def _sampler(self, logits: Tensor) -> TokenSampler:
        options, starts = self._request.sampling, self._route.starts
        count = min(options.max_new_tokens, self.sequences.steps_to_last_position + 1)
        options = SamplingOptions(count) if self._rules else options._replace(max_new_tokens=count)
        prompt = self._request.prompt.to(logits.device, torch.int64)
        if not options.penalises_padding and starts and any(starts):
            is_token = self._route.is_token.to(prompt.device, non_blocking=True)
            prompt = torch.where(is_token, prompt, prompt[:, -1:])
        return sampler_for(options, prompt, logits)

    def _steps(self) -> Iterator[tuple[Tensor, list[int]]]:
        for step in self._loop:
            self._received += 1
            yield step
        has_ended = not isinstance(self._loop, DecodeLoop | DraftLoop) or self._loop.has_ended
        if not has_ended and self._received < self._request.sampling.max_new_tokens:
            check_length(self.analysis.hard_max_length + 1, self.analysis.hard_max_length)

    def _sequences(self, streamer: Any) -> Tensor:
        prompt, steps = self._request.prompt, []
        if streamer is not None:
            streamer.put(prompt.cpu())
        for on_device, on_host in self._steps():
            steps.append(on_device)
            if streamer is not None:
                streamer.put(torch.tensor(on_host, device="cpu"))
        if streamer is not None:
            streamer.end()
        return self._rules.input_ids if self._rules else torch.cat((prompt, torch.stack(steps, 1).to(prompt.device)), 1)

    def _stock_cache(self) -> Any:
        runs_ahead = isinstance(self._loop, DecodeLoop | DraftLoop)
        steps = max(self._received - 1, 0) if runs_ahead else None
        return self.sequences.stock_cache(steps) if self._keeps_cache else None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Leaves in the caller's cache the steps that it has seen, even if it interrupts the call."""
        with self._freeing_on_out_of_memory():
            try:
                yield
            finally:
                if self._route.kept is not None and self.session.engine.is_healthy:
                    self._stock_cache()
        note_change(self._call.model, self._route, self.sequences.why_stock == MODEL_CHANGED)
        self.analysis.release(self.session)
        if self.drafting is not None:
            self.drafting.release()

    def _freeing_on_out_of_memory(self) -> contextlib.AbstractContextManager[None]:
        def free() -> None:
            self.analysis.idle.clear()
            for name in ("session", "sequences", "drafting", "_loop", "_rules"):
                vars(self).pop(name, None)

        def describe() -> str:
            reached = max(self.session.engine.cache.lengths) if "_loop" in vars(self) else None
            length = self._route.is_token.shape[1]
            stage = f"on a prompt of {length} tokens" if reached is None else f"after {reached} tokens"
            return f"while generating {self.rows} sequence(s), {stage}"

        return freeing_on_out_of_memory(free, describe)
