"""Dropout as a pure function of a seed and a position, so that a backward can replay it in any layout."""

import triton
import triton.language as tl


@triton.jit
def _scramble(bits):
    """MurmurHash3's 32-bit finaliser: a tenth of Philox's work."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def row_keys(seed, matrix, rows):
    """`seed` is an int64. Each row of the `matrix`-th matrix draws an odd key, and so does each column."""
    matrix_key = _scramble(seed.to(tl.uint32) + tl.cast(matrix, tl.uint32))
    return _scramble(matrix_key + rows.to(tl.uint32) * 0x9E3779B1) | 1


@triton.jit
def col_keys(seed, cols):
    return _scramble((seed >> 32).to(tl.uint32) + cols.to(tl.uint32) * 0x27D4EB2F) | 1


@triton.jit
def threshold_of(rate):
    """For the product of an element's two keys, whose high bits are uniform and independent in pairs."""
    return tl.minimum(tl.cast(rate, tl.float32) * 4294967296.0, 4294967040.0).to(tl.uint32)


@triton.jit
def kept_factor(rate):
    rate = tl.cast(rate, tl.float32)
    return tl.where(rate < 1.0, 1.0 / (1.0 - rate), 0.0)


@triton.jit
def dropout_factor(seed, matrix, rows, cols, rate):
    """0 with probability `rate`, else 1 / (1 - rate). `rows` and `cols` broadcast against each other."""
    return tl.where(row_keys(seed, matrix, rows) * col_keys(seed, cols) >= threshold_of(rate), kept_factor(rate), 0.0)
