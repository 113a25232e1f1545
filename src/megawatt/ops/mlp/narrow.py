"""Decides which MLPs are narrow enough to run as one fused kernel."""

from torch import Tensor

# Up to this width one kernel beats two: on an H200 by half at 128, and not at all at 256. The backward's kernel
# repeats the first product, which then costs less than to store and load its result.
NARROW = 128


def is_narrow(w1: Tensor, w_up: Tensor | None, w2: Tensor, fp8: bool, dropout: float) -> bool:
    return max(w1.shape[1], w2.shape[0]) <= NARROW and w_up is None and not (fp8 or dropout)
