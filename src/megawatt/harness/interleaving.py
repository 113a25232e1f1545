"""Times contenders in alternation, so that a change in the host's speed affects all of them alike."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from megawatt.harness.bench import first_line
from megawatt.harness.first_step import FirstStep, FirstStepCheck, Tolerance
from megawatt.harness.results import Row
from megawatt.harness.training import release_memory
from megawatt.measure.resources import GIB, PowerMonitor, joules_per_call
from megawatt.measure.timing import Run, wall_ms

_LONG_RUN_MS = 1500  # NVML's counter updates every 100 ms, so a shorter run has to be repeated for its energy
_ENERGY_SECONDS = 0.6
_STEPS_THAT_MAY_COMPILE = 5


class Budget(NamedTuple):
    """A contender's timed runs end when either limit is reached."""

    runs: int
    seconds: float = math.inf


class Meter:
    """Measures one contender while the others' models are on the GPU too, and excludes their memory.

    Time and energy are for one of a run's `steps`. It is also charged the `shared_bytes` that it uses with others.
    """

    def __init__(self, row: Row, steps: int = 1, shared_bytes: int = 0) -> None:
        self.row, self.steps = row, steps
        self.run: Run | None = None  # None until it is ready to be timed, and after a failure
        self.times: list[float] = []
        self._joules: list[float] = []
        self._peaks: list[int] = []
        self._allocated = self._peak = self._shared_bytes = shared_bytes

    @contextmanager
    def active(self) -> Iterator[None]:
        """Charges allocations inside to this contender. A peer's exception becomes its row's note; ours is raised."""
        allocated_by_others = torch.cuda.memory_allocated() - self._allocated
        torch.cuda.reset_peak_memory_stats()
        try:
            yield
        except Exception as error:
            if self.row.role == "ours":
                raise
            self.run, self.row.note = None, first_line(error)
        # It may free what others allocated, as torch.compile does with cuBLAS's workspaces.
        self._allocated = max(torch.cuda.memory_allocated() - allocated_by_others, self._shared_bytes)
        self._peak = torch.cuda.max_memory_allocated() - allocated_by_others

    def time_once(self, read_joules: Callable[[], float] | None) -> None:
        if self.times and max(self.times) < _LONG_RUN_MS:
            read_joules = None  # NVML would not be used, and a short run would start cold after its wait
        if (run := self.run) is not None:
            with self.active():
                before = read_joules() if read_joules else 0.0
                self.times.append(wall_ms(run))
                self._joules += [read_joules() - before] if read_joules else []
            self._peaks.append(self._peak)

    @property
    def step_times(self) -> list[float]:
        return [ms / self.steps for ms in self.times]

    def summarise(self, run: Run) -> None:
        ms, steps = statistics.median(self.times), self.steps
        is_long = self._joules and ms > _LONG_RUN_MS
        joules = statistics.median(self._joules) if is_long else joules_per_call(run, _ENERGY_SECONDS)
        self.row.ms, self.row.gib, self.row.joules = ms / steps, max(self._peaks) / GIB, joules and joules / steps


def time_interleaved(meters: Sequence[Meter], budget: Budget) -> None:
    """Fills in the rows of the meters that have a run."""
    read_joules = PowerMonitor().read  # read between runs, since a polling thread would slow a host-bound one
    for index in range(budget.runs):
        for meter in reversed(meters) if index % 2 else meters:
            if sum(meter.times) < 1e3 * budget.seconds:
                meter.time_once(read_joules)
    stock = next((meter.step_times for meter in meters if meter.row.contender == "stock"), [])
    for meter in meters:
        if meter.run is not None:
            if meter.row.contender != "stock":
                meter.row.add_note(_paired_speedup_note(stock, meter.step_times))
            with meter.active():
                meter.summarise(meter.run)


def time_training(
    rows: Sequence[Row],
    start: Callable[[str], tuple[FirstStep, Run]],
    warmup: int,
    budget: Budget,
    tolerance: Tolerance,
) -> None:
    """Checks, warms up and times the rows that have no note yet.

    `start(contender)` takes a first step, and returns its figures and a function that takes the next step.
    """
    meters, check = [Meter(row) for row in rows if not row.note], FirstStepCheck(tolerance)

    def warm_up(meter: Meter) -> None:
        first, step = start(meter.row.contender)
        if check.passes(meter.row, first):
            for _ in range(warmup - 1):
                step()
            meter.run = step

    release_memory()
    for meter in meters:
        with meter.active():
            warm_up(meter)
            release_memory()
    time_interleaved(meters, budget)
    for meter in meters:
        if meter.run is not None and (later := meter.times[max(_STEPS_THAT_MAY_COMPILE - warmup, 0) :]):
            meter.row.add_note(f"slowest step after the fifth {max(later):.0f} ms")


def _paired_speedup_note(stock: Sequence[float], times: Sequence[float]) -> str:
    """Describes the speedup over stock from ratios within rounds.

    Runs of one round share their batch and the host's state, so these vary less than a ratio of medians.
    """
    ratios = [theirs / ours for theirs, ours in zip(stock, times, strict=False)]
    if len(ratios) < 2:
        return ""
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f}× stock in {len(ratios)} paired runs (quartiles {low:.2f} to {high:.2f})"
