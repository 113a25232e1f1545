"""Aggregates a run's ops into a `Profile`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from megawatt.measure.roofline import LAUNCH_MS
from megawatt.profiler.counter import Op
from megawatt.profiler.entries import STORED_GEMM_KIND, Entry
from megawatt.profiler.findings import findings_of
from megawatt.profiler.report import Profile
from megawatt.profiler.run import ProfileRun

_MAX_SHAPES = 16  # per op, since a loop over lengths has thousands
_STORED_KINDS = {"gemm": STORED_GEMM_KIND, "fused gemm": STORED_GEMM_KIND, "fused attention": "attention"}


def summarise(subject: str, run: ProfileRun, notes: Sequence[str] = ()) -> Profile:
    ran, by_kind, by_module = [op for op in run.ops if op.ms or op.kernels], defaultdict(list), defaultdict(list)
    for op in ran:
        op.floor_ms, op.bound = run.floor_ms(op), _bound_of(run, op)
        by_kind[_STORED_KINDS.get(op.kind, op.kind)].append(op)
        parts = op.site.path.split(".")
        for path in (".".join(parts[: end + 1]) for end in range(len(parts))):
            if path in run.sites.modules:
                by_module[path].append(op)
    total = _entry("total", "", ran, idle_ms=run.steady_idle_ms)
    total.ms = run.busy_ms
    modules = (_entry(path, type(run.sites.modules[path]).__name__, ops) for path, ops in by_module.items())
    return Profile(
        subject, run.roofline, total, run.wall_ms, run.idle_ms, run.gib, run.joules,
        ops=_slowest_first(_by_op(ran)), modules=_slowest_first(modules),
        kinds=_slowest_first(_entry(kind, "", ops) for kind, ops in by_kind.items()),
        findings=findings_of(run), notes=list(notes),
    )  # fmt: skip


def _by_op(ops: Sequence[Op]) -> Iterable[Entry]:
    groups: dict[str, dict[str, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for op in ops:
        groups[op.name][op.shapes].append(op)
    for name, by_shapes in groups.items():
        ranked = sorted(by_shapes.items(), key=lambda item: -sum(op.ms for op in item[1]))
        yield from (_entry(name, shapes, group) for shapes, group in ranked[:_MAX_SHAPES])
        if rest := ranked[_MAX_SHAPES:]:
            yield _entry(name, f"{len(rest)} other shapes", [op for _, group in rest for op in group])


def _entry(name: str, detail: str, ops: Sequence[Op], idle_ms: float = 0.0) -> Entry:
    """Sums `ops` into an entry, whose bound is the one that accounts for most of its time."""
    times = defaultdict(float, {"launch-bound": idle_ms})
    for op in ops:
        times[op.bound] += op.ms
    counted = [op.bytes for op in ops if op.bytes is not None]
    ms, flops, floor_ms = sum(op.ms for op in ops), sum(op.flops for op in ops), sum(op.floor_ms for op in ops)
    bound = max(times, key=times.__getitem__) if ops else ""
    return Entry(name, detail, len(ops), ms, flops, sum(counted) if counted else None, floor_ms, bound)


def _bound_of(run: ProfileRun, op: Op) -> str:
    min_ms = op.ms if op.bytes is None else run.floor_ms(op)
    if min_ms < LAUNCH_MS * min(op.launches, 2) and op.ms < 3 * LAUNCH_MS * op.launches:
        return "launch-bound"
    if op.bytes is None:
        return ""
    is_compute_bound = run.roofline.compute_ms(op.flops, op.unit) > run.roofline.memory_ms(op.bytes)
    return "compute-bound" if is_compute_bound else "memory-bound"


def _slowest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry.ms)
