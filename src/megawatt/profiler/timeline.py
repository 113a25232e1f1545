"""Reads the GPU's kernels and the host's synchronizations from a trace of torch.profiler."""

import bisect
import itertools
import json
import math
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from megawatt.runtime import private
from megawatt.runtime.replay.static_graph import gc_disabled

OP_RANGE_PREFIX = "megawatt op "
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_API_CATEGORIES = ("cuda_runtime", "cuda_driver")
_ITEM_BYTES = {"BFloat16": 2, "Half": 2, "short": 2, "double": 8, "long": 8, "bool": 1, "char": 1, "Float8": 1}


class KernelEvent(NamedTuple):
    """A kernel, memcpy or memset. Times are in milliseconds."""

    name: str
    start: float
    ms: float  # without any overlap with earlier kernels, so that all add up to the busy time
    launched: float
    op: int | None = None  # the index of the op that launched it
    blocks: int = 0
    blocks_per_sm: int = 0  # the blocks that an SM holds at once
    bytes: int | None = None  # the size of its arguments, for a kernel from torch.compile


class HostSync(NamedTuple):
    ms: float
    op: int | None
    idle_after: float  # the GPU's idle time until the next sync


class _BlockingCall(NamedTuple):
    start: float
    ms: float
    op: int | None


class Timeline(NamedTuple):
    kernels: list[KernelEvent]
    syncs: list[HostSync]

    @property
    def busy_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def span_ms(self) -> float:
        return self.kernels[-1].start + self.kernels[-1].ms - self.kernels[0].start if self.kernels else 0.0

    def with_times_of(self, light: "Timeline") -> "Timeline":
        """Returns this timeline with the times of a lighter trace, wherever that one saw the same events."""
        kernels, syncs = self
        if [each.name for each in kernels] == [each.name for each in light.kernels]:
            kernels = [full._replace(ms=timed.ms) for full, timed in zip(kernels, light.kernels, strict=True)]
        if len(syncs) == len(light.syncs):
            syncs = [timed._replace(op=full.op) for full, timed in zip(syncs, light.syncs, strict=True)]
        return Timeline(kernels, syncs)


class KernelTracer:
    """Wraps torch.profiler. Without `with_cpu` it traces only the GPU, and hardly slows the host."""

    def __init__(self, with_cpu: bool, shapes: bool = False) -> None:
        if private.profiler_is_on():
            raise RuntimeError("torch.profiler is already running in this process")
        activities = [ProfilerActivity.CUDA, *[ProfilerActivity.CPU] * with_cpu]
        self._profiler, self._is_on = torch.profiler.profile(activities=activities, record_shapes=shapes), False

    def __enter__(self) -> "KernelTracer":
        with warnings.catch_warnings(action="ignore"):  # it warns about profiling cycles, and there is only one
            self._profiler.start()
        self._is_on = True
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._profiler.stop()

    def timeline(self) -> Timeline:
        # A long trace is millions of objects, none of which is garbage.
        with tempfile.TemporaryDirectory() as folder, gc_disabled():
            self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
            return timeline_of(trace["traceEvents"])


def timeline_of(events: Sequence[dict[str, Any]]) -> Timeline:
    events = sorted((event for event in events if event.get("ph") == "X"), key=lambda event: event["ts"])
    cpu_ops = {_argument(event, "External id"): event for event in events if event.get("cat") == "cpu_op"}
    calls = {_argument(event, "correlation"): event for event in events if event.get("cat") in _API_CATEGORIES}
    op_ranges = [
        event for event in events if event["name"].startswith(OP_RANGE_PREFIX) and event.get("cat") == "cpu_op"
    ]
    starts = [op_range["ts"] for op_range in op_ranges]
    cpu_ops.pop(None, None)

    def op_of(event: dict[str, Any]) -> int | None:
        """Finds an event's op, by its innermost CPU op's timestamp if any, since driver calls use another clock."""
        call = calls.get(_argument(event, "correlation"))
        if (origin := cpu_ops.get(_argument(event, "External id"), call)) is None:
            return None
        index = bisect.bisect_right(starts, origin["ts"]) - 1
        inside = index >= 0 and origin["ts"] <= op_ranges[index]["ts"] + op_ranges[index]["dur"]
        return int(op_ranges[index]["name"].removeprefix(OP_RANGE_PREFIX)) if inside else None

    kernels, busy_until = [], -math.inf
    for event in (event for event in events if event.get("cat") in _GPU_CATEGORIES):
        start, end = max(event["ts"], busy_until), max(event["ts"] + event["dur"], busy_until)
        launched = calls.get(_argument(event, "correlation"), event)["ts"]
        times = start / 1e3, (end - start) / 1e3, launched / 1e3
        moved = _argument_bytes(cpu_ops.get(_argument(event, "External id")))
        kernels.append(KernelEvent(event["name"], *times, op_of(event), *_blocks_of(event), moved))
        busy_until = end
    to_host = {_argument(e, "correlation") for e in events if e.get("cat") == "gpu_memcpy" and "DtoH" in e["name"]}
    blocking = [call for key, call in calls.items() if "Synchronize" in call["name"] or key in to_host]
    blocking_calls = [_BlockingCall(call["ts"] / 1e3, call["dur"] / 1e3, op_of(call)) for call in blocking]
    return Timeline(kernels, _host_syncs(kernels, blocking_calls))


def _host_syncs(kernels: Sequence[KernelEvent], calls: Sequence[_BlockingCall]) -> list[HostSync]:
    """Merges blocking calls that have no launch between them. A sync with no launch after it costs nothing."""
    launch_times, groups = sorted(kernel.launched for kernel in kernels), dict[int, list[_BlockingCall]]()
    last_launch = max((kernel.launched for kernel in kernels if "DtoH" not in kernel.name), default=-math.inf)
    for call in calls:
        groups.setdefault(bisect.bisect_right(launch_times, call.start), []).append(call)
    gaps = [later.start - earlier.start - earlier.ms for earlier, later in itertools.pairwise(kernels)]
    idle_before = [0.0, *itertools.accumulate(gaps)]  # up to the start of each kernel
    syncs = []
    for first, end in itertools.pairwise([*groups, len(kernels)]):
        if 0 < first < end and launch_times[first] <= last_launch:
            group, idle = groups[first], idle_before[end - 1] - idle_before[first - 1]
            syncs.append(HostSync(sum(call.ms for call in group), group[0].op, idle))
    return syncs


def _argument(event: dict[str, Any], name: str) -> Any:
    return event.get("args", {}).get(name)


def _blocks_of(event: dict[str, Any]) -> tuple[int, int]:
    """Returns a kernel's number of blocks, and how many an SM holds at once under Hopper's occupancy limits."""
    if (grid := _argument(event, "grid")) is None:
        return 0, 0
    threads, shared = math.prod(_argument(event, "block") or [1]), _argument(event, "shared memory") or 1
    registers = threads * (_argument(event, "registers per thread") or 1)
    return math.prod(grid), max(min(2048 // threads, 65_536 // registers, 233_472 // shared), 1)


def _argument_bytes(cpu_op: dict[str, Any] | None) -> int | None:
    if cpu_op is None or not cpu_op["name"].startswith("triton_") or not _argument(cpu_op, "Input Dims"):
        return None
    arguments = zip(_argument(cpu_op, "Input Dims"), _argument(cpu_op, "Input type"), strict=False)
    sizes = ((dims, next((n for word, n in _ITEM_BYTES.items() if word in kind), 4)) for dims, kind in arguments)
    return sum(math.prod(dims) * size for dims, size in sizes if dims)
