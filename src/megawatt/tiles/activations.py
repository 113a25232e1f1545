"""Activations and their derivatives, in fp32. None overflows for a large input."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
INV_SQRT_2PI = tl.constexpr(0.3989422804014327)
GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


@triton.jit
def exp(x):
    """Flushes results under 1e-38 to zero. tl.exp keeps them, at three more instructions for every element."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x, PRECISE: tl.constexpr):
    """Unless PRECISE, the result is off by up to 1e-7, which only fp32 results near zero can show."""
    if PRECISE:
        return libdevice.tanh(x)
    else:
        return 1.0 - 2.0 / (1.0 + tl.exp2(x * (2.0 * LOG2_E)))


@triton.jit
def _fast_normal_cdf(x):
    """Uses a polynomial fit of the tail's logarithm. It is off by 5e-6 at most, and by 0.06% down to -4."""
    t = tl.abs(x)
    tail = tl.exp2(((((-0.00042480538 * t + 0.0068031673) * t - 0.051346657) * t - 0.46018263) * t - 1.1508835) * t - 1)
    return tl.where(x > 0.0, 1.0 - tail, tail)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    """Returns the value and the derivative. The compiler drops the derivative where it is not used."""
    # Each activation is x * gate(x), and dgate is the derivative of gate.
    if ACTIVATION == "silu":
        gate = sigmoid(x)
        dgate = gate * (1.0 - gate)
    elif ACTIVATION == "gelu_tanh":
        square = tl.minimum(x * x, 1e4)  # saturated long before, and keeps 0 * inf out of the derivative
        gate = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * square))
        dgate = gate * (1.0 - gate) * (GELU_LINEAR + 3.0 * GELU_CUBIC * square)
    elif ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * SQRT_HALF) if PRECISE else _fast_normal_cdf(x)
        dgate = INV_SQRT_2PI * tl.exp2(x * x * (-0.5 * LOG2_E))
    elif ACTIVATION == "mish":
        # tanh(softplus(x)) = n / (n + 2), with n = e^x (e^x + 2)
        exp_x = exp(tl.minimum(x, 20.0))
        n = exp_x * (exp_x + 2.0)
        gate = n / (n + 2.0)
        dgate = tl.where(x < 20.0, 4.0 * exp_x * (exp_x + 1.0) / (n + 2.0) / (n + 2.0), 0.0)
    elif ACTIVATION == "relu":
        gate, dgate = tl.where(x > 0.0, 1.0, 0.0), 0.0
    elif ACTIVATION == "relu2":
        gate, dgate = tl.where(x > 0.0, x, 0.0), tl.where(x > 0.0, 1.0, 0.0)
    else:
        tl.static_assert(ACTIVATION == "identity")
        gate, dgate = 1.0, 0.0
    return x * gate, gate + x * dgate
