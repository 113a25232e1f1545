"""Finds the fastest candidate of each choice that the specs' exercises meet."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.errors import TritonError

from megawatt.extend.files import ops_of
from megawatt.harness.check import learned, outputs_of, upstream_for
from megawatt.measure.timing import time_side_by_side
from megawatt.ops.spec import all_specs
from megawatt.runtime.backends import Unsupported, use_backend
from megawatt.runtime.device import DeviceInfo
from megawatt.runtime.offline import compiling_for, dry_running_on
from megawatt.runtime.tuning import Trial

_MOST_WORKERS = 16
# Between two candidates' results, which differ in the order of their sums alone.
_TOLERANCE = 0.02

Pass = Callable[[], Sequence[torch.Tensor]]


class Use(NamedTuple):
    """One direction of an exercise, in terms that another process can be sent."""

    op: str
    exercise: int
    backward: bool


class Choice(NamedTuple):
    candidates: Sequence[Any]
    uses: list[Use]


class TuningResult(NamedTuple):
    best: Any
    gain: float  # over the first candidate that ran
    timed: int
    candidates: int


class Search:
    def __init__(self, card: DeviceInfo, ops: Sequence[str], files: Sequence[Path] = ()) -> None:
        """`files` define those ops that are a user's own."""
        self.card, self.files = card, files
        self.choices: dict[str, Choice] = {}
        self.decided: dict[str, Any] = {}
        self.unfit: set[tuple[str, Any]] = set()
        for op in ops:
            for exercise in range(len(all_specs()[op].exercises)):
                self._rehearse(Use(op, exercise, False))
                self._rehearse(Use(op, exercise, True))
        self.builds = [
            (use, key, config) for key, (configs, uses) in self.choices.items() for use in uses for config in configs
        ]

    def compile(self) -> Iterator[None]:
        """Fills Triton's disk cache on every core, and yields after each build."""
        workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _load, (self.files,))
        try:
            fitting = pool.map(functools.partial(_builds_and_fits, self.card), self.builds)
            for (_, key, config), fits in zip(self.builds, fitting, strict=True):
                if not fits:
                    self.unfit.add((key, config))
                yield
        finally:
            pool.shutdown(cancel_futures=True)

    def decide(self, key: str) -> TuningResult:
        """The candidate with the least geometric mean of its times. Later choices are timed with this one made."""
        candidates, uses = self.choices[key]
        times: dict[Any, list[float]] = {config: [] for config in candidates if (key, config) not in self.unfit}
        if not times:
            return TuningResult(candidates[0], 1.0, 0, len(candidates))
        for use in uses:
            with Trial(self.decided):
                run = _prepare(use, "cuda")
            runs = {config: functools.partial(_under, self.decided | {key: config}, run) for config in times}
            _check_agreement(key, runs)
            timings = time_side_by_side({repr(config): run for config, run in runs.items()}, rounds=2, round_ms=4.0)
            for config, found in times.items():
                found.append(timings[repr(config)].ms)
        means = {config: statistics.geometric_mean(found) for config, found in times.items()}
        self.decided[key] = best = min(means, key=means.__getitem__)
        return TuningResult(best, next(iter(means.values())) / means[best], len(means), len(candidates))

    def _rehearse(self, use: Use) -> None:
        with dry_running_on(self.card):
            try:
                run = _prepare(use, "meta")
                with Trial({}) as trial:
                    run()
            except Unsupported:  # the exercise is for another card
                return
        for key, candidates in trial.asked.items():
            self.choices.setdefault(key, Choice(candidates, [])).uses.append(use)


def _prepare(use: Use, device: str) -> Pass:
    spec = all_specs()[use.op]
    case, backend, dtype, call, backward = spec.exercises[use.exercise]
    inputs = case.inputs(dtype, device)

    def forward() -> Sequence[torch.Tensor]:
        with use_backend(backend):
            return outputs_of((call or spec.op)(**inputs))

    if not use.backward:
        return forward
    if not backward or not (leaves := list(learned(inputs).values())):
        return tuple
    outputs = forward()
    upstream = [torch.empty_like(output) for output in outputs] if device == "meta" else upstream_for(outputs)
    return lambda: torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)


def _load(files: Sequence[Path]) -> None:
    for path in files:
        ops_of(path)


def _under(choices: dict[str, Any], run: Pass) -> Sequence[torch.Tensor]:
    with Trial(choices):
        return run()


def _builds_and_fits(card: DeviceInfo, build: tuple[Use, str, Any]) -> bool:
    use, key, config = build
    with dry_running_on(card):
        run = _prepare(use, "meta")
    try:
        with compiling_for(card) as kernels:
            _under({key: config}, run)
    except (TritonError, RuntimeError):  # Triton's passes raise the latter
        return False
    return all(kernel.shared_bytes <= card.shared_bytes for kernel in kernels)


def _check_agreement(key: str, runs: dict[Any, Any]) -> None:
    expected: list[torch.Tensor] = []
    for config, run in runs.items():
        torch.manual_seed(0)  # for dropout
        found = [result.detach().float() for result in run()]
        expected = expected or found
        if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
            raise RuntimeError(f"{key}: {config} gives another result than {next(iter(runs))}, which is a bug")
