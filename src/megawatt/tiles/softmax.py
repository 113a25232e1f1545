"""The online softmax: a running maximum, and a sum of exponentials relative to it."""

import triton
import triton.language as tl

from megawatt.tiles.activations import exp

# Where a running maximum starts. Unlike -inf, it keeps a block that is all -inf from giving inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def online_softmax_step(top, total, tile):
    """Takes each row of `tile` into its running maximum and sum, both [ROWS, 1]."""
    new_top = tl.maximum(top, tl.max(tile, 1, keep_dims=True))
    return new_top, total * exp(top - new_top) + tl.sum(exp(tile - new_top), 1, keep_dims=True)
