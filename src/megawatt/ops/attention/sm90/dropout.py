"""Dropout in the Hopper kernels.

Hashing a block's positions in every thread would double the softmax's cost, so the producer warp hashes them once, into
shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from megawatt.tiles.dropout import keep_threshold
from megawatt.tiles.hopper.pipeline import UNSWIZZLED


class DropoutState(NamedTuple):
    seed: gl.tensor
    rate: gl.tensor
    hashes: gl.shared_memory_descriptor  # [STAGES, BLOCK]: one for each position of a streamed block


@gluon.jit
def make_dropout(seed_ptr, rate, STAGES: gl.constexpr, BLOCK: gl.constexpr):
    """Returns a `DropoutState`, or () if there is no dropout."""
    if seed_ptr is None:
        return ()
    else:
        return DropoutState(gl.load(seed_ptr), rate, gl.allocate_shared_memory(gl.uint32, [STAGES, BLOCK], UNSWIZZLED))


@gluon.jit
def drop(values, row_hashes, col_hashes, rate):
    """Zeroes the dropped values. It is PTX because LLVM would pack the predicates into words and then unpack them."""
    code: gl.constexpr = "{ .reg .pred kept; setp.ge.u32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }"
    operands = [values, row_hashes * col_hashes, keep_threshold(rate)]
    return gl.inline_asm_elementwise(code, "=f,f,r,r", operands, gl.float32, True, 1)
