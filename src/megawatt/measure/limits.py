"""What this card can do at best, measured."""

from typing import NamedTuple

import torch

from megawatt.measure.timing import Run, time_side_by_side


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def copy_of(moved_bytes: float) -> Run:
    """A device copy that reads and writes `moved_bytes` in all."""
    source = torch.randn(int(moved_bytes) // 8, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def measure_limits() -> Limits:
    moved, side = 2 << 30, 8192
    a, b = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
    times = time_side_by_side({"copy": copy_of(moved), "product": lambda: a @ b})
    return Limits(1e3 * moved / times["copy"].ms, 1e3 * 2 * side**3 / times["product"].ms)
