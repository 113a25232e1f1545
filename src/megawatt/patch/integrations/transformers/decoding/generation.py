"""One call of generate, from its prefill to its result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.loop import generate_tokens
from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, padding_lengths
from megawatt.patch.integrations.transformers.decoding.request import Request


class Generation:
    """Only the constructor raises Refusal. An interrupted call keeps its engine, so no later call reuses it."""

    def __init__(self, analysis: ModelAnalysis, request: Request) -> None:
        self.analysis, self.request = analysis, request
        if not request.uses_cache:
            analysis.require_cache_equivalence()
        starts = padding_lengths(request.prompt, request.mask, len(analysis.weight), analysis.hard_max_length)
        self.prompt = request.prompt.to(analysis.weight.device, torch.int64)
        self.engine, self.logits = analysis.prefill(self.prompt, starts, request.sampling.max_new_tokens)
        if request.sampling.do_sample and not self.logits.amax(1).isfinite().all():  # as a diverged model's are
            raise RuntimeError("cannot sample, since the prompt's logits contain nan or inf")

    def stream(self) -> Iterator[Tensor]:
        yield from (on_device for on_device, _ in self._steps(streaming=True))
        self.analysis.release(self.engine)

    @torch.no_grad()
    def finish(self, streamer: Any) -> Any:
        """Generates to the end, and returns what the stock loop would."""
        prompt, rows = self.request.prompt, []
        if streamer is not None:
            streamer.put(prompt.cpu())
        for _, on_host in self._steps(streaming=streamer is not None):
            rows.append(on_host)
            if streamer is not None:
                streamer.put(torch.tensor(on_host, device="cpu"))
        if streamer is not None:
            streamer.end()
        result: Any = torch.cat((prompt, torch.tensor(rows, device=prompt.device).t()), 1)
        if self.request.returns_dict:
            from transformers.generation import GenerateDecoderOnlyOutput

            from megawatt.patch.integrations.transformers.decoding.forward import stock_cache

            cache = stock_cache(self.analysis.model.config, self.engine.cache, result.shape[1] - 1)
            # By position, since releases of transformers differ in their name for the cache.
            result = GenerateDecoderOnlyOutput(result, *[None] * 4, cache if self.request.uses_cache else None)
        self.analysis.release(self.engine)
        return result

    def _steps(self, streaming: bool) -> Iterator[tuple[Tensor, list[int]]]:
        sampling, max_length = self.request.sampling, self.analysis.hard_max_length
        length = self.engine.cache.max_seq_len
        capped = sampling._replace(max_new_tokens=min(sampling.max_new_tokens, max_length + 1 - length))
        ended = yield from generate_tokens(self.engine, self.prompt, self.logits, capped, streaming)
        if not ended:
            check_length(min(length + sampling.max_new_tokens - 1, max_length + 1), max_length)
