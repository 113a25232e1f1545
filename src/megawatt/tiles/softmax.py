"""The online softmax: a running maximum, and a sum of exponentials relative to it."""

import triton
import triton.language as tl

from megawatt.tiles.activations import exp

# The initial running maximum. Unlike -inf, it keeps a block that is all -inf from giving inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def online_softmax_step(row_max, sum_exp, tile):
    """Returns the running maximum and sum of exponentials, both [ROWS, 1], updated with `tile`."""
    new_max = tl.maximum(row_max, tl.max(tile, 1, keep_dims=True))
    return new_max, sum_exp * exp(row_max - new_max) + tl.sum(exp(tile - new_max), 1, keep_dims=True)
