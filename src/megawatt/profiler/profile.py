"""`profile`, and the single pass that a script gets."""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from megawatt.measure.resources import GIB, PowerWatch, joules_per_call
from megawatt.measure.roofline import Roofline, measured, published
from megawatt.measure.timing import Run as Call
from megawatt.measure.timing import wall_ms
from megawatt.profiler.counter import Counter
from megawatt.profiler.report import Profile
from megawatt.profiler.run import estimated, traced
from megawatt.profiler.summary import summarised
from megawatt.profiler.timeline import KernelTracer

_MOST_OPS = 300_000
_TIMED_MS, _TIMED_CALLS = 1000, 7
_CUT = f"Only the first {_MOST_OPS:,} ops were counted."
_ONCE = (
    "It ran once, warm-up included, and counting slows the host, so the idle time is too long."
    " For a steady step, call megawatt.profile(step)."
)


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Where the time, the bytes and the joules of `fn(*args, **kwargs)` go, and what would save the most.

    With a GPU, `fn` is called several times. If nothing runs on a GPU, as with meta tensors, the result is an estimate
    for the card that MEGAWATT_CARD names, or an H100.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    call = functools.partial(fn, *args, **kwargs)
    subject = getattr(call.func, "__name__", type(call.func).__name__)
    sheet = published()
    if torch.cuda.is_available():
        try:
            call()  # which compiles, and fills the allocator
        except RuntimeError as error:
            if "meta tensor" not in str(error):  # whose values counting can sometimes do without
                raise
            return _estimate(subject, counted(call), sheet)
        if torch.cuda.is_initialized() and (found := _measured(subject, call)) is not None:
            return found
    return _estimate(subject, counted(call), sheet)


def counted(call: Call) -> Counter:
    counter = Counter(_MOST_OPS)
    with counter.counting():
        call()
    return counter


def profile_once(subject: str, call: Call, sheet: Roofline) -> Profile:
    """For what must not run twice. `sheet` serves if nothing runs on a GPU."""
    if not torch.cuda.is_available():
        return _estimate(subject, counted(call), sheet)
    with PowerWatch() as power:
        start = time.perf_counter()
        counter, tracer = _traced(call, shapes=True)
        seconds = time.perf_counter() - start
    if not (timeline := tracer.timeline()).kernels:
        return _estimate(subject, counter, sheet)
    gib = torch.cuda.max_memory_allocated() / GIB
    run = traced(counter.settle(), counter.sites, _own_limits(), timeline)
    run.idle_ms, run.gib, run.joules = timeline.span_ms - timeline.busy_ms, gib, power.watts and power.watts * seconds
    return summarised(subject, run, [_ONCE, *[_CUT] * counter.is_full])


def _estimate(subject: str, counter: Counter, sheet: Roofline) -> Profile:
    notes = [f"{line} reads a meta tensor, and was given {value}." for line, value in counter.guesses.items()]
    return summarised(subject, estimated(counter.settle(), counter.sites, sheet), [*notes, *[_CUT] * counter.is_full])


def _measured(subject: str, call: Call) -> Profile | None:
    """The whole is timed with nothing watching, the busy time under a light trace, and each op under a full one."""
    times = list[float]()
    while len(times) < _TIMED_CALLS and sum(times) < _TIMED_MS:
        torch.cuda.reset_peak_memory_stats()
        times.append(wall_ms(call))
    wall, gib = statistics.median_low(times), torch.cuda.max_memory_allocated() / GIB
    with KernelTracer(marks=False) as light_tracer:
        wall_ms(call)
    if not (light := light_tracer.timeline()).kernels:
        return None
    joules = joules_per_call(call)
    counter, tracer = _traced(call, shapes="torch._inductor.runtime.triton_heuristics" in sys.modules)
    run = traced(counter.settle(), counter.sites, _own_limits(), tracer.timeline().timed_as(light))
    run.busy_ms, run.wall_ms, run.idle_ms = light.busy_ms, wall, max(wall - light.busy_ms, 0)
    run.gib, run.joules = gib, joules
    return summarised(subject, run, [_CUT] * counter.is_full)


def _traced(call: Call, shapes: bool) -> tuple[Counter, KernelTracer]:
    with KernelTracer(marks=True, shapes=shapes) as tracer:
        counter = Counter(_MOST_OPS, tracer.stop)
        with counter.counting():
            call()
        torch.cuda.synchronize()
    return counter, tracer


def _own_limits() -> Roofline:
    torch.cuda.empty_cache()
    with torch.inference_mode():
        return measured(torch.cuda.current_device())
