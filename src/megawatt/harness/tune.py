"""The autotuner: finds the fastest config for each tuning key that the specs' exercises reach."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.errors import TritonError

from megawatt.extend.files import ops_of
from megawatt.harness.check import differentiable_inputs, grad_outputs_for, outputs_of
from megawatt.measure.timing import time_side_by_side
from megawatt.ops.spec import all_specs
from megawatt.runtime.backends import Unsupported, use_backend
from megawatt.runtime.offline import compiling_for, dry_running_on
from megawatt.runtime.targets import DeviceInfo
from megawatt.runtime.tuning import Trial

_MAX_WORKERS = 16
# The relative error allowed between two configs' results, which differ only in summation order.
_TOLERANCE = 0.02

Pass = Callable[[], Sequence[torch.Tensor]]


class TuningCase(NamedTuple):
    """The forward or the backward of one exercise, in a form that can be pickled for a worker process."""

    op: str
    exercise: int
    backward: bool


class TuningChoice(NamedTuple):
    candidates: Sequence[Any]
    cases: list[TuningCase]


class TuningResult(NamedTuple):
    best: Any
    speedup: float  # over the first config that ran
    timed: int
    candidates: int


class Autotuner:
    def __init__(self, gpu: DeviceInfo, ops: Sequence[str], files: Sequence[Path] = ()) -> None:
        """Collects the tuning keys of `ops` by a dry run. `files` define any custom ops among them."""
        self.gpu, self.files = gpu, files
        self.choices: dict[str, TuningChoice] = {}
        self.decided: dict[str, Any] = {}
        self.rejected: set[tuple[str, Any]] = set()
        for op in ops:
            for exercise in range(len(all_specs()[op].exercises)):
                self._collect_keys(TuningCase(op, exercise, False))
                self._collect_keys(TuningCase(op, exercise, True))
        self.builds = [
            (tuning_case, key, config)
            for key, (configs, cases) in self.choices.items()
            for tuning_case in cases
            for config in configs
        ]

    def compile(self) -> Iterator[None]:
        """Fills Triton's disk cache on every core, and yields after each build."""
        workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _load_op_files, (self.files,))
        try:
            fitting = pool.map(functools.partial(_compiles_and_fits, self.gpu), self.builds)
            for (_, key, config), fits in zip(self.builds, fitting, strict=True):
                if not fits:
                    self.rejected.add((key, config))
                yield
        finally:
            pool.shutdown(cancel_futures=True)

    def decide(self, key: str) -> TuningResult:
        """Picks the config with the lowest geometric mean time. Later keys are timed with this choice in place."""
        candidates, cases = self.choices[key]
        times: dict[Any, list[float]] = {config: [] for config in candidates if (key, config) not in self.rejected}
        if not times:
            return TuningResult(candidates[0], 1.0, 0, len(candidates))
        for tuning_case in cases:
            with Trial(self.decided):
                run = _prepare(tuning_case, "cuda")
            runs = {config: functools.partial(_run_with_configs, self.decided | {key: config}, run) for config in times}
            _check_agreement(key, runs)
            timings = time_side_by_side({repr(config): run for config, run in runs.items()}, rounds=2, round_ms=4.0)
            for config, found in times.items():
                found.append(timings[repr(config)].ms)
        means = {config: statistics.geometric_mean(found) for config, found in times.items()}
        self.decided[key] = best = min(means, key=means.__getitem__)
        return TuningResult(best, next(iter(means.values())) / means[best], len(means), len(candidates))

    def _collect_keys(self, tuning_case: TuningCase) -> None:
        with dry_running_on(self.gpu):
            try:
                run = _prepare(tuning_case, "meta")
                with Trial({}) as trial:
                    run()
            except Unsupported:  # the exercise is for another GPU
                return
        for key, candidates in trial.asked.items():
            self.choices.setdefault(key, TuningChoice(candidates, [])).cases.append(tuning_case)


def _prepare(tuning_case: TuningCase, device: str) -> Pass:
    spec = all_specs()[tuning_case.op]
    case, backend, dtype, call, backward = spec.exercises[tuning_case.exercise]
    inputs = case.inputs(dtype, device)

    def forward() -> Sequence[torch.Tensor]:
        with use_backend(backend):
            return outputs_of((call or spec.op)(**inputs))

    if not tuning_case.backward:
        return forward
    if not backward or not (leaves := list(differentiable_inputs(inputs).values())):
        return tuple
    outputs = forward()
    grad_outputs = [torch.empty_like(output) for output in outputs] if device == "meta" else grad_outputs_for(outputs)
    return lambda: torch.autograd.grad(outputs, leaves, grad_outputs, retain_graph=True)


def _load_op_files(files: Sequence[Path]) -> None:
    for path in files:
        ops_of(path)


def _run_with_configs(choices: dict[str, Any], run: Pass) -> Sequence[torch.Tensor]:
    with Trial(choices):
        return run()


def _compiles_and_fits(gpu: DeviceInfo, build: tuple[TuningCase, str, Any]) -> bool:
    tuning_case, key, config = build
    with dry_running_on(gpu):
        run = _prepare(tuning_case, "meta")
    try:
        with compiling_for(gpu) as kernels:
            _run_with_configs({key: config}, run)
    except (TritonError, RuntimeError):  # Triton's passes raise the latter
        return False
    return all(kernel.fits(gpu) for kernel in kernels)


def _check_agreement(key: str, runs: Mapping[Any, Pass]) -> None:
    expected: list[torch.Tensor] = []
    for config, run in runs.items():
        torch.manual_seed(0)  # for dropout
        found = [result.detach().float() for result in run()]
        expected = expected or found
        if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
            raise RuntimeError(f"{key}: {config} gives a different result from {next(iter(runs))}, which is a bug")
