"""The loop for a call that needs Python between its steps: processors, criteria, scores, or the model's own."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megawatt.engines.decode.samplers import sampler_for
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.request import split_warpers


class Rules:
    """Chooses tokens as the stock loop does. Its processors and criteria see the same arguments, in the same order."""

    def __init__(self, call: GenerateCall) -> None:
        self.input_ids, processors, self._criteria, config, _ = call.prepared
        returns_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns_dict and config.output_logits else None
        self._sampling, self._processors = SamplingOptions(0, do_sample=bool(config.do_sample)), processors
        if self.scores is None:
            rest, self._sampling = split_warpers(call, self._sampling)
            self._processors = type(processors)(rest)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self._criteria)
        self._pad_token = config._pad_token_tensor.to(self.input_ids.device) if pads else None
        self._has_ended = self.input_ids.new_zeros(len(self.input_ids), dtype=torch.bool)
        self._sampler: TokenSampler | None = None
        self._step = 0

    @torch.no_grad()
    def choose(self, logits: Tensor) -> tuple[Tensor, list[int], bool]:
        """Returns the next tokens, on the device and on the host, and whether every row has ended."""
        logits = logits.to(self.input_ids.device, torch.float32, copy=True)
        scores = self._processors(self.input_ids, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        scores = scores.contiguous()
        self._sampler = self._sampler or sampler_for(self._sampling, self.input_ids, scores)
        tokens, self._step = self._sampler(scores, self._step), self._step + 1
        if self._pad_token is not None:
            tokens = torch.where(self._has_ended, self._pad_token, tokens)
        self.input_ids = torch.cat((self.input_ids, tokens[:, None]), 1)
        checks = [scores.amax(1).isfinite()] if self._sampling.do_sample else []
        self._has_ended = self._has_ended | self._criteria(self.input_ids, self.scores)
        on_host, has_ended, *are_finite = torch.stack((tokens, self._has_ended, *checks)).tolist()
        if not all(map(all, are_finite)):
            raise RuntimeError("cannot sample, since a row's scores contain nan or inf, or allow no token")
        return tokens, on_host, all(has_ended)

    def choose_one(self, logits: Tensor) -> tuple[Tensor, bool]:
        tokens, _, has_ended = self.choose(logits)
        return tokens.to(logits.device), has_ended


def stepwise(rules: Rules, logits: Tensor, step: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, list[int]]]:
    """Yields each step's tokens. `step` takes all the tokens so far, and returns the next logits."""
    while True:
        tokens, on_host, has_ended = rules.choose(logits)
        yield tokens, on_host
        if has_ended:
            return
        with torch.no_grad():
            logits = step(rules.input_ids)
