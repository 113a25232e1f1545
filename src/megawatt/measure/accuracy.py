"""The accuracy rule: a result's error against float64 may be a small multiple of plain PyTorch's error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OUTPUT_FACTOR = 2.0
GRADIENT_FACTOR = 3.0
_CHUNK = 1 << 24  # elements at a time, since float64 copies of a whole benchmark would not fit most GPUs


class Error(NamedTuple):
    """RMS errors relative to the exact result. `used` is the fraction of its tolerance that our result takes up."""

    name: str
    ours: float
    baseline: float
    used: float

    @property
    def ok(self) -> bool:
        return self.used <= 1


def check_accuracy(
    name: str, ours: Tensor | None, baseline: Tensor | None, exact: Tensor | None, factor: float, slack: float = 0.0
) -> Error:
    """Checks that the RMS and the max error are each within `factor` times the baseline's, plus a floor.

    `slack` raises the floor. The shape and the dtype must be the baseline's, and values that are not finite must
    be the exact result's.
    """
    if ours is None or baseline is None or exact is None:
        agree = ours is None and exact is None
        return Error(name, 0.0, 0.0, 0.0) if agree else _mismatch(name)
    if ours.shape != baseline.shape or ours.dtype != baseline.dtype:
        return _mismatch(name)
    if ours.numel() == 0:
        return Error(name, 0.0, 0.0, 0.0)
    chunks = zip(*(x.detach().flatten().split(_CHUNK) for x in (ours, baseline, exact)), strict=True)
    norms = [_norms_of_chunk(*chunk) for chunk in chunks]
    if None in norms:
        return _mismatch(name)
    our_errors, baseline_errors, magnitudes = (
        _rms_and_max(each, ours.numel()) for each in zip(*filter(None, norms), strict=True)
    )
    used = max(
        _fraction_of_tolerance(error, factor * baseline_error + rounding_floor(ours.dtype, size) + slack)
        for error, baseline_error, size in zip(our_errors, baseline_errors, magnitudes, strict=True)
    )
    scale = magnitudes[0] or 1.0
    return Error(name, our_errors[0] / scale, baseline_errors[0] / scale, used)


def rounding_floor(dtype: torch.dtype, size: float) -> float:
    """Returns one ulp of `size` for 16-bit dtypes, where the last rounding dominates, and four for wider ones."""
    finfo = torch.finfo(dtype)
    return (1 if dtype.itemsize == 2 else 4) * finfo.eps * max(size, finfo.tiny)


def _norms_of_chunk(ours: Tensor, baseline: Tensor, exact: Tensor) -> list[tuple[float, float]] | None:
    """Returns the L2 and max norms of our error, the baseline's and `exact`; or None if non-finite values differ."""
    exact = exact.double()
    finite = exact.isfinite()
    if not torch.allclose(torch.where(finite, 0, ours.double()), torch.where(finite, 0, exact), equal_nan=True):
        return None
    # Where plain PyTorch overflows, it gives no baseline.
    terms = (finite, ours - exact), (finite & baseline.isfinite(), baseline - exact), (finite, exact)
    return [_l2_and_max(torch.where(counts, x, 0)) for counts, x in terms]


def _l2_and_max(x: Tensor) -> tuple[float, float]:
    return float(torch.linalg.vector_norm(x)), float(torch.linalg.vector_norm(x, math.inf))


def _rms_and_max(chunks: Sequence[tuple[float, float]], count: int) -> tuple[float, float]:
    l2_norms, maxima = zip(*chunks, strict=True)
    return math.hypot(*l2_norms) / math.sqrt(count), max(maxima)


def _fraction_of_tolerance(error: float, tolerance: float) -> float:
    return math.inf if math.isnan(error) else error / tolerance


def _mismatch(name: str) -> Error:
    return Error(name, math.inf, 0.0, math.inf)
