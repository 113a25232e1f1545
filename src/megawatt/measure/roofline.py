"""The roofline model: the minimum time for given FLOPs and bytes, from a GPU's published or measured peak rates."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megawatt.measure.peak_rates import copy_bandwidth, gemm_throughput

KERNEL_MS = 0.002  # the minimum GPU time of a kernel
LAUNCH_MS = 0.005  # the minimum host time of a launch


@dataclass(frozen=True)
class Roofline:
    card: str  # the GPU's name; the field names are keys of saved profiles
    processors: int  # SMs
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


def _from_data_sheet(gpu: str, sm_count: int, gib: float, tb_per_second: float, **tflops: float) -> Roofline:
    return Roofline(gpu, sm_count, gib, tb_per_second * 1e12, {unit: rate * 1e12 for unit, rate in tflops.items()})


# From NVIDIA's data sheets, without sparsity. The first three are the SXM boards.
PUBLISHED = {
    roofline.card: roofline
    for roofline in (
        _from_data_sheet("H100", 132, 80, 3.35, fp32=67, tf32=495, bf16=989, fp8=1979),
        _from_data_sheet("H200", 132, 140, 4.8, fp32=67, tf32=495, bf16=989, fp8=1979),
        _from_data_sheet("A100", 108, 80, 2.039, fp32=19.5, tf32=156, bf16=312),
        _from_data_sheet("L40S", 142, 45, 0.864, fp32=91.6, tf32=183, bf16=362, fp8=733),
        _from_data_sheet("RTX 4090", 128, 24, 1.008, fp32=82.6, tf32=82.6, bf16=165, fp8=330),
    )
}


def published(gpu: str | None = None) -> Roofline:
    """Returns the data-sheet roofline of `gpu`, which defaults to MEGAWATT_CARD and then to the H100."""
    gpu = gpu or os.environ.get("MEGAWATT_CARD") or "H100"
    wanted = str(gpu).upper().replace(" ", "")
    for name, roofline in PUBLISHED.items():
        if name.replace(" ", "") == wanted:
            return roofline
    raise ValueError(f"the GPU must be one of {', '.join(PUBLISHED)}, got {gpu!r}")


@functools.cache
def measured(device: int) -> Roofline:
    """Measures a GPU's roofline, in about half a second and 1 GiB. The FP8 rate is taken to be twice bf16's."""
    properties = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device), torch.random.fork_rng([device]), torch.autocast("cuda", enabled=False):
        rates = {"bf16": gemm_throughput(8192, torch.bfloat16 if properties.major >= 8 else torch.float16)}
        for unit, precision in (("fp32", "ieee"), ("tf32", "tf32")):
            with fp32_matmul_precision(precision):
                rates[unit] = gemm_throughput(4096, torch.float32)
        if (properties.major, properties.minor) >= (8, 9):
            rates["fp8"] = 2 * rates["bf16"]
        bandwidth = copy_bandwidth(768 << 20)
    return Roofline(
        properties.name, properties.multi_processor_count, properties.total_memory / 2**30, bandwidth, rates, True
    )


@contextlib.contextmanager
def fp32_matmul_precision(precision: str) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    previous, flags.fp32_precision = flags.fp32_precision, precision
    try:
        yield
    finally:
        flags.fp32_precision = previous
