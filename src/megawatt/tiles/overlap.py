"""A kernel that starts while the one before it still runs, which hides its launch. Hopper and later can do that."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from megawatt.runtime.device import card_of, interpreting


@triton.jit
def await_previous_kernel(OVERLAPS: tl.constexpr):
    """Until this returns, no memory may be read or written. It then lets the next kernel start."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


def overlapping(beside: Tensor) -> dict[str, Any]:
    """Arguments of the launch of a kernel that opens with `await_previous_kernel`."""
    can = card_of(beside).capability >= 90 and not interpreting()
    return {"OVERLAPS": True, "launch_pdl": True} if can else {"OVERLAPS": False}
