"""Time on a CUDA card."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from megawatt.runtime import private

Run = Callable[[], object]

_L2_FLUSH_BYTES = 256 << 20
_CYCLES_PER_MS = 2e6
_USUAL_LEAD_MS, _LONGEST_LEAD_MS = 3.0, 12.0


class Timing(NamedTuple):
    ms: float  # on the card, with the host ahead of it
    host_ms: float  # to issue the call


def time_side_by_side(runs: Mapping[str, Run], *, rounds: int = 3, round_ms: float = 15.0) -> dict[str, Timing]:
    """Medians, from a cold L2. The runs take turns, with a rest before each.

    The card is held busy while a call is issued, as it is inside a model, and for longer if the host falls behind.
    So `ms` has no launch gaps in it unless the call itself waits for the card.
    """
    flush = torch.empty(_L2_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    rough = {name: _rough_timing(run) for name, run in runs.items()}
    leads = {name: min(2 * timing.host_ms + 0.1, _USUAL_LEAD_MS) for name, timing in rough.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            while True:
                # The power limit acts late, so without a rest each run would pay for the one before it.
                time.sleep(min(2 * max(round_ms, 3 * rough[name].ms), 250) / 1e3)
                repeats = max(int(round_ms / (rough[name].ms + leads[name])), 3)
                ahead, behind = _round(run, flush, leads[name], repeats)
                if len(ahead) > len(behind) or max(leads[name], rough[name].host_ms) >= _LONGEST_LEAD_MS:
                    break
                leads[name] *= 2
            samples[name] += ahead or behind
    return {name: Timing(statistics.median(samples[name]), rough[name].host_ms) for name in runs}


def wall_ms(run: Run) -> float:
    """One call, from an idle card until it is idle again."""
    return _one_call(run).ms


def _round(run: Run, flush: torch.Tensor, lead_ms: float, repeats: int) -> tuple[list[float], list[float]]:
    """The times of calls that were issued whole before the card began them, and of the others."""
    events = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(repeats)]
    begun = []
    for start, end in events:
        private.sleep_on_gpu(int(lead_ms * _CYCLES_PER_MS))
        flush.zero_()
        start.record()
        run()
        end.record()
        begun.append(start.query())
    torch.cuda.synchronize()
    times: tuple[list[float], list[float]] = [], []
    for (start, end), late in zip(events, begun, strict=True):
        times[late].append(start.elapsed_time(end))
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
    issued = time.perf_counter()
    torch.cuda.synchronize()
    return Timing(1e3 * (time.perf_counter() - start), 1e3 * (issued - start))
