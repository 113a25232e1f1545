"""The decode loop. Tokens are sampled on the device, and the host runs ahead and receives them asynchronously."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Protocol

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler

_MAX_STEPS_AHEAD = 8  # enough to hide a slow host, and few to waste after the last EOS
_MAX_INITIAL_RESERVE = 256  # tokens
_STEPS_PER_COPY = 4  # device-to-host, when not streaming


class Engine(Protocol):
    cache: KVCache

    @property
    def is_healthy(self) -> bool:
        """Returns whether the device has reported no fault."""

    @property
    def sampler(self) -> type[TokenSampler]: ...

    def prefill(self, prompt: Tensor) -> Tensor:
        """Writes the prompt into the empty KV cache, and returns the last position's fp32 logits."""

    def step(self, tokens: Tensor, running: Tensor | None) -> Tensor:
        """Appends the tokens to the KV cache, and returns fp32 logits. It may do nothing if no row is running."""

    def check(self) -> None:
        """Raises any fault that the device has reported."""


def run_prefill(engine: Engine, prompt: Tensor, padding: list[int], max_new_tokens: int) -> Tensor:
    """Clears the KV cache, reserves room for the first new tokens, and returns the prompt's last logits."""
    with torch.inference_mode(False), torch.no_grad():
        engine.cache.clear(padding)
        engine.cache.reserve(prompt.shape[1] + min(max_new_tokens, _MAX_INITIAL_RESERVE))
        logits = engine.prefill(prompt)
    engine.cache.length = prompt.shape[1]
    return logits


def run_step(engine: Engine, tokens: Tensor, running: Tensor | None = None) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        engine.cache.reserve(engine.cache.length + 1)
        logits = engine.step(tokens, running)
    engine.cache.length += 1
    return logits


class _TokenCopy:
    """An asynchronous device-to-host copy of some steps' tokens."""

    def __init__(self, steps: list[Tensor]) -> None:
        self.steps, self.event = steps, None
        self.on_host = (torch.stack(steps) if len(steps) > 1 else steps[0][None]).to("cpu", non_blocking=True)
        if steps[0].is_cuda:
            self.event = torch.cuda.current_stream(steps[0].device).record_event()

    def is_done(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> Iterator[tuple[Tensor, list[int]]]:
        if self.event is not None:
            self.event.synchronize()
        return zip(self.steps, self.on_host.tolist(), strict=True)


def generate_tokens(
    engine: Engine, prompt: Tensor, logits: Tensor, options: SamplingOptions, streaming: bool
) -> Generator[tuple[Tensor, list[int]], None, bool]:
    """Yields each step's tokens, on the device and on the host, starting from the prefill's logits.

    Returns whether every row reached an EOS token.
    """
    if not options.penalises_padding:
        is_padding = torch.arange(prompt.shape[1], device=prompt.device) < engine.cache.starts[:, None]
        prompt = torch.where(is_padding, prompt[:, -1:], prompt)
    sampler = engine.sampler(options, prompt, logits.shape[1])
    steps_per_copy = 1 if streaming or not prompt.is_cuda else _STEPS_PER_COPY
    copies, sampled, unfinished = deque[_TokenCopy](), [], set(range(len(prompt)))
    for step in range(options.max_new_tokens):
        sampled.append(tokens := sampler(logits, step))
        is_last = step + 1 == options.max_new_tokens
        if len(sampled) == steps_per_copy or is_last:
            copies.append(_TokenCopy(sampled))
            sampled = []
        while copies and (is_last or len(copies) * steps_per_copy > _MAX_STEPS_AHEAD or copies[0].is_done()):
            steps = copies.popleft().wait()
            engine.check()
            for on_device, on_host in steps:
                yield on_device, on_host
                unfinished -= {row for row in unfinished if on_host[row] in options.eos_tokens}
                if not unfinished:
                    return True
        if not is_last:
            logits = run_step(engine, tokens, sampler.running)
    return False
