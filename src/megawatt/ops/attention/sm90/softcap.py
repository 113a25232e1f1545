"""The softcap, the only score modification that the Hopper kernels support."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from megawatt.tiles.activations import tanh


@gluon.jit
def apply_softcap(qk, scale, softcap, DTYPE: gl.constexpr):
    """Returns the scores before their scaling by `to_base_2`."""
    if softcap is None:
        return qk
    elif DTYPE.is_bf16():
        # A third of the special-function work. Its relative error of 2^-11 is a quarter of bfloat16's rounding.
        inner = qk * (scale.to(gl.float32) / softcap.to(gl.float32))
        return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], gl.float32, True, 1)
    else:
        return tanh(qk * (scale.to(gl.float32) / softcap.to(gl.float32)), False)
