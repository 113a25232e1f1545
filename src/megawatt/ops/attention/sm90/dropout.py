"""Hashing a block's keys in every thread would double the softmax, so the loader does it once and posts them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from megawatt.tiles.dropout import threshold_of
from megawatt.tiles.hopper.rings import FLAT


@gluon.jit
def dropout_of(seed_ptr, rate, STAGES: gl.constexpr, BLOCK: gl.constexpr):
    """(the seed, the rate, the keys of each streamed block), or () if there is no dropout."""
    if seed_ptr is None:
        return ()
    else:
        return gl.load(seed_ptr), rate, gl.allocate_shared_memory(gl.uint32, [STAGES, BLOCK], FLAT)


@gluon.jit
def drop(values, of_rows, of_cols, rate):
    """In PTX, since LLVM would pack the verdicts into words and then unpack them."""
    code: gl.constexpr = "{ .reg .pred kept; setp.ge.u32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }"
    operands = [values, of_rows * of_cols, threshold_of(rate)]
    return gl.inline_asm_elementwise(code, "=f,f,r,r", operands, gl.float32, True, 1)
