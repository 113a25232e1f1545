"""One forward and one backward kernel serve all four norms."""

from megawatt.ops.norm.kernel.backward import norm_backward
from megawatt.ops.norm.kernel.forward import norm_forward

__all__ = ["norm_backward", "norm_forward"]
