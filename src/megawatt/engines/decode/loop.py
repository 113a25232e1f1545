"""The decode loop. Tokens are sampled on the device, and the host runs ahead and receives them asynchronously."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache, max_repeats
from megawatt.engines.decode.sampling import TokenSampler

MAX_RESERVED = 256  # tokens of each row, ahead of its length
_MAX_STEPS_AHEAD = 8  # enough to hide a slow host, and few to waste after the last EOS
_STEPS_PER_COPY = 4  # device-to-host, when not streaming
# A batch shrinks only at these steps, and by the rows that had ended one interval earlier. The host is sure to know of
# those, so the kernels that run, and with them the rounding, do not depend on its timing.
_SHRINK_INTERVAL = 16
_COLUMN_BUCKETS = (16, 32, 64, 128)
_MIN_STEPS_TO_SHRINK = 64  # that may be left; fewer would not repay a capture


class Engine(Protocol):
    cache: DecodeCache

    @property
    def is_healthy(self) -> bool:
        """Returns whether the device has reported no fault."""

    def step(self, tokens: Tensor, rows: list[int], running: Tensor | None) -> Tensor:
        """Feeds `tokens[i]` to row `rows[i]`, and returns logits [C, V], which the next step may overwrite.

        A column whose flag in `running` is 0 gets meaningless logits, and its row's state may be anything after.
        """

    def check(self) -> None:
        """Raises any fault that the device has reported."""


class LoopOptions(NamedTuple):
    streams: bool = False  # each step's tokens are sent to the host at once
    runs_ahead: bool = True  # some steps may run after the last EOS token, before the host learns of it
    feeds_finished: bool = False  # a row that has ended goes on with padding, as in the stock loop
    shrinks: bool = False  # rows that have ended may leave the batch


def run_step(
    engine: Engine, tokens: Tensor, rows: list[int], running: Tensor | None = None, steps_left: int = MAX_RESERVED
) -> Tensor:
    cache = engine.cache
    with torch.inference_mode(False), torch.no_grad():
        if not cache.has_room(rows):
            cache.reserve(rows, max(min(steps_left, MAX_RESERVED), max_repeats(rows)))
        logits = engine.step(tokens, rows, running)
    cache.advance(rows)
    return logits


class TokenCopy:
    """An asynchronous device-to-host copy of some steps' tokens, [steps, batch]."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens, self.on_host = tokens, tokens.to("cpu", non_blocking=True)
        self.event = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def is_done(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> Iterator[tuple[Tensor, list[int]]]:
        if self.event is not None:
            self.event.synchronize()
        return zip(self.tokens, self.on_host.tolist(), strict=True)


class _Batch:
    """The sequences that still have a column. Column i is row i of the cache, and sequence `sequences[i]`."""

    def __init__(self, cache: DecodeCache, sampler: TokenSampler) -> None:
        self._cache, self._sampler, self._size = cache, sampler, len(cache.lengths)
        self.rows = self._sequences = list(range(self._size))
        self._index: Tensor | None = None
        self.ended_at: dict[int, int] = {}  # the step of each sequence's EOS token

    @property
    def has_ended(self) -> bool:
        return len(self.ended_at) == self._size

    def note(self, step: int, tokens: list[int]) -> None:
        if not (eos_tokens := set(self._sampler.options.eos_tokens)).isdisjoint(tokens):
            for sequence, token in enumerate(tokens):
                if token in eos_tokens:
                    self.ended_at.setdefault(sequence, step)

    def of_all(self, steps: Sequence[Tensor]) -> Tensor:
        """Returns some steps' tokens as [steps, batch], with padding for the sequences that have left."""
        tokens = torch.stack(list(steps)) if len(steps) > 1 else steps[0][None]
        if self._index is None:
            return tokens
        padding = tokens.new_full((len(tokens), self._size), self._sampler.options.pad_token)
        return padding.index_copy_(1, self._index, tokens)

    def shrink(self, step: int, tokens: Tensor) -> Tensor:
        """Drops sequences that had ended by a step, if the others fit a smaller bucket. Returns the others' tokens."""
        has_ended = [self.ended_at.get(sequence, step + 1) <= step for sequence in self._sequences]
        columns = next((each for each in _COLUMN_BUCKETS if each >= has_ended.count(False)), len(self.rows))
        if 2 * columns > len(self.rows):
            return tokens
        order = sorted(self.rows, key=has_ended.__getitem__)
        with torch.inference_mode(False):
            self._cache.reorder([*order, *range(len(order), self._size)])
        self._cache.begin(dict.fromkeys(range(columns, len(order)), 0), 0)  # their pages are free for the others
        self.rows, self._sequences = self.rows[:columns], [self._sequences[column] for column in order[:columns]]
        kept, self._index = torch.tensor([order[:columns], self._sequences], device="cpu").to(tokens.device)
        self._sampler.keep(kept)
        return tokens[kept]


class DecodeLoop:
    """Yields each step's tokens, on the device and on the host, starting from the prompt's logits."""

    def __init__(self, engine: Engine, sampler: TokenSampler, logits: Tensor, options: LoopOptions) -> None:
        self._engine, self._sampler, self._options = engine, sampler, options
        self._batch, self._steps_left = _Batch(engine.cache, sampler), sampler.options.max_new_tokens
        may_end_early = options.streams or sampler.options.eos_tokens
        self._max_ahead = _MAX_STEPS_AHEAD if options.runs_ahead or not may_end_early else 0
        self._steps_per_copy = _STEPS_PER_COPY if logits.is_cuda and self._max_ahead and not options.streams else 1
        self._copies, self._uncopied, self._step = deque[TokenCopy](), list[Tensor](), 0
        self._sample(logits)

    @property
    def has_ended(self) -> bool:
        """Returns whether every row has reached an EOS token."""
        return self._batch.has_ended

    def launch_ahead(self) -> None:
        """Queues as many of the first steps as may run before the host sees a token."""
        while self._steps_left and self._step <= self._max_ahead:
            self._launch()

    def __iter__(self) -> Iterator[tuple[Tensor, list[int]]]:
        copies, received = self._copies, 0
        while copies or self._steps_left:
            is_far_ahead = not self._steps_left or len(copies) * self._steps_per_copy > self._max_ahead
            if not (copies and (is_far_ahead or copies[0].is_done())):
                self._launch()
                continue
            arrived = copies.popleft().wait()
            self._engine.check()
            for on_device, on_host in arrived:
                yield on_device, on_host
                self._batch.note(received, on_host)
                if self.has_ended:
                    return
                received += 1

    def _launch(self) -> None:
        options, tokens = self._options, self._tokens
        if options.shrinks and self._step % _SHRINK_INTERVAL == 0 and self._steps_left >= _MIN_STEPS_TO_SHRINK:
            tokens = self._batch.shrink(self._step - 1 - _SHRINK_INTERVAL, tokens)
        running = self._sampler.running if self._sampler.options.eos_tokens and not options.feeds_finished else None
        self._sample(run_step(self._engine, tokens, self._batch.rows, running, self._steps_left))

    def _sample(self, logits: Tensor) -> None:
        self._tokens = self._sampler(logits, self._step)
        self._uncopied.append(self._tokens)
        self._step, self._steps_left = self._step + 1, self._steps_left - 1
        if len(self._uncopied) == self._steps_per_copy or not self._steps_left:
            self._copies.append(TokenCopy(self._batch.of_all(self._uncopied)))
            self._uncopied = []
