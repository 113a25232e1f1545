"""One step of any solver that is linear but for its clipping, from a row of a table:

prediction = unconditional + guidance (conditional - unconditional)
estimate   = clamp(x_to_estimate x + to_estimate prediction, ±limit)
x          = the sum of x, prediction, estimate, the last two estimates and noise, each with its weight
input      = input_scale x
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class StepCoefficients(NamedTuple):
    guidance: float
    x_to_estimate: float
    to_estimate: float
    limit: float
    of_x: float
    of_prediction: float
    of_estimate: float
    of_last: float
    of_last_but_one: float
    of_noise: float
    input_scale: float  # for the next step


def update(state: Tensor, given: Tensor, row: Tensor, conditional: Tensor, unconditional: Tensor | None = None) -> None:
    """`state` is x, the last two estimates and the noise, [4, ...] in fp32 or wider. `given` gets the next input."""
    _dispatch(
        state, given, row, conditional.contiguous(), None if unconditional is None else unconditional.contiguous()
    )


def reference(state: Tensor, given: Tensor, row: Tensor, conditional: Tensor, unconditional: Tensor | None) -> None:
    at, prediction, (x, last, last_but_one, noise) = StepCoefficients(*row), conditional.to(state.dtype), state
    if unconditional is not None:
        prediction = unconditional + at.guidance * (prediction - unconditional)
    estimate = (at.x_to_estimate * x + at.to_estimate * prediction).clamp(-at.limit, at.limit)
    terms = x, prediction, estimate, last, last_but_one, noise
    x = torch.stack([weight * term for weight, term in zip(at[4:10], terms, strict=True)]).sum(0)
    state[:3] = torch.stack((x, estimate, last))
    given.copy_(x * at.input_scale)


def _run_kernel(*arguments: Tensor) -> None:
    from megawatt.engines.denoise.kernel import launch_update

    launch_update(*arguments)


_dispatch = Dispatcher("denoise", Backend("triton", _run_kernel, why_no_kernel), Backend("reference", reference))
