"""Timing of calls on a CUDA GPU."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from megawatt.runtime import private

Run = Callable[[], object]

_L2_FLUSH_BYTES = 256 << 20
_CYCLES_PER_MS = 2e6
_MAX_INITIAL_SLEEP_MS, _MAX_SLEEP_MS = 3.0, 12.0


class Timing(NamedTuple):
    ms: float  # GPU time, with the host running ahead
    host_ms: float  # host time to enqueue the call


def time_side_by_side(runs: Mapping[str, Run], *, rounds: int = 3, round_ms: float = 15.0) -> dict[str, Timing]:
    """Returns each run's median times from a cold L2. The runs are interleaved, with a pause before each.

    A sleep kernel keeps the GPU busy while a call is enqueued, as earlier work does inside a model, and is made longer
    if the host falls behind. So `ms` includes no launch gaps unless the call itself synchronizes.
    """
    flush = torch.empty(_L2_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    rough = {name: _rough_timing(run) for name, run in runs.items()}
    sleeps_ms = {name: min(2 * timing.host_ms + 0.1, _MAX_INITIAL_SLEEP_MS) for name, timing in rough.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            while True:
                # The power limit acts late, so without a pause each run would pay for the one before it.
                time.sleep(min(2 * max(round_ms, 3 * rough[name].ms), 250) / 1e3)
                repeats = max(int(round_ms / (rough[name].ms + sleeps_ms[name])), 3)
                ahead, behind = _time_round(run, flush, sleeps_ms[name], repeats)
                if len(ahead) > len(behind) or max(sleeps_ms[name], rough[name].host_ms) >= _MAX_SLEEP_MS:
                    break
                sleeps_ms[name] *= 2
            samples[name] += ahead or behind
    return {name: Timing(statistics.median(samples[name]), rough[name].host_ms) for name in runs}


def wall_ms(run: Run) -> float:
    """Returns the wall-clock time of one call, with a synchronize before and after it."""
    return _one_call(run).ms


def _time_round(run: Run, flush: torch.Tensor, sleep_ms: float, repeats: int) -> tuple[list[float], list[float]]:
    """Returns the times of the calls that were fully enqueued before the GPU began them, and those of the others."""
    events = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(repeats)]
    started_early = []
    for start, end in events:
        private.sleep_on_gpu(int(sleep_ms * _CYCLES_PER_MS))
        flush.zero_()
        start.record()
        run()
        end.record()
        started_early.append(start.query())
    torch.cuda.synchronize()
    times: tuple[list[float], list[float]] = [], []
    for (start, end), host_was_late in zip(events, started_early, strict=True):
        times[host_was_late].append(start.elapsed_time(end))
    return times


def _rough_timing(run: Run) -> Timing:
    calls = [_one_call(run) for _ in range(3)]
    if calls[-1].ms < 2:
        calls = [_one_call(run) for _ in range(15)]
    return Timing(*map(statistics.median, zip(*calls, strict=True)))


def _one_call(run: Run) -> Timing:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    enqueued = time.perf_counter()
    torch.cuda.synchronize()
    return Timing(1e3 * (time.perf_counter() - start), 1e3 * (enqueued - start))
