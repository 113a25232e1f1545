"""Samples the positions of a draft, each as the plain loop would once it had the tokens before it.

A guess is accepted if it equals the sample. A position has one uniform whatever was guessed, so the text does not
depend on the drafts at all, and its distribution is the model's.
"""

import copy
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.sampling import TokenSampler


class DraftSampler:
    """Wraps the sampler of one row. `step` counts the tokens that it has sampled and kept."""

    def __init__(self, sampler: TokenSampler) -> None:
        self._sampler, self.step = sampler, 0
        columns = torch.arange(MAX_POSITIONS, device=sampler.running.device)
        self._earlier = torch.minimum(columns[:, None], columns)
        self._seen: Tensor | None = None  # after each position of the last draft

    @property
    def max_positions(self) -> int:
        """Returns how many of the next tokens have one rule for EOS, and uniforms that have been drawn."""
        options, step = self._sampler.options, self.step
        drawn = -step % len(self._sampler.uniforms) if options.do_sample else sys.maxsize
        return min(drawn, options.min_new_tokens - step) if step < options.min_new_tokens else drawn

    def sample(self, logits: Tensor) -> Tensor:
        self.step += 1
        return self._sampler(logits, self.step - 1)

    def guesser(self) -> Callable[[Tensor, int], Tensor]:
        """Returns a function from an assistant's logits, and their index in its draft, to its guess.

        It shares the model's uniforms, so that an assistant which agrees with the model guesses its samples too.
        """
        branch = self._branch(1)
        return lambda logits, index: self._select(branch, logits, self.step + index)

    def sample_draft(self, logits: Tensor, fed: Tensor) -> Tensor:
        """Returns a token for each column of the step that was given `fed`. `accept` must follow."""
        count, branch = len(fed), self._branch(len(fed))
        if branch.seen is not None:
            self._seen = branch.seen.scatter_(1, fed[self._earlier[:count, :count]], True)
        return self._select(branch, logits, self.step)

    def accept(self, count: int) -> None:
        """Keeps the first tokens that `sample_draft` returned."""
        self.step += count
        if self._sampler.seen is not None and self._seen is not None:
            self._sampler.seen[0] = self._seen[count - 1]

    def _branch(self, rows: int) -> TokenSampler:
        branch = copy.copy(self._sampler)
        branch.options = branch.options._replace(pad_token=0)  # a guess after an EOS token is fed, so it must be valid
        branch.running = branch.running.new_ones(rows)
        branch.seen = None if branch.seen is None else branch.seen.repeat(rows, 1)
        return branch

    @staticmethod
    def _select(branch: TokenSampler, logits: Tensor, step: int) -> Tensor:
        uniforms = None
        if branch.options.do_sample:
            uniforms = branch.uniforms[step % len(branch.uniforms) :][: len(logits), 0]
        return branch.select(logits, uniforms, step >= branch.options.min_new_tokens)
