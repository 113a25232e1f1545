"""Drafts from a smaller model with the same tokenizer (Leviathan et al., 2023)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.drafts.acceptance import Acceptance
from megawatt.engines.decode.loop import Engine, run_step

# While drafts do not pay, a short one is tried after each pause, which doubles if that one fails too.
_TRIAL_LENGTH, _MIN_PAUSE, _MAX_PAUSE = 2, 4, 128


class Assistant:
    """Drafts tokens with the engine of a smaller model, whose step takes the fraction `cost` of the main model's.

    The engine's cache holds the prompt, and may grow to `max_length`.

    Its embedding has `vocab_size` tokens, which may be more or fewer than the model's.
    """

    def __init__(self, engine: Engine, vocab_size: int, max_length: int, cost: float) -> None:
        self._engine, self._vocab_size, self._max_length, self._cost = engine, vocab_size, max_length, cost
        self._acceptance = Acceptance(0.75, 0.8, 0.85)
        self._token_cost = cost  # of a guess and its verification
        self._unfed: list[int] = []  # the generated tokens that its cache lacks
        self._drafted = self._pause = self._pause_left = 0

    def length(self, limit: int, position_cost: float) -> int:
        limit = min(limit, self._max_length + 1 - self._engine.cache.lengths[0] - len(self._unfed))
        cost = self._token_cost = self._cost + position_cost
        if self._pause_left or not Acceptance(1.0).best_length(limit, cost):
            return 0
        return self._acceptance.best_length(limit, cost) or min(_TRIAL_LENGTH, limit)

    def draft(self, last: Tensor, length: int, vocab_size: int, guess: Callable[[Tensor, int], Tensor]) -> Tensor:
        unfed = torch.tensor([min(token, self._vocab_size - 1) for token in self._unfed], device="cpu")
        for tokens in unfed.to(last.device, non_blocking=True).split(MAX_POSITIONS):
            logits = run_step(self._engine, tokens, [0] * len(tokens))[-1:]
        fed = [last]
        for index in range(length):
            if index:
                known = fed[-1] if vocab_size <= self._vocab_size else fed[-1].clamp(max=self._vocab_size - 1)
                logits = run_step(self._engine, known, [0])
            extra = vocab_size - logits.shape[1]
            fed.append(guess(F.pad(logits, (0, extra), value=-torch.inf) if extra else logits, index))
        self._unfed, self._drafted = [], length
        return torch.cat(fed)

    def extend(self, tokens: Sequence[int]) -> None:
        self._pause_left, kept = max(self._pause_left - len(tokens), 0), 0
        if self._drafted:
            self._engine.check()
            kept = min(len(tokens), self._drafted) - 1  # the last guess was never fed
            self._engine.cache.rollback([self._drafted - 1 - kept])
            self._score(len(tokens) - 1)
        self._unfed, self._drafted = [*self._unfed, *tokens[kept:]], 0

    def _score(self, accepted: int) -> None:
        for index in range(min(accepted + 1, self._drafted)):
            self._acceptance.note(index < accepted)
        if accepted == self._drafted or self._acceptance.best_length(MAX_POSITIONS - 1, self._token_cost):
            self._pause = 0
        else:
            self._pause = self._pause_left = min(max(2 * self._pause, _MIN_PAUSE), _MAX_PAUSE)
