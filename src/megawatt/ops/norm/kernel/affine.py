"""The weight and the bias, as both directions read them."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def load_affine(weight_ptr, bias_ptr, offset, cols, width):
    scale, shift = 1.0, 0.0
    if weight_ptr is not None:
        scale = tl.load(weight_ptr + cols, cols < width, 1.0).to(tl.float32)
        if offset is not None:
            scale += tl.cast(offset, tl.float32)
    if bias_ptr is not None:
        shift = tl.load(bias_ptr + cols, cols < width, 0.0).to(tl.float32)
    return scale, shift


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()
