"""What the card ran and when the host waited for it, from a trace of torch.profiler."""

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
from megawatt.runtime.replay.static_graph import no_collection

MARK = "megawatt op "
_ON_CARD = ("kernel", "gpu_memcpy", "gpu_memset")
_CALLS = ("cuda_runtime", "cuda_driver")
_ITEM_BYTES = {"BFloat16": 2, "Half": 2, "short": 2, "double": 8, "long": 8, "bool": 1, "char": 1, "Float8": 1}


class Kernel(NamedTuple):
    """Or a copy. Times are in milliseconds."""

    name: str
    start: float
    ms: float  # without what overlaps an earlier one, so that all add up to the busy time
    issued: float
    op: int | None = None  # the index in its mark
    blocks: int = 0
    resident: int = 0  # the blocks that a multiprocessor holds at once
    bytes: int | None = None  # of its arguments, for one of torch.compile's


class Wait(NamedTuple):
    ms: float
    op: int | None
    idle_after: float  # on the card, until the next wait


class Timeline(NamedTuple):
    kernels: list[Kernel]
    waits: list[Wait]

    @property
    def busy_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def span_ms(self) -> float:
        return self.kernels[-1].start + self.kernels[-1].ms - self.kernels[0].start if self.kernels else 0.0

    def timed_as(self, light: "Timeline") -> "Timeline":
        """With the times of a trace that disturbed the call less, wherever that saw the same things."""
        kernels, waits = self
        if [each.name for each in kernels] == [each.name for each in light.kernels]:
            kernels = [own._replace(ms=true.ms) for own, true in zip(kernels, light.kernels, strict=True)]
        if len(waits) == len(light.waits):
            waits = [true._replace(op=own.op) for own, true in zip(waits, light.waits, strict=True)]
        return Timeline(kernels, waits)


class KernelTracer:
    """Without `marks` it follows the card alone, and hardly slows the host."""

    def __init__(self, marks: bool, shapes: bool = False) -> None:
        if private.profiler_is_on():
            raise RuntimeError("torch.profiler is already running in this process")
        activities = [ProfilerActivity.CUDA, *[ProfilerActivity.CPU] * marks]
        self._profiler, self._is_on = torch.profiler.profile(activities=activities, record_shapes=shapes), False

    def __enter__(self) -> "KernelTracer":
        with warnings.catch_warnings(action="ignore"):  # about cycles, of which there is one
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
        with tempfile.TemporaryDirectory() as folder, no_collection():
            self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
            return timeline_of(trace["traceEvents"])


def timeline_of(events: Sequence[dict[str, Any]]) -> Timeline:
    events = sorted((event for event in events if event.get("ph") == "X"), key=lambda event: event["ts"])
    hosts = {_argument(event, "External id"): event for event in events if event.get("cat") == "cpu_op"}
    calls = {_argument(event, "correlation"): event for event in events if event.get("cat") in _CALLS}
    marks = [event for event in events if event["name"].startswith(MARK) and event.get("cat") == "cpu_op"]
    starts = [mark["ts"] for mark in marks]
    hosts.pop(None, None)

    def op_of(event: dict[str, Any]) -> int | None:
        """By the innermost op's own time where there is one, since the driver's calls have another clock."""
        call = calls.get(_argument(event, "correlation"))
        if (origin := hosts.get(_argument(event, "External id"), call)) is None:
            return None
        at = bisect.bisect_right(starts, origin["ts"]) - 1
        inside = at >= 0 and origin["ts"] <= marks[at]["ts"] + marks[at]["dur"]
        return int(marks[at]["name"].removeprefix(MARK)) if inside else None

    kernels, reached = [], -math.inf
    for event in (event for event in events if event.get("cat") in _ON_CARD):
        start, end = max(event["ts"], reached), max(event["ts"] + event["dur"], reached)
        issued = calls.get(_argument(event, "correlation"), event)["ts"]
        times = start / 1e3, (end - start) / 1e3, issued / 1e3
        moved = _argument_bytes(hosts.get(_argument(event, "External id")))
        kernels.append(Kernel(event["name"], *times, op_of(event), *_blocks_of(event), moved))
        reached = end
    to_host = {_argument(e, "correlation") for e in events if e.get("cat") == "gpu_memcpy" and "DtoH" in e["name"]}
    blocking = [call for key, call in calls.items() if "Synchronize" in call["name"] or key in to_host]
    return Timeline(kernels, _waits(kernels, [(call["ts"] / 1e3, call["dur"] / 1e3, op_of(call)) for call in blocking]))


def _waits(kernels: Sequence[Kernel], calls: list[tuple[float, float, int | None]]) -> list[Wait]:
    """Calls with no launch between them are one wait. One with no launch after it costs the card nothing."""
    issues, groups = sorted(kernel.issued for kernel in kernels), dict[int, list[Any]]()
    last_launch = max((kernel.issued for kernel in kernels if "DtoH" not in kernel.name), default=-math.inf)
    for call in calls:
        groups.setdefault(bisect.bisect_right(issues, call[0]), []).append(call)
    gaps = [later.start - earlier.start - earlier.ms for earlier, later in itertools.pairwise(kernels)]
    idle_before = [0.0, *itertools.accumulate(gaps)]  # up to the start of each kernel
    waits = []
    for first, end in itertools.pairwise([*groups, len(kernels)]):
        if 0 < first < end and issues[first] <= last_launch:
            own, idle = groups[first], idle_before[end - 1] - idle_before[first - 1]
            waits.append(Wait(sum(call[1] for call in own), own[0][2], idle))
    return waits


def _argument(event: dict[str, Any], name: str) -> Any:
    return event.get("args", {}).get(name)


def _blocks_of(event: dict[str, Any]) -> tuple[int, int]:
    if (grid := _argument(event, "grid")) is None:
        return 0, 0
    threads, shared = math.prod(_argument(event, "block") or [1]), _argument(event, "shared memory") or 1
    registers = threads * (_argument(event, "registers per thread") or 1)
    return math.prod(grid), max(min(2048 // threads, 65_536 // registers, 233_472 // shared), 1)


def _argument_bytes(host: dict[str, Any] | None) -> int | None:
    if host is None or not host["name"].startswith("triton_") or not _argument(host, "Input Dims"):
        return None
    arguments = zip(_argument(host, "Input Dims"), _argument(host, "Input type"), strict=False)
    sizes = ((dims, next((n for word, n in _ITEM_BYTES.items() if word in kind), 4)) for dims, kind in arguments)
    return sum(math.prod(dims) * size for dims, size in sizes if dims)
