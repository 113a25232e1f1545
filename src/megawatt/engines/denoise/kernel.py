"""The solver's step as one kernel. update.py has its formula."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch


@triton.jit
def scheduler_step_kernel(
    state_ptr, given_ptr, row_ptr, conditional_ptr, unconditional_ptr, count: tl.int64, BLOCK: tl.constexpr
):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, ptrs = places < count, state_ptr + places
    x, last = tl.load(ptrs, mask), tl.load(ptrs + count, mask)
    prediction = tl.load(conditional_ptr + places, mask).to(tl.float32)
    if unconditional_ptr is not None:
        unconditional = tl.load(unconditional_ptr + places, mask).to(tl.float32)
        prediction = unconditional + tl.load(row_ptr) * (prediction - unconditional)
    estimate, limit = tl.load(row_ptr + 1) * x + tl.load(row_ptr + 2) * prediction, tl.load(row_ptr + 3)
    estimate = tl.where(estimate > limit, limit, tl.where(estimate < -limit, -limit, estimate))  # which keeps a NaN
    terms = x, prediction, estimate, last, tl.load(ptrs + 2 * count, mask), tl.load(ptrs + 3 * count, mask)
    x = tl.zeros_like(x)
    for index in tl.static_range(len(terms)):
        x += tl.load(row_ptr + 4 + index) * terms[index]
    tl.debug_barrier()  # a thread may write what another has read
    tl.store(ptrs, x, mask)
    tl.store(ptrs + count, estimate, mask)
    tl.store(ptrs + 2 * count, last, mask)
    tl.store(given_ptr + places, (x * tl.load(row_ptr + 10)).to(given_ptr.dtype.element_ty), mask)


def launch_update(state: Tensor, given: Tensor, row: Tensor, conditional: Tensor, unconditional: Tensor | None) -> None:
    count = given.numel()
    launch(
        scheduler_step_kernel,
        (ceil_div(count, 1024),),
        state,
        given,
        row,
        conditional,
        unconditional,
        count,
        BLOCK=1024,
    )
