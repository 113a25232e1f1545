"""The bounds of a grouped GEMM's groups, which stay on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_BLOCK = 64


@triton.jit
def group_bounds(ends_ptr, stride, group, groups):
    """Returns the first row of each group and the one after its last. Both are zero past the last group."""
    begin = tl.load(ends_ptr + (group - 1) * stride, (group > 0) & (group < groups), 0)
    return begin, tl.load(ends_ptr + group * stride, group < groups, 0)


@triton.jit(do_not_specialize=["rows"])
def check_offsets_kernel(offsets_ptr, ends_ptr, stride, groups, rows, BLOCK: tl.constexpr):
    """A program owns BLOCK groups. It checks their ends, and stores them as int32."""
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    begins, ends = group_bounds(offsets_ptr, stride, own, groups)
    tl.device_assert((begins <= ends) & (ends <= rows), "offsets must be non-decreasing, and must stay within the rows")
    tl.store(ends_ptr + own, ends.to(tl.int32), own < groups)


def checked_ends(offsets: Tensor, rows: int) -> Tensor:
    ends = offsets.new_empty(len(offsets), dtype=torch.int32)
    launch(
        check_offsets_kernel, (ceil_div(len(ends), _BLOCK),), offsets, ends, offsets.stride(0), len(ends), rows,
        BLOCK=_BLOCK, num_warps=2, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return ends


@triton.jit
def order_groups_kernel(ends_ptr, order_ptr, groups, BLOCK: tl.constexpr):
    """A program owns BLOCK groups, and ranks each by counting the groups that are larger."""
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    begins, ends = group_bounds(ends_ptr, 1, own, groups)
    sizes, ranks = (ends - begins)[:, None], tl.zeros([BLOCK], tl.int32)
    for first in range(0, groups, BLOCK):
        others = first + tl.arange(0, BLOCK)
        other_begins, other_ends = group_bounds(ends_ptr, 1, others, groups)
        other_sizes = (other_ends - other_begins)[None, :]
        is_before = (other_sizes > sizes) | ((other_sizes == sizes) & (others[None, :] < own[:, None]))
        ranks += tl.sum(is_before.to(tl.int32), 1)
    tl.store(order_ptr + ranks, own, own < groups)


def largest_first(ends: Tensor) -> Tensor:
    """Returns the groups' indices, from the largest group to the smallest."""
    order = torch.empty_like(ends)
    launch(order_groups_kernel, (ceil_div(len(ends), _BLOCK),), ends, order, len(ends), BLOCK=_BLOCK, num_warps=8)
    return order
