"""Activations for memory-bound kernels that have few instructions to spare for each element."""

import triton
import triton.language as tl

from megawatt.tiles.activations import LOG2_E, sigmoid


@triton.jit
def activate_gate(x, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    """Returns the value and the derivative of "silu", "sigmoid" or "identity". Unless PRECISE, they lose a few ulp."""
    if ACTIVATION == "identity":
        value, derivative = x, 1.0
    else:
        if PRECISE:
            gate = sigmoid(x)
        else:
            root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # a division would also check and scale its operands
            gate = root * root
        if ACTIVATION == "silu":
            value = x * gate
            derivative = tl.fma(value, 1.0 - gate, gate)
        else:
            tl.static_assert(ACTIVATION == "sigmoid")
            value, derivative = gate, gate * (1.0 - gate)
    return value, derivative
