"""Loads a norm's weight and bias, for the forward and the backward."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def load_affine(weight_ptr, bias_ptr, offset, cols, n_cols):
    """Returns (offset + weight, bias) in fp32. A missing weight is 1 and a missing bias 0."""
    scale, shift = 1.0, 0.0
    if weight_ptr is not None:
        scale = tl.load(weight_ptr + cols, cols < n_cols, 1.0).to(tl.float32)
        if offset is not None:
            scale += tl.cast(offset, tl.float32)
    if bias_ptr is not None:
        shift = tl.load(bias_ptr + cols, cols < n_cols, 0.0).to(tl.float32)
    return scale, shift


def contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()
