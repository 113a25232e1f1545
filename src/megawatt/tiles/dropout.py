"""Dropout as a pure function of a seed and a position, so that a backward can replay it in any layout."""

import triton
import triton.language as tl


@triton.jit
def _fmix32(bits):
    """Applies MurmurHash3's 32-bit finaliser, which is a tenth of Philox's work."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def hash_rows(seed, matrix, rows):
    """Returns an odd hash for each row of the `matrix`-th matrix. `seed` is an int64."""
    matrix_key = _fmix32(seed.to(tl.uint32) + tl.cast(matrix, tl.uint32))
    return _fmix32(matrix_key + rows.to(tl.uint32) * 0x9E3779B1) | 1


@triton.jit
def hash_cols(seed, cols):
    """Returns an odd hash for each column."""
    return _fmix32((seed >> 32).to(tl.uint32) + cols.to(tl.uint32) * 0x27D4EB2F) | 1


@triton.jit
def keep_threshold(rate):
    """Returns the minimum row key * column key that is kept. Its high bits are uniform and pairwise independent."""
    return tl.minimum(tl.cast(rate, tl.float32) * 4294967296.0, 4294967040.0).to(tl.uint32)


@triton.jit
def keep_scale_of(rate):
    rate = tl.cast(rate, tl.float32)
    return tl.where(rate < 1.0, 1.0 / (1.0 - rate), 0.0)


@triton.jit
def dropout_factor(seed, matrix, rows, cols, rate):
    """Returns 0 with probability `rate`, else 1 / (1 - rate). `rows` and `cols` broadcast against each other."""
    return tl.where(
        hash_rows(seed, matrix, rows) * hash_cols(seed, cols) >= keep_threshold(rate), keep_scale_of(rate), 0.0
    )
