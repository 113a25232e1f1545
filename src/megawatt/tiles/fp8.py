"""FP8's e4m3, with a scale."""

import triton
import triton.language as tl


@triton.jit
def scale_for(largest):
    """The floor keeps a block of zeros from dividing by zero."""
    return tl.maximum(largest * (1.0 / 448.0), 1e-30)


@triton.jit
def to_fp8(x, scale):
    return (x * (1.0 / scale)).to(tl.float8e4nv)
