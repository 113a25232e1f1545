"""Token sampling on the device, with the logits processors of transformers, in their order."""

from typing import NamedTuple

import torch
from torch import Tensor

_UNIFORMS_PER_DRAW = 1024  # for each row


class SamplingOptions(NamedTuple):
    max_new_tokens: int
    min_new_tokens: int = 0  # before an EOS token
    eos_tokens: tuple[int, ...] = ()
    pad_token: int = 0  # for a row that has ended
    repetition_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalises_padding: bool = True  # whether padding tokens count for the repetition penalty


class TokenSampler:
    """Samples the tokens of one generate call, by inverse CDF over the kept probabilities in descending order."""

    def __init__(self, options: SamplingOptions, prompt: Tensor, vocab_size: int) -> None:
        self.options, self.running = options, prompt.new_ones(len(prompt), dtype=torch.int32)
        self.eos_tokens = torch.tensor(options.eos_tokens, dtype=torch.int64).to(prompt.device, non_blocking=True)
        self.uniforms: Tensor
        self.seen = None
        if options.repetition_penalty != 1:
            self.seen = prompt.new_zeros((len(prompt), vocab_size), dtype=torch.bool).scatter_(1, prompt, True)

    def keep(self, rows: Tensor) -> None:
        """Goes on with these rows alone, in this order."""
        self.running = self.running[rows]
        self.seen = None if self.seen is None else self.seen[rows]
        if self.options.do_sample:
            self.uniforms = self.uniforms[:, rows].contiguous()

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Returns tokens [B] for contiguous logits [B, V]. Steps count from 0."""
        if not self.options.do_sample:
            return self.select(logits, None, step >= self.options.min_new_tokens)
        if step % _UNIFORMS_PER_DRAW == 0:
            self.uniforms = torch.rand((_UNIFORMS_PER_DRAW, len(logits)), dtype=torch.float32, device=logits.device)
        return self.select(logits, self.uniforms[step % _UNIFORMS_PER_DRAW], step >= self.options.min_new_tokens)

    def select(self, scores: Tensor, uniforms: Tensor | None, allow_eos: bool) -> Tensor:
        options, scores = self.options, scores.float()
        if self.seen is not None:
            penalty = options.repetition_penalty
            scores = torch.where(self.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if not allow_eos:
            is_eos = (torch.arange(scores.shape[1], device=scores.device)[:, None] == self.eos_tokens).any(1)
            scores = scores.masked_fill(is_eos, -torch.inf)
        tokens = scores.argmax(1) if uniforms is None else self._sample(scores / options.temperature, uniforms)
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
        if options.eos_tokens:
            tokens = torch.where(self.running == 1, tokens, options.pad_token)
            self.running &= (tokens[:, None] != self.eos_tokens).all(1)
        return tokens

    def _sample(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        options = self.options
        scores, tokens = (x.flip(1) for x in scores.sort(dim=1, stable=True))
        # The weights are integers, so that their sums are deterministic.
        weights = ((scores - scores[:, :1]).exp().nan_to_num() * 2**32).long()
        if 0 < options.top_k < scores.shape[1]:
            weights *= scores >= scores[:, options.top_k - 1, None]
        if options.top_p < 1:
            cumulative = weights.cumsum(1)
            weights *= cumulative - weights <= (cumulative[:, -1:].double() * options.top_p).long()
        if options.min_p:
            weights *= weights >= options.min_p * 2**32
        cumulative = weights.cumsum(1)
        ranks = torch.searchsorted(cumulative, (cumulative[:, -1:].double() * uniforms[:, None]).long(), right=True)
        return tokens.gather(1, ranks.clamp(max=scores.shape[1] - 1))[:, 0]
