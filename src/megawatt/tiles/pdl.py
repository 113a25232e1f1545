"""A kernel that starts while the one before it still runs, which hides its launch. Hopper and later can do that."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from megawatt.runtime.device import device_info, interpreting


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Until this returns, no memory may be read or written. It then lets the next kernel start."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


def pdl_options(beside: Tensor) -> dict[str, Any]:
    """Arguments of the launch of a kernel that opens with `pdl_wait`."""
    can = device_info(beside).capability >= 90 and not interpreting()
    return {"USE_PDL": True, "launch_pdl": True} if can else {"USE_PDL": False}
