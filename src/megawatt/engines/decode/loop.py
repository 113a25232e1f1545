"""The decode loop. Tokens are sampled on the device, and the host runs ahead and receives them asynchronously."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache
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
            cache.reserve(rows, min(steps_left, MAX_RESERVED))
        logits = engine.step(tokens, rows, running)
    cache.advance(rows)
    return logits


class _TokenCopy:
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

    def note(self, step: int, tokens: list[int]) -> bool:
        """Notes a step's tokens, and returns whether every sequence has ended."""
        if not (eos_tokens := set(self._sampler.options.eos_tokens)).isdisjoint(tokens):
            for sequence, token in enumerate(tokens):
                if token in eos_tokens:
                    self.ended_at.setdefault(sequence, step)
        return len(self.ended_at) == self._size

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


def generate_tokens(
    engine: Engine, sampler: TokenSampler, logits: Tensor, options: LoopOptions
) -> Generator[tuple[Tensor, list[int]], None, bool]:
    """Yields each step's tokens, on the device and on the host, starting from the prompt's logits.

    Returns whether every row reached an EOS token.
    """
    batch, steps, can_end = _Batch(engine.cache, sampler), sampler.options.max_new_tokens, sampler.options.eos_tokens
    max_ahead = _MAX_STEPS_AHEAD if options.runs_ahead or not can_end else 0
    steps_per_copy = _STEPS_PER_COPY if logits.is_cuda and max_ahead and not options.streams else 1
    copies, sampled, received = deque[_TokenCopy](), [], 0
    for step in range(steps):
        sampled.append(tokens := sampler(logits, step))
        steps_left = steps - step - 1
        if len(sampled) == steps_per_copy or not steps_left:
            copies.append(_TokenCopy(batch.of_all(sampled)))
            sampled = []
        while copies and (not steps_left or len(copies) * steps_per_copy > max_ahead or copies[0].is_done()):
            arrived = copies.popleft().wait()
            engine.check()
            for on_device, on_host in arrived:
                yield on_device, on_host
                if batch.note(received, on_host):
                    return True
                received += 1
        if options.shrinks and (step + 1) % _SHRINK_INTERVAL == 0 and steps_left >= _MIN_STEPS_TO_SHRINK:
            tokens = batch.shrink(step - _SHRINK_INTERVAL, tokens)
        if steps_left:
            running = sampler.running if can_end and not options.feeds_finished else None
            logits = run_step(engine, tokens, batch.rows, running, steps_left)
    return False
