"""The data of one profiled call, traced on a GPU or estimated. Findings and reports are made from it."""

import functools
import re
from dataclasses import dataclass, field

from megawatt.measure.roofline import KERNEL_MS, Roofline
from megawatt.profiler.counter import Op
from megawatt.profiler.sites import Sites
from megawatt.profiler.timeline import HostSync, KernelEvent, Timeline

# cuBLAS on an H100 is 5.4 to 6.5 times slower at 1793³, 4097³ and a vocabulary of 50257 than at aligned sizes nearby.
_UNALIGNED_SLOWDOWN = 6


@dataclass
class ProfileRun:
    ops: list[Op]
    sites: Sites
    roofline: Roofline
    syncs: list[HostSync] = field(default_factory=list)
    busy_ms: float = 0.0
    wall_ms: float | None = None  # None where no call ran without tracing
    idle_ms: float | None = None
    gib: float | None = None
    joules: float | None = None

    @functools.cached_property
    def launches(self) -> int:
        return sum(op.launches for op in self.ops if op.ms)

    @property
    def steady_idle_ms(self) -> float:
        """Returns the idle time in steady state, or zero if the only call was slowed by op counting."""
        return 0.0 if self.wall_ms is None else self.idle_ms or 0.0

    def floor_ms(self, op: Op, unit: str | None = None) -> float:
        return self.roofline.floor_ms(op.flops, op.bytes or 0, unit or op.unit)


def estimated_run(ops: list[Op], sites: Sites, roofline: Roofline) -> ProfileRun:
    """Gives each op its time at the roofline."""
    run = ProfileRun(ops, sites, roofline)
    for op in ops:
        slowed = roofline.compute_ms(op.flops, op.unit) * _UNALIGNED_SLOWDOWN * bool(op.unaligned_dim)
        op.ms = max(run.floor_ms(op), slowed, KERNEL_MS) if op.bytes else 0.0
    run.busy_ms = sum(op.ms for op in ops)
    return run


def traced_run(ops: list[Op], sites: Sites, roofline: Roofline, timeline: Timeline) -> ProfileRun:
    """Assigns a timeline's kernels to their ops. One that no op launched, as in a CUDA graph, becomes a new op."""
    unattributed = []
    for kernel in timeline.kernels:
        if kernel.op is None:
            unattributed.append(Op(_short_name(kernel), "kernel", bytes=kernel.bytes))
        op = unattributed[-1] if kernel.op is None else ops[kernel.op]
        op.kernels.append(kernel)
        op.ms += kernel.ms
    for op in ops:
        if op.kernels and all("HtoD" in each.name or "DtoH" in each.name for each in op.kernels):
            op.kind, op.bytes = "transfer", None  # bound by the host link, not by the GPU's memory
    return ProfileRun([*ops, *unattributed], sites, roofline, timeline.syncs, timeline.busy_ms)


def _short_name(kernel: KernelEvent) -> str:
    """Returns a kernel's name without its C++ namespaces and parameters."""
    name = kernel.name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name if kernel.name.startswith("Mem") else re.split("[<(]", name)[0].rpartition("::")[2] or name
