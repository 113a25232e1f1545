"""What this card can do at best, measured."""

import torch

from megawatt.measure.timing import Run, time_side_by_side


def copy_of(moved_bytes: float) -> Run:
    """A device copy that reads and writes `moved_bytes` in all."""
    source = torch.randn(int(moved_bytes) // 8, device="cuda", dtype=torch.float32)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def copy_rate(moved_bytes: int) -> float:
    return 1e3 * moved_bytes / time_side_by_side({"": copy_of(moved_bytes)})[""].ms


def gemm_rate(side: int, dtype: torch.dtype) -> float:
    a, b = torch.randn(2, side, side, device="cuda", dtype=dtype)
    return 1e3 * 2 * side**3 / time_side_by_side({"": lambda: a @ b})[""].ms
