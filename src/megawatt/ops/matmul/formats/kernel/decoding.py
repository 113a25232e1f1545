"""Turns a quantised weight's bits into numbers, for the kernels that read one."""

import triton
import triton.language as tl

from megawatt.ops.matmul.formats.weight import NESTED_BLOCK

_NESTED_BLOCK = tl.constexpr(NESTED_BLOCK)


@triton.jit
def from_e2m1(bits):
    """Decodes the lowest four bits of an int32, by moving them to where fp32 has its sign and its last exponents."""
    return ((bits << 28 >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126  # the mask is 0x81C00000


@triton.jit
def from_e4m3(bits):
    """Decodes e4m3 by way of fp16, which has the same layout with a wider exponent. sm_80 has no such conversion."""
    bits = bits.to(tl.uint16)
    halves = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), halves.to(tl.float32) * 256)


@triton.jit
def block_of(rows, cols, COLS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Returns the index of each element's scale. `rows` is in 64 bits."""
    if BLOCK_ROWS > 1 or COLS % BLOCK == 0:
        return rows // BLOCK_ROWS * ((COLS + BLOCK - 1) // BLOCK) + cols // BLOCK
    else:
        return (rows * COLS + cols) // BLOCK


@triton.jit
def load_scales(scales_ptr, codes_ptr, scale_table_ptr, offset_ptr, blocks, mask):
    """Returns the scales of `blocks` in fp32. Scales in bytes are MXFP4's exponents."""
    if scales_ptr.dtype.element_ty == tl.uint8:
        exponents = tl.load(scales_ptr + blocks, mask, 0).to(tl.int32)
        return tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)  # the least is subnormal
    elif codes_ptr is None:
        return tl.load(scales_ptr + blocks, mask, 0).to(tl.float32)
    else:
        codes = tl.load(codes_ptr + blocks, mask, 0).to(tl.int32)
        outer = tl.load(scales_ptr + blocks // _NESTED_BLOCK, mask, 0).to(tl.float32)
        return tl.load(scale_table_ptr + codes).to(tl.float32) * outer + tl.load(offset_ptr).to(tl.float32)
