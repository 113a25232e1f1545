"""One call of generate, from its prompt to its result."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.engines.decode.loop import DecodeLoop, LoopOptions
from megawatt.engines.decode.megakernel import sampler
from megawatt.engines.decode.prompts import PromptRunner
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.memory import freeing_on_out_of_memory
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, padding_lengths
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.patch.integrations.transformers.decoding.support import require_one_prompt
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.forcing import forced_backend


class Generation:
    """Only the constructor raises Refusal. An interrupted call keeps its session, so no later call reuses it."""

    def __init__(self, analysis: ModelAnalysis, request: Request, max_prompt_length: int, streams: bool) -> None:
        self.analysis, self.request = analysis, request
        require_one_prompt(analysis.model, request.prompt.shape[1], request.sampling.max_new_tokens)
        if not request.uses_cache:
            analysis.require_cache_equivalence()
        self._starts = padding_lengths(request.prompt, request.mask, len(analysis.weight), max_prompt_length)
        self.prompt = request.prompt.to(analysis.weight.device, torch.int64)
        self._returns_cache = request.returns_dict and request.uses_cache
        with self._freeing_on_out_of_memory():
            self.session = analysis.acquire(*self.prompt.shape)
            steps = request.sampling.max_new_tokens - 1
            self._logits, self._padding = self.session.prefill(self.prompt, self._starts, steps, self._returns_cache)
            if request.sampling.do_sample and not self._logits.amax(1).isfinite().all():  # as a diverged model's are
                raise RuntimeError("cannot sample, since the prompt's logits contain nan or inf")
            with torch.inference_mode(False):  # a stream may be read in another mode
                self._loop = self._new_loop(streams)

    def launch_ahead(self) -> None:
        with self._freeing_on_out_of_memory():
            self._loop.launch_ahead()

    def stream(self) -> Iterator[Tensor]:
        with self._freeing_on_out_of_memory():
            yield from (on_device for on_device, _ in self._steps())
        self.analysis.release(self.session)

    @torch.no_grad()
    def finish(self, streamer: Any) -> Any:
        """Generates to the end, and returns what the stock loop would."""
        with self._freeing_on_out_of_memory():
            result: Any = self._sequences(streamer)
            if self.request.returns_dict:
                from transformers.generation import GenerateDecoderOnlyOutput

                cache = self._stock_cache(result.shape[1] - 1) if self._returns_cache else None
                # By position, since releases of transformers differ in their name for the cache.
                result = GenerateDecoderOnlyOutput(result, *[None] * 4, cache)
        self.analysis.release(self.session)
        return result

    def _sequences(self, streamer: Any) -> Tensor:
        prompt, steps = self.request.prompt, []
        if streamer is not None:
            streamer.put(prompt.cpu())
        for on_device, on_host in self._steps():
            steps.append(on_device)
            if streamer is not None:
                streamer.put(torch.tensor(on_host, device="cpu"))
        if streamer is not None:
            streamer.end()
        return torch.cat((prompt, torch.stack(steps, 1).to(prompt.device)), 1)

    def _steps(self) -> Iterator[tuple[Tensor, list[int]]]:
        yield from self._loop
        if not self._loop.has_ended:
            length, max_length = self.prompt.shape[1] - min(self._starts), self.analysis.hard_max_length
            check_length(min(length + self.request.sampling.max_new_tokens - 1, max_length + 1), max_length)

    def _new_loop(self, streams: bool) -> DecodeLoop:
        sampling, max_length, engine = self.request.sampling, self.analysis.hard_max_length, self.session.engine
        length, cache = self.prompt.shape[1] - min(self._starts), engine.cache
        capped = sampling._replace(max_new_tokens=min(sampling.max_new_tokens, max_length + 1 - length))
        is_eager = not isinstance(self.session.run_prompt, PromptRunner)
        # No step after the last can be undone in a recurrent state, nor in the effects of the user's code.
        runs_ahead = not (is_eager or (self._returns_cache and bool(cache.tails or cache.states)))
        # A column that has ended is free in the megakernel. A rope may depend on the longest row, ended or not.
        shrinks = isinstance(engine, GraphEngine) and not self._returns_cache and self.analysis.has_static_rope
        options = LoopOptions(streams, runs_ahead, self._returns_cache or not self.analysis.has_static_rope, shrinks)
        return DecodeLoop(engine, self._sampler(capped), self._logits, options)

    def _sampler(self, options: SamplingOptions) -> TokenSampler:
        prompt, vocab_size = self.prompt, self._logits.shape[1]
        if not options.penalises_padding and any(self._starts):
            starts = torch.tensor(self._starts, device="cpu").to(prompt.device, non_blocking=True)
            is_padding = torch.arange(prompt.shape[1], device=prompt.device) < starts[:, None]
            prompt = torch.where(is_padding, prompt[:, -1:], prompt)
        is_ours = forced_backend("decode") != "reference" and sampler.takes(vocab_size, self._logits.dtype)
        kind = sampler.HopperSampler if is_ours and why_no_hopper(self._logits) is None else TokenSampler
        return kind(options, prompt, vocab_size)

    def _stock_cache(self, length: int) -> Any:
        from megawatt.patch.integrations.transformers.decoding.eager_engine import EagerEngine
        from megawatt.patch.integrations.transformers.decoding.stock_cache import stock_cache

        if isinstance(engine := self.session.engine, EagerEngine):
            return engine.stock_cache
        lengths = engine.cache.lengths
        engine.cache.rollback([own + start - length for own, start in zip(lengths, self._starts, strict=True)])
        return stock_cache(self.analysis.model.config, engine.cache, self._padding, length)

    def _freeing_on_out_of_memory(self) -> contextlib.AbstractContextManager[None]:
        def free() -> None:
            self.analysis.idle.clear()
            for name in ("session", "_logits", "_padding", "_loop"):
                vars(self).pop(name, None)

        def describe() -> str:
            rows, length = self.prompt.shape
            reached = max(self.session.engine.cache.lengths) if "_logits" in vars(self) else None
            stage = f"on a prompt of {length} tokens" if reached is None else f"after {reached} tokens"
            return f"while generating {rows} sequence(s), {stage}"

        return freeing_on_out_of_memory(free, describe)
