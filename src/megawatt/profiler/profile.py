"""The entry points: `profile` for a function, and `profile_once` for a script."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from megawatt.measure.resources import GIB, PowerMonitor, joules_per_call
from megawatt.measure.roofline import Roofline, measured, published
from megawatt.measure.timing import Run as Call
from megawatt.measure.timing import wall_ms
from megawatt.profiler.counter import OpCounter
from megawatt.profiler.report import Profile
from megawatt.profiler.run import estimated_run, traced_run
from megawatt.profiler.summary import summarise
from megawatt.profiler.timeline import KernelTracer

_MAX_OPS = 300_000
_TIMED_MS, _TIMED_CALLS = 1000, 7
_TRUNCATED_NOTE = f"Only the first {_MAX_OPS:,} ops were counted."
_SINGLE_RUN_NOTE = (
    "It ran once, warm-up included, and counting slows the host, so the idle time is too long."
    " For a steady step, call megawatt.profile(step)."
)


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Reports where the time, bytes and energy of `fn(*args, **kwargs)` go, and which changes would save the most.

    With a GPU, `fn` is called several times. If nothing runs on a GPU, as with meta tensors, the result is an estimate
    for the GPU that MEGAWATT_CARD names, or an H100.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    call = functools.partial(fn, *args, **kwargs)
    subject = getattr(call.func, "__name__", type(call.func).__name__)
    roofline = published()
    if torch.cuda.is_available():
        before = _allocated_bytes()
        try:
            call()  # the warm-up compiles kernels and fills the allocator's cache
        except RuntimeError as error:
            if "meta tensor" not in str(error):  # the op counter can stand in for some values of meta tensors
                raise
            return _estimate(subject, count_ops(call), roofline)
        if torch.cuda.is_initialized() and (found := _measure_on(_busiest_gpu(before), subject, call)) is not None:
            return found
    return _estimate(subject, count_ops(call), roofline)


def count_ops(call: Call) -> OpCounter:
    counter = OpCounter(_MAX_OPS)
    with counter.counting():
        call()
    return counter


def profile_once(subject: str, call: Call, roofline: Roofline) -> Profile:
    """Profiles a call that must not run twice. `roofline` is used for an estimate if nothing runs on a GPU."""
    if not torch.cuda.is_available():
        return _estimate(subject, count_ops(call), roofline)
    before = _allocated_bytes()
    with contextlib.ExitStack() as stack:
        monitors = [stack.enter_context(PowerMonitor(gpu)) for gpu in range(len(before))]
        start = time.perf_counter()
        counter, tracer = _trace(call, shapes=True)
        seconds = time.perf_counter() - start
    if not (timeline := tracer.timeline()).kernels:
        return _estimate(subject, counter, roofline)
    with torch.cuda.device(gpu := _busiest_gpu(before)):
        gib, power = torch.cuda.max_memory_allocated() / GIB, monitors[gpu]
        run = traced_run(counter.finish(), counter.sites, _measured_roofline(), timeline)
    run.idle_ms, run.gib, run.joules = timeline.span_ms - timeline.busy_ms, gib, power.watts and power.watts * seconds
    return summarise(subject, run, [_SINGLE_RUN_NOTE, *[_TRUNCATED_NOTE] * counter.is_full])


def _estimate(subject: str, counter: OpCounter, roofline: Roofline) -> Profile:
    notes = [f"{line} reads a meta tensor, and was given {value}." for line, value in counter.assumed_values.items()]
    return summarise(
        subject,
        estimated_run(counter.finish(), counter.sites, roofline),
        [*notes, *[_TRUNCATED_NOTE] * counter.is_full],
    )


def _allocated_bytes() -> list[int]:
    """Returns what each GPU has allocated so far, freed memory included."""
    stats = map(torch.cuda.memory_stats, range(torch.cuda.device_count()))
    return [each.get("allocated_bytes.all.allocated", 0) for each in stats]


def _busiest_gpu(before: Sequence[int]) -> int:
    """Returns the GPU that has allocated most since `before`, or else the current one."""
    gains = [now - then for now, then in zip(_allocated_bytes(), before, strict=True)]
    current = torch.cuda.current_device()
    return max(range(len(gains)), key=lambda gpu: (gains[gpu], gpu == current))


def _measure_on(gpu: int, subject: str, call: Call) -> Profile | None:
    if gpu == (own := torch.cuda.current_device()):
        return _measure(subject, call)

    def on_its_own_gpu() -> object:
        with torch.cuda.device(own):
            return call()

    with torch.cuda.device(gpu):
        return _measure(subject, on_its_own_gpu)


def _measure(subject: str, call: Call) -> Profile | None:
    """Measures the wall time with no tracing, the busy time in a GPU-only trace, and each op in a full trace."""
    times = list[float]()
    while len(times) < _TIMED_CALLS and sum(times) < _TIMED_MS:
        torch.cuda.reset_peak_memory_stats()
        times.append(wall_ms(call))
    wall, gib = statistics.median_low(times), torch.cuda.max_memory_allocated() / GIB
    with KernelTracer(with_cpu=False) as gpu_tracer:
        wall_ms(call)
    if not (gpu_only := gpu_tracer.timeline()).kernels:
        return None
    joules = joules_per_call(call)
    counter, tracer = _trace(call, shapes="torch._inductor.runtime.triton_heuristics" in sys.modules)
    run = traced_run(counter.finish(), counter.sites, _measured_roofline(), tracer.timeline().with_times_of(gpu_only))
    run.busy_ms, run.wall_ms, run.idle_ms = gpu_only.busy_ms, wall, max(wall - gpu_only.busy_ms, 0)
    run.gib, run.joules = gib, joules
    return summarise(subject, run, [_TRUNCATED_NOTE] * counter.is_full)


def _trace(call: Call, shapes: bool) -> tuple[OpCounter, KernelTracer]:
    with KernelTracer(with_cpu=True, shapes=shapes) as tracer:
        counter = OpCounter(_MAX_OPS, tracer.stop)
        with counter.counting():
            call()
        torch.cuda.synchronize()
    return counter, tracer


def _measured_roofline() -> Roofline:
    torch.cuda.empty_cache()
    with torch.inference_mode():
        return measured(torch.cuda.current_device())
