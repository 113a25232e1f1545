"""The decode loop of one row with drafts. Where it has none, it takes plain steps, one ahead of the host."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.drafts.sampling import DraftSampler
from megawatt.engines.decode.loop import Engine, TokenCopy, run_step
from megawatt.engines.decode.sampling import TokenSampler

Token = tuple[Tensor, list[int]]  # on the device, and on the host


class VerifyingEngine(Engine, Protocol):
    @property
    def position_cost(self) -> float:
        """Returns about what one more position of a row adds to a step, in plain steps."""


class Drafter(Protocol):
    def length(self, limit: int, position_cost: float) -> int:
        """Returns how many tokens are worth guessing now, which may be 0."""

    def draft(self, last: Tensor, length: int, vocab_size: int, guess: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Returns the last token and that many guesses. `guess` picks one from logits, given its index."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Takes the tokens of one step. After a draft, all but the last are its accepted guesses."""


class DraftLoop:
    """Yields each token, on the device and on the host, starting from the prompt's logits.

    `choose` replaces the sampler. It gets the logits [1, V] of each position that is generated, in order, and returns
    its token [1] and whether to stop. When the loop ends or is closed, the cache holds the tokens before the last.
    """

    def __init__(
        self,
        engine: VerifyingEngine,
        sampler: TokenSampler,
        logits: Tensor,
        drafter: Drafter,
        choose: Callable[[Tensor], tuple[Tensor, bool]] | None = None,
    ) -> None:
        if (rows := len(engine.cache.lengths)) != 1:
            raise ValueError(f"drafts need a batch of 1, got {rows}")
        self._engine, self._logits, self._drafter, self._choose = engine, logits, drafter, choose
        self._sampler, self._options, self._vocab_size = DraftSampler(sampler), sampler.options, logits.shape[1]
        self._prompt_length, self._copies = engine.cache.lengths[0], deque[TokenCopy]()
        self._last: Tensor  # the newest token, which has not been fed
        self.has_ended = False  # at an EOS token, or because `choose` said so

    def __iter__(self) -> Iterator[Token]:
        cache, count = self._engine.cache, 0
        with contextlib.suppress(GeneratorExit):
            for on_device, on_host in self._sampled() if self._choose is None else self._chosen(self._choose):
                count += 1
                self.has_ended |= on_host[0] in self._options.eos_tokens
                yield on_device, on_host
                if self.has_ended or count == self._options.max_new_tokens:
                    break
        cache.rollback([cache.lengths[0] - (self._prompt_length + count - 1)])

    @property
    def _steps_left(self) -> int:
        return self._options.max_new_tokens - 1 - (self._engine.cache.lengths[0] - self._prompt_length)

    def _sampled(self) -> Iterator[Token]:
        copies, sampler = self._copies, self._sampler
        self._sample(self._logits)
        while True:
            length = self._draft_length(sampler.max_positions)
            # A draft starts from the newest token, so the host must catch up first.
            if len(copies) > (0 if length or not self._steps_left else 1):
                ((on_device, on_host),) = copies.popleft().wait()
                self._engine.check()
                self._drafter.extend(on_host)
                yield on_device, on_host
            elif length:
                yield from self._verify(length)
            else:
                self._sample(self._step(self._last))

    def _sample(self, logits: Tensor) -> None:
        self._last = self._sampler.sample(logits)
        self._copies.append(TokenCopy(self._last[None]))

    def _verify(self, length: int) -> Iterator[Token]:
        fed = self._drafter.draft(self._last, length, self._vocab_size, self._sampler.guesser())
        sampled = self._sampler.sample_draft(self._step(fed), fed)
        on_host, guesses = sampled.tolist(), fed.tolist()[1:]
        self._engine.check()
        count = 1 + next((at for at, guess in enumerate(guesses) if guess != on_host[at]), length)
        self._sampler.accept(count)
        self._keep(on_host[:count], len(fed))
        for at in range(count):
            self._last = sampled[at : at + 1]
            yield self._last, on_host[at : at + 1]

    def _chosen(self, choose: Callable[[Tensor], tuple[Tensor, bool]]) -> Iterator[Token]:
        logits, guesses = self._logits, list[int]()
        while True:
            tokens: list[int] = []
            while tokens == guesses[: len(tokens)] and len(tokens) < len(logits):
                self._last, self.has_ended = choose(logits[len(tokens)][None])
                tokens += self._last.tolist()
                self._engine.check()
                yield self._last, tokens[-1:]
            self._keep(tokens, len(logits))
            length, fed = self._draft_length(MAX_POSITIONS), self._last
            if length:
                fed = self._drafter.draft(fed, length, self._vocab_size, lambda x, _: x.argmax(1))
            logits, guesses = self._step(fed), fed.tolist()[1:] if length else []

    def _draft_length(self, max_positions: int) -> int:
        limit = min(MAX_POSITIONS, max_positions, self._steps_left) - 1
        return self._drafter.length(limit, self._engine.position_cost)

    def _step(self, tokens: Tensor) -> Tensor:
        return run_step(self._engine, tokens, [0] * len(tokens), None, self._steps_left)

    def _keep(self, tokens: list[int], columns: int) -> None:
        self._engine.cache.rollback([columns - len(tokens)])
        self._drafter.extend(tokens)
