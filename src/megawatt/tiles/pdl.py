"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the previous one still runs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from megawatt.runtime.device import device_info, interpreting


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Waits for the previous kernel, then lets the next one start. No memory may be read or written before it."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


def pdl_options(tensor: Tensor) -> dict[str, Any]:
    """Returns the launch arguments of a kernel that opens with `pdl_wait`."""
    supported = device_info(tensor).capability >= 90 and not interpreting()
    return {"USE_PDL": True, "launch_pdl": True} if supported else {"USE_PDL": False}
