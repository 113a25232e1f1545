"""The least time that some FLOPs and bytes can take on a card, by its published limits or by measured ones."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megawatt.measure.limits import copy_rate, gemm_rate

KERNEL_MS = 0.002  # the least that a kernel takes on the card
LAUNCH_MS = 0.005  # the least that one takes the host


@dataclass(frozen=True)
class Roofline:
    card: str
    processors: int
    gib: float
    bytes_per_second: float
    flops_per_second: dict[str, float]  # by unit: "bf16" (and fp16), "tf32", "fp8", and "fp32" without tensor cores
    is_measured: bool = False

    def rate(self, unit: str) -> float:
        return self.flops_per_second.get(unit, self.flops_per_second["bf16"])

    def compute_ms(self, flops: float, unit: str = "bf16") -> float:
        return 1e3 * flops / self.rate(unit)

    def memory_ms(self, moved: float) -> float:
        return 1e3 * moved / self.bytes_per_second

    def floor_ms(self, flops: float, moved: float, unit: str = "bf16") -> float:
        return max(self.compute_ms(flops, unit), self.memory_ms(moved))


def _sheet(card: str, processors: int, gib: float, terabytes: float, **teraflops: float) -> Roofline:
    return Roofline(card, processors, gib, terabytes * 1e12, {unit: rate * 1e12 for unit, rate in teraflops.items()})


# From NVIDIA's data sheets, without sparsity. The first three are the SXM boards.
PUBLISHED = {
    sheet.card: sheet
    for sheet in (
        _sheet("H100", 132, 80, 3.35, fp32=67, tf32=495, bf16=989, fp8=1979),
        _sheet("H200", 132, 140, 4.8, fp32=67, tf32=495, bf16=989, fp8=1979),
        _sheet("A100", 108, 80, 2.039, fp32=19.5, tf32=156, bf16=312),
        _sheet("L40S", 142, 45, 0.864, fp32=91.6, tf32=183, bf16=362, fp8=733),
        _sheet("RTX 4090", 128, 24, 1.008, fp32=82.6, tf32=82.6, bf16=165, fp8=330),
    )
}


def published(card: str | None = None) -> Roofline:
    card = card or os.environ.get("MEGAWATT_CARD") or "H100"
    wanted = str(card).upper().replace(" ", "")
    for name, sheet in PUBLISHED.items():
        if name.replace(" ", "") == wanted:
            return sheet
    raise ValueError(f"the card must be one of {', '.join(PUBLISHED)}, got {card!r}")


@functools.cache
def measured(device: int) -> Roofline:
    """Takes about half a second, and 1 GiB. FP8 is taken to be twice bf16."""
    facts = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device), torch.random.fork_rng([device]), torch.autocast("cuda", enabled=False):
        rates = {"bf16": gemm_rate(8192, torch.bfloat16 if facts.major >= 8 else torch.float16)}
        for unit, precision in (("fp32", "ieee"), ("tf32", "tf32")):
            with fp32_matmul_precision(precision):
                rates[unit] = gemm_rate(4096, torch.float32)
        if (facts.major, facts.minor) >= (8, 9):
            rates["fp8"] = 2 * rates["bf16"]
        moved = copy_rate(768 << 20)
    return Roofline(facts.name, facts.multi_processor_count, facts.total_memory / 2**30, moved, rates, True)


@contextlib.contextmanager
def fp32_matmul_precision(precision: str) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    previous, flags.fp32_precision = flags.fp32_precision, precision
    try:
        yield
    finally:
        flags.fp32_precision = previous
