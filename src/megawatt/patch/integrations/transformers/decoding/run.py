"""One call of generate, from its prefill to its result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.loop import new_tokens
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, starts_of
from megawatt.patch.integrations.transformers.decoding.reading import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.request import Request


class Generation:
    """Only making one can raise Refusal. One that is interrupted keeps its engine, so no later call meets it."""

    def __init__(self, reading: ModelAnalysis, request: Request) -> None:
        self.reading, self.request = reading, request
        if not request.uses_cache:
            reading.require_that_a_cache_changes_nothing()
        starts = starts_of(request.prompt, request.mask, len(reading.weight), reading.hard_limit)
        self.prompt = request.prompt.to(reading.weight.device, torch.int64)
        self.engine, self.logits = reading.prefilled(self.prompt, starts, request.rules.most_tokens)

    def stream(self) -> Iterator[Tensor]:
        yield from (on_device for on_device, _ in self._steps(watched=True))
        self.reading.take_back(self.engine)

    def finish(self, streamer: Any) -> Any:
        """What the stock loop would return."""
        prompt, rows = self.request.prompt, []
        if streamer is not None:
            streamer.put(prompt.cpu())
        for _, on_host in self._steps(watched=streamer is not None):
            rows.append(on_host)
            if streamer is not None:
                streamer.put(torch.tensor(on_host, device="cpu"))
        if streamer is not None:
            streamer.end()
        result: Any = torch.cat((prompt, torch.tensor(rows, device=prompt.device).t()), 1)
        if self.request.returns_dict:
            from transformers.generation import GenerateDecoderOnlyOutput

            from megawatt.patch.integrations.transformers.decoding.forward import stock_cache

            cache = stock_cache(self.reading.model.config, self.engine.cache, result.shape[1] - 1)
            # By position, since releases of transformers differ in their name for the cache.
            result = GenerateDecoderOnlyOutput(result, *[None] * 4, cache if self.request.uses_cache else None)
        self.reading.take_back(self.engine)
        return result

    def _steps(self, watched: bool) -> Iterator[tuple[Tensor, list[int]]]:
        rules, length, limit = self.request.rules, self.engine.cache.longest_row, self.reading.hard_limit
        possible = rules._replace(most_tokens=min(rules.most_tokens, limit + 1 - length))
        ended = yield from new_tokens(self.engine, self.prompt, self.logits, possible, watched)
        if not ended:
            check_length(min(length + rules.most_tokens - 1, limit + 1), limit)
