"""Joins the pieces of a split sequence. Each is an affine map of the state, so nothing is dropped or approximated."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.recurrence.configs import shape_constants
from megawatt.ops.recurrence.options import Recurrence
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.launch import launch

_BLOCK_V = 16


@triton.jit(do_not_specialize=["splits"])
def join_pieces_kernel(
    entries_ptr, maps_ptr, sums_ptr, initial_ptr, final_ptr, splits, heads, stride_sums,
    K: tl.constexpr, V: tl.constexpr, REVERSE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_V columns of one head's state, and takes them through all the pieces of one sequence."""
    own, cols = tl.cast(tl.program_id(0), tl.int64), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    keys, other_keys = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    offsets, mask = keys * V + cols, (cols < V) & (keys < K)
    state = tl.zeros([BLOCK_V, BLOCK_K], tl.float32)
    if initial_ptr is not None:
        state += tl.load(initial_ptr + own * (K * V) + offsets, mask, 0.0).to(tl.float32)
    for step in range(splits):
        piece = (own // heads * splits + (splits - 1 - step if REVERSE else step)) * heads + own % heads
        tl.store(entries_ptr + piece * (K * V) + offsets, state, mask)
        within = other_keys * (V + K) + keys if REVERSE else keys * (V + K) + other_keys
        matrix = tl.load(maps_ptr + piece * (K * (V + K)) + V + within, (keys < K) & (other_keys < K), 0.0)
        sums = tl.load(sums_ptr + (piece * K + keys) * stride_sums + cols, mask, 0.0)
        # [BLOCK_V, BLOCK_K] @ [BLOCK_K, BLOCK_K] -> [BLOCK_V, BLOCK_K]
        state = tl.dot(state, matrix, sums, input_precision=PRECISION)
    if final_ptr is not None:
        tl.store(final_ptr + own * (K * V) + offsets, state, mask)


def join_pieces(
    given: Recurrence, maps: Tensor, sums: Tensor, initial: Tensor | None, final: Tensor | None, reverse: bool
) -> Tensor:
    """Returns the state with which each piece is entered, or in `reverse` its gradient, and fills `final`.

    A piece multiplies the state by the last K columns of its `maps` [K, V + K], and adds the first V of its `sums`.
    """
    sequences, heads, key_width, value_width = given.state_shape
    entries = sums.new_empty((len(sums), heads, key_width, value_width))
    launch(
        join_pieces_kernel, (sequences * heads, ceil_div(value_width, _BLOCK_V)),
        entries, maps, sums, initial, final, len(sums) // sequences, heads, sums.stride(2),
        **shape_constants(given), REVERSE=reverse, BLOCK_K=max(next_power_of_two(key_width), 16), BLOCK_V=_BLOCK_V,
        num_warps=8, num_stages=1,
    )  # fmt: skip
    return entries
