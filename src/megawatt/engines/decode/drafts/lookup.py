"""Prompt lookup decoding (Saxena, 2023): the draft is what followed the last tokens where they first occurred."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megawatt.engines.decode.drafts.acceptance import Acceptance


class PromptLookup:
    """Matches up to `max_ngram` tokens, and drafts up to `max_tokens`.

    Its guess costs nothing, so it is scored on every token, drafted or not.
    """

    def __init__(self, prompt: Sequence[int], max_tokens: int, max_ngram: int = 2) -> None:
        if max_tokens <= 0 or max_ngram <= 0:
            raise ValueError(f"prompt lookup needs a positive draft and n-gram size, got {max_tokens} and {max_ngram}")
        self._max_tokens, self._max_ngram = max_tokens, max_ngram
        self._tokens = array("i", prompt)
        self._bytes = bytearray(self._tokens)  # the same, for a fast search
        self._acceptance = Acceptance(0.4, 0.7, 0.8)
        self._source = self._matched = 0  # the index of the next guess, and how many tokens before it match
        self._match()

    def length(self, limit: int, position_cost: float) -> int:
        return self._acceptance.best_length(min(limit, self._max_tokens), position_cost) if self._matched else 0

    def draft(self, last: Tensor, length: int, vocab_size: int, guess: Callable[[Tensor, int], Tensor]) -> Tensor:
        # A copy that reaches the end goes on with its own tokens. A prompt's placeholders may lie beyond the logits.
        following = self._tokens[self._source : self._source + length]
        guesses = (min(following[at % len(following)], vocab_size - 1) for at in range(length))
        return torch.tensor([self._tokens[-1], *guesses], device="cpu").to(last.device, non_blocking=True)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            was_right = self._matched > 0 and self._tokens[self._source] == token
            if self._matched:
                self._acceptance.note(was_right)
            self._tokens.append(token)
            self._bytes += self._tokens[-1:].tobytes()
            if was_right and self._matched + 1 >= self._max_ngram:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._match()

    def _match(self) -> None:
        text, size, self._matched = self._bytes, self._tokens.itemsize, 0
        at = 0  # a longer n-gram first ends no earlier than a shorter one does
        for count in range(1, min(self._max_ngram, len(self._tokens) - 1) + 1):
            ngram = text[-count * size :]
            at = text.find(ngram, max(at - size, 0), -size)
            while at > 0 and at % size:
                at = text.find(ngram, at + 1, -size)
            if at < 0:
                return
            self._source, self._matched = at // size + count, count
