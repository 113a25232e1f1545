"""Decides which MLPs are narrow enough to run as one fused kernel."""

from torch import Tensor

# Up to this width one kernel beats two: on an H200 by half at 128, and not at all at 256. The backward kernel
# recomputes the first GEMM, which at these widths costs less than storing and loading its result.
_MAX_WIDTH = 128


def is_narrow(w1: Tensor, w_up: Tensor | None, w2: Tensor, fp8: bool, dropout: float) -> bool:
    return max(w1.shape[1], w2.shape[0]) <= _MAX_WIDTH and w_up is None and not (fp8 or dropout)
