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
def dropout_factor(seed, matrix, rows, cols, rate):
    """0 with probability `rate`, else 1 / (1 - rate), for each element of the `matrix`-th matrix.

    `seed` is an int64; `rows` and `cols` broadcast against each other. Each row and each column draws an odd key,
    and an element is the product of its two, whose high bits are uniform and independent in pairs.
    """
    matrix_key = _scramble(seed.to(tl.uint32) + tl.cast(matrix, tl.uint32))
    row_keys = _scramble(matrix_key + rows.to(tl.uint32) * 0x9E3779B1) | 1
    col_keys = _scramble((seed >> 32).to(tl.uint32) + cols.to(tl.uint32) * 0x27D4EB2F) | 1
    rate = tl.cast(rate, tl.float32)
    threshold = tl.minimum(rate * 4294967296.0, 4294967040.0).to(tl.uint32)
    return tl.where(row_keys * col_keys >= threshold, tl.where(rate < 1.0, 1.0 / (1.0 - rate), 0.0), 0.0)
