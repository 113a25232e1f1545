"""From logits to tokens, on the device, by the rules and in the order of transformers."""

from typing import NamedTuple

import torch
from torch import Tensor

_DRAWN_AT_ONCE = 1024  # steps


class SamplingOptions(NamedTuple):
    most_tokens: int
    fewest_tokens: int = 0  # before an end token
    end_tokens: tuple[int, ...] = ()
    pad_token: int = 0  # for a row that has ended
    repetition_penalty: float = 1.0
    samples: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalises_padding: bool = True  # as a repetition


class TokenSampler:
    """For one call. A token is where a uniform number falls among the kept probabilities, greatest first."""

    def __init__(self, rules: SamplingOptions, prompt: Tensor, vocabulary: int) -> None:
        self.rules, self.running = rules, prompt.new_ones(len(prompt), dtype=torch.int32)
        self.ends = torch.tensor(rules.end_tokens, dtype=torch.int64).to(prompt.device, non_blocking=True)
        self.seen = None
        if rules.repetition_penalty != 1:
            self.seen = prompt.new_zeros((len(prompt), vocabulary), dtype=torch.bool).scatter_(1, prompt, True)

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """[B] from contiguous fp32 [B, V]. Steps count from 0."""
        if not self.rules.samples:
            return self.pick(logits, None, step >= self.rules.fewest_tokens)
        if step % _DRAWN_AT_ONCE == 0:
            self.uniforms = torch.rand((_DRAWN_AT_ONCE, len(logits)), dtype=torch.float32, device=logits.device)
        return self.pick(logits, self.uniforms[step % _DRAWN_AT_ONCE], step >= self.rules.fewest_tokens)

    def pick(self, scores: Tensor, uniforms: Tensor | None, may_end: bool) -> Tensor:
        rules = self.rules
        if self.seen is not None:
            penalty = rules.repetition_penalty
            scores = torch.where(self.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if not may_end:
            ending = (torch.arange(scores.shape[1], device=scores.device)[:, None] == self.ends).any(1)
            scores = scores.masked_fill(ending, -torch.inf)
        tokens = scores.argmax(1) if uniforms is None else self._draw(scores / rules.temperature, uniforms)
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
        if rules.end_tokens:
            tokens = torch.where(self.running == 1, tokens, rules.pad_token)
            self.running &= (tokens[:, None] != self.ends).all(1)
        return tokens

    def _draw(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        rules = self.rules
        scores, tokens = (x.flip(1) for x in scores.sort(dim=1, stable=True))
        # In integers, whose sums repeat bit for bit.
        weights = ((scores - scores[:, :1]).exp().nan_to_num() * 2**32).long()
        if 0 < rules.top_k < scores.shape[1]:
            weights *= scores >= scores[:, rules.top_k - 1, None]
        if rules.top_p < 1:
            sums = weights.cumsum(1)
            weights *= sums - weights <= (sums[:, -1:].double() * rules.top_p).long()
        if rules.min_p:
            weights *= weights >= rules.min_p * 2**32
        sums = weights.cumsum(1)
        places = torch.searchsorted(sums, (sums[:, -1:].double() * uniforms[:, None]).long(), right=True)
        return tokens.gather(1, places.clamp(max=scores.shape[1] - 1))[:, 0]
