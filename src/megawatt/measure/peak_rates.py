"""Microbenchmarks of the GPU's memory bandwidth and GEMM throughput."""

import torch

from megawatt.measure.timing import Run, time_side_by_side


def device_copy(moved_bytes: float) -> Run:
    """Returns a device-to-device copy whose reads and writes add up to `moved_bytes`."""
    source = torch.randn(int(moved_bytes) // 8, device="cuda", dtype=torch.float32)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def copy_bandwidth(moved_bytes: int) -> float:
    return 1e3 * moved_bytes / time_side_by_side({"": device_copy(moved_bytes)})[""].ms


def gemm_throughput(size: int, dtype: torch.dtype) -> float:
    a, b = torch.randn(2, size, size, device="cuda", dtype=dtype)
    return 1e3 * 2 * size**3 / time_side_by_side({"": lambda: a @ b})[""].ms
