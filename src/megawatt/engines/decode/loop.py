"""Steps and draws, with the host running ahead of the device and learning of the tokens afterwards."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Protocol

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler

_AHEAD = 8  # steps: enough to ride out a slow host, and few to waste after the end
_FIRST_ROOM = 256  # tokens
_PARCEL = 4  # steps to a copy, where nobody watches


class Engine(Protocol):
    cache: KVCache

    @property
    def is_sound(self) -> bool:
        """Whether the device has reported nothing."""

    @property
    def sampler(self) -> type[TokenSampler]: ...

    def prefill(self, prompt: Tensor) -> Tensor:
        """Fp32 logits, for tokens that go into an empty cache."""

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        """Fp32 logits, for tokens that go into the cache at its length. It may do nothing if no row is running."""

    def check(self) -> None:
        """Raises what the device has reported."""


def begin(engine: Engine, prompt: Tensor, padding: list[int], expected: int) -> Tensor:
    """`expected` tokens may follow."""
    with torch.inference_mode(False), torch.no_grad():
        engine.cache.clear(padding)
        engine.cache.reserve(prompt.shape[1] + min(expected, _FIRST_ROOM))
        logits = engine.prefill(prompt)
    engine.cache.length = prompt.shape[1]
    return logits


def advance(engine: Engine, tokens: Tensor, running: Tensor | None = None) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        engine.cache.reserve(engine.cache.length + 1)
        logits = engine.step(tokens, running)
    engine.cache.length += 1
    return logits


class _Parcel:
    """Some steps' tokens, on their way to the host."""

    def __init__(self, steps: list[Tensor]) -> None:
        self.steps, self.arrival = steps, None
        self.on_host = (torch.stack(steps) if len(steps) > 1 else steps[0][None]).to("cpu", non_blocking=True)
        if steps[0].is_cuda:
            self.arrival = torch.cuda.current_stream(steps[0].device).record_event()

    def has_arrived(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def open(self) -> Iterator[tuple[Tensor, list[int]]]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return zip(self.steps, self.on_host.tolist(), strict=True)


def new_tokens(
    engine: Engine, prompt: Tensor, logits: Tensor, rules: SamplingOptions, watched: bool
) -> Generator[tuple[Tensor, list[int]], None, bool]:
    """Each step's tokens, on the device and on the host, from a prefill's logits on. Returns whether all rows ended."""
    if not rules.penalises_padding:
        is_padding = torch.arange(prompt.shape[1], device=prompt.device) < engine.cache.starts[:, None]
        prompt = torch.where(is_padding, prompt[:, -1:], prompt)
    sampler = engine.sampler(rules, prompt, logits.shape[1])
    size = 1 if watched or not prompt.is_cuda else _PARCEL
    parcels, drawn, unfinished = deque[_Parcel](), [], set(range(len(prompt)))
    for step in range(rules.most_tokens):
        drawn.append(tokens := sampler(logits, step))
        last = step + 1 == rules.most_tokens
        if len(drawn) == size or last:
            parcels.append(_Parcel(drawn))
            drawn = []
        while parcels and (last or len(parcels) * size > _AHEAD or parcels[0].has_arrived()):
            arrived = parcels.popleft().open()
            engine.check()
            for on_device, on_host in arrived:
                yield on_device, on_host
                unfinished -= {row for row in unfinished if on_host[row] in rules.end_tokens}
                if not unfinished:
                    return True
        if not last:
            logits = advance(engine, tokens, sampler.running)
    return False
