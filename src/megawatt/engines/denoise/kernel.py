"""The scheduler's step as one kernel. update.py has its formula."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch


@triton.jit
def scheduler_step_kernel(
    state_ptr, model_input_ptr, coeffs_ptr, conditional_ptr, unconditional_ptr, numel: tl.int64, BLOCK: tl.constexpr
):
    """A program owns BLOCK elements, and fuses classifier-free guidance, the update and the next input's scaling.

    `coeffs_ptr` points to the fields of a `StepCoefficients`, in order. `state_ptr` points to x, the last two estimates
    and the noise.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, ptrs = offsets < numel, state_ptr + offsets
    x, last = tl.load(ptrs, mask), tl.load(ptrs + numel, mask)
    prediction = tl.load(conditional_ptr + offsets, mask).to(tl.float32)
    if unconditional_ptr is not None:
        unconditional = tl.load(unconditional_ptr + offsets, mask).to(tl.float32)
        guidance = tl.load(coeffs_ptr)
        prediction = unconditional + guidance * (prediction - unconditional)
    estimate = tl.load(coeffs_ptr + 1) * x + tl.load(coeffs_ptr + 2) * prediction  # of the clean sample
    limit = tl.load(coeffs_ptr + 3)
    estimate = tl.where(estimate > limit, limit, tl.where(estimate < -limit, -limit, estimate))  # which keeps a NaN
    second_last, noise = tl.load(ptrs + 2 * numel, mask), tl.load(ptrs + 3 * numel, mask)
    terms = x, prediction, estimate, last, second_last, noise
    x = tl.zeros_like(x)
    for index in tl.static_range(len(terms)):
        x += tl.load(coeffs_ptr + 4 + index) * terms[index]
    tl.debug_barrier()  # a thread may write what another has read
    tl.store(ptrs, x, mask)
    tl.store(ptrs + numel, estimate, mask)
    tl.store(ptrs + 2 * numel, last, mask)
    tl.store(model_input_ptr + offsets, (x * tl.load(coeffs_ptr + 10)).to(model_input_ptr.dtype.element_ty), mask)


def launch_update(
    state: Tensor, model_input: Tensor, coefficients: Tensor, conditional: Tensor, unconditional: Tensor | None
) -> None:
    numel = model_input.numel()
    launch(
        scheduler_step_kernel, (ceil_div(numel, 1024),),
        state, model_input, coefficients, conditional, unconditional, numel, BLOCK=1024,
    )  # fmt: skip
