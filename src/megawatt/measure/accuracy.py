"""The accuracy rule: how far a result may be from the exact one, given how far plain PyTorch is."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OUTPUT_FACTOR = 2.0
GRADIENT_FACTOR = 3.0


class Error(NamedTuple):
    """Root-mean-square errors relative to the exact result, and the share of its allowance that ours uses."""

    name: str
    ours: float
    baseline: float
    used: float

    @property
    def ok(self) -> bool:
        return self.used <= 1


def judge(
    name: str, ours: Tensor | None, baseline: Tensor | None, exact: Tensor | None, factor: float, slack: float = 0.0
) -> Error:
    """Holds both the root-mean-square error and the largest error to `factor` times the baseline's, plus a floor.

    `slack` raises the floor. The shape and the dtype must be the baseline's, and values that are not finite must
    be the exact result's.
    """
    if ours is None or baseline is None or exact is None:
        agree = ours is None and exact is None
        return Error(name, 0.0, 0.0, 0.0) if agree else _mismatch(name)
    if ours.shape != baseline.shape or ours.dtype != baseline.dtype:
        return _mismatch(name)
    exact = exact.detach().double()
    finite = exact.isfinite()
    special = torch.where(finite, 0, exact)
    if not torch.allclose(torch.where(finite, 0, ours.detach().double()), special, equal_nan=True):
        return _mismatch(name)
    exact = torch.where(finite, exact, 0)
    ours_sizes = _sizes(torch.where(finite, ours.detach() - exact, 0))
    # Where plain PyTorch overflows, it sets no standard.
    baseline_sizes = _sizes(torch.where(finite & baseline.isfinite(), baseline.detach() - exact, 0))
    exact_sizes = _sizes(exact)
    used = max(
        _share(found, factor * plain + rounding_floor(ours.dtype, size) + slack)
        for found, plain, size in zip(ours_sizes, baseline_sizes, exact_sizes, strict=True)
    )
    scale = exact_sizes[0] or 1.0
    return Error(name, ours_sizes[0] / scale, baseline_sizes[0] / scale, used)


def rounding_floor(dtype: torch.dtype, size: float) -> float:
    """One ulp in 16 bits, where the last rounding is all the error, and four in wider types."""
    limits = torch.finfo(dtype)
    return (1 if dtype.itemsize == 2 else 4) * limits.eps * max(size, limits.tiny)


def _sizes(x: Tensor) -> tuple[float, float]:
    if x.numel() == 0:
        return 0.0, 0.0
    return float(torch.linalg.vector_norm(x)) / math.sqrt(x.numel()), float(torch.linalg.vector_norm(x, math.inf))


def _share(found: float, allowed: float) -> float:
    return math.inf if math.isnan(found) else found / allowed


def _mismatch(name: str) -> Error:
    return Error(name, math.inf, 0.0, math.inf)
