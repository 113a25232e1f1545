"""A benchmark of the longest sequence that a training step fits under a cap on the GPU's memory."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from megawatt.harness import loops
from megawatt.harness.contenders import Selection
from megawatt.harness.first_step import FirstStepCheck, Tolerance, contender_rows
from megawatt.harness.interleaving import Meter
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.resources import GIB
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import wall_ms

_JOB = loops.JOBS["qlora-8b"]._replace(label=loops.JOBS["qlora-8b"].label.rpartition(",")[0], rows=1)
JOBS = {"qlora-longest": _JOB, "qlora-offloaded": _JOB._replace(label=f"{_JOB.label} to the host", offloads=True)}
CAP_GIB = 24
_GRANULE = 256  # lengths are multiples of this
_RESOLUTION = 0.04  # the search ends once a length that fails is within this fraction of one that fits
_MAX_GROWTH = 4  # a line through two short lengths says little about far longer ones


class Fit(NamedTuple):
    length: int
    gib: float
    ms: float


def search(try_length: Callable[[int], Fit | None], start: int, limit: int) -> tuple[Fit | None, int | None]:
    """Returns the longest step that fitted and the shortest length that did not, between `start` and `limit`.

    A long step takes seconds, and one that fails ends early. So this extrapolates the peak memory to the cap, and after
    a failure backs off in growing steps, down to bisection.
    """
    fits: list[Fit] = []
    failures: list[int] = []
    length = start
    while True:
        if (fit := try_length(length)) is None:
            failures.append(length)
        else:
            fits.append(fit)
        if not fits:
            return None, start
        low, high = fits[-1].length, min(failures, default=None)
        gap = max(_round_down(_RESOLUTION * low), _GRANULE)
        if low == limit or (high is not None and high - low <= gap):
            return fits[-1], high
        if high is None:
            guess = min(_extrapolate(fits), _MAX_GROWTH * low)
        else:
            guess = max(high * (1 - _RESOLUTION * 2 ** (len(failures) - 1)), (low + high) / 2)
        length = min(max(_round_down(guess), low + gap), limit)


def _round_down(length: float) -> int:
    return int(length // _GRANULE) * _GRANULE


def _extrapolate(fits: list[Fit]) -> float:
    """Returns the length at which a line through the last two peaks reaches the cap, or else twice the last length."""
    last, before = fits[-1], fits[-2:][0]
    if last.gib <= before.gib:
        return 2 * last.length
    return last.length + (CAP_GIB - last.gib) * (last.length - before.length) / (last.gib - before.gib)


def bench_longest(name: str, _: Roofline, selection: Selection) -> Table:
    job, mode = JOBS[name], f"the longest row that a training step fits in {CAP_GIB} GiB"
    table, check = Table(name, job.label, mode, contender_rows(selection, job.packages)), FirstStepCheck(Tolerance())
    lengths: dict[str, int] = {}
    for row in table.rows:
        if not row.note:
            release_memory()
            with Meter(row).active():
                lengths[row.contender] = _measure(job, row, check)
    release_memory()
    best_peer = max((lengths.get(row.contender, 0) for row in table.rows if row.role == "peer"), default=0)
    for row in table.rows:
        if best_peer and lengths.get(row.contender):
            row.add_note(f"{lengths[row.contender] / best_peer:.2f}× the best peer's length")
    return table


def _measure(job: loops.LoopJob, row: Row, check: FirstStepCheck) -> int:
    """Fills in a contender's row, and returns its longest length, or 0 if it has none."""
    left_over, start = torch.cuda.memory_allocated(), job.lengths[0]
    with _capped(left_over + CAP_GIB * GIB):
        trainer = loops.LoopTrainer(job, row.contender)
        if not check.passes(row, trainer.first_step(job.full_batch(start))):
            return 0
        limit = job.architecture.config().max_position_embeddings
        fit, too_long = search(partial(_try_length, job, trainer, left_over), start, limit)
    if fit is None:
        row.add_note(f"{too_long:,} tokens do not fit")
        return 0
    beyond = "the model's limit" if too_long is None else f"and {too_long:,} do not"
    row.gib = fit.gib
    row.add_note(f"{fit.length:,} tokens fit, {beyond}; that step took {fit.ms / 1e3:.1f} s")
    return fit.length


def _try_length(job: loops.LoopJob, trainer: loops.LoopTrainer, left_over: int, length: int) -> Fit | None:
    trainer.optimizer.zero_grad()  # a step that failed may have left gradients
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    try:
        ms = wall_ms(partial(trainer.step, job.full_batch(length)))
    except torch.OutOfMemoryError:
        return None
    gib = (torch.cuda.max_memory_allocated() - left_over) / GIB
    return Fit(length, gib, ms) if gib <= CAP_GIB else None  # the cap does not apply to blocks reserved before it


@contextlib.contextmanager
def _capped(size: int) -> Iterator[None]:
    """Limits PyTorch's allocator to `size` bytes, or to the GPU's memory if that is less."""
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(min(size / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)
