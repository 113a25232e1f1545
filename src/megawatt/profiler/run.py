"""What was seen of one call, on a card or by estimate. Findings and reports are made from it."""

import functools
import re
from dataclasses import dataclass, field

from megawatt.measure.roofline import KERNEL_MS, Roofline
from megawatt.profiler.counter import Op
from megawatt.profiler.sites import Sites
from megawatt.profiler.timeline import Kernel, Timeline, Wait

# cuBLAS on an H100 is 5.4 to 6.5 times slower at 1793³, 4097³ and a vocabulary of 50257 than just beside them.
_UNALIGNED_SLOWDOWN = 6


@dataclass
class ProfileRun:
    ops: list[Op]
    sites: Sites
    roofline: Roofline
    waits: list[Wait] = field(default_factory=list)
    busy_ms: float = 0.0
    wall_ms: float | None = None  # None where no call ran undisturbed
    idle_ms: float | None = None
    gib: float | None = None
    joules: float | None = None

    @functools.cached_property
    def launches(self) -> int:
        return sum(op.launches for op in self.ops if op.ms)

    @property
    def steady_idle_ms(self) -> float:
        """None of it where counting slowed the only call."""
        return 0.0 if self.wall_ms is None else self.idle_ms or 0.0

    def floor_ms(self, op: Op, unit: str | None = None) -> float:
        return self.roofline.floor_ms(op.flops, op.bytes or 0, unit or op.unit)


def estimated(ops: list[Op], sites: Sites, roofline: Roofline) -> ProfileRun:
    """Each op at the roofline."""
    run = ProfileRun(ops, sites, roofline)
    for op in ops:
        slowed = roofline.compute_ms(op.flops, op.unit) * _UNALIGNED_SLOWDOWN * bool(op.unaligned)
        op.ms = max(run.floor_ms(op), slowed, KERNEL_MS) if op.bytes else 0.0
    run.busy_ms = sum(op.ms for op in ops)
    return run


def traced(ops: list[Op], sites: Sites, roofline: Roofline, timeline: Timeline) -> ProfileRun:
    """A kernel that no op launched, as those of a CUDA graph, becomes an op by itself."""
    strays = []
    for kernel in timeline.kernels:
        if kernel.op is None:
            strays.append(Op(_short_name(kernel), "kernel", bytes=kernel.bytes))
        op = strays[-1] if kernel.op is None else ops[kernel.op]
        op.kernels.append(kernel)
        op.ms += kernel.ms
    for op in ops:
        if op.kernels and all("HtoD" in each.name or "DtoH" in each.name for each in op.kernels):
            op.kind, op.bytes = "transfer", None  # whose limit is not the card's memory
    return ProfileRun([*ops, *strays], sites, roofline, timeline.waits, timeline.busy_ms)


def _short_name(kernel: Kernel) -> str:
    """Without the namespaces and the parameters that C++ gives it."""
    name = kernel.name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name if kernel.name.startswith("Mem") else re.split("[<(]", name)[0].rpartition("::")[2] or name
