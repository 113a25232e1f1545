"""One step of any solver that is linear but for its clipping, from that step's `StepCoefficients`:

prediction = unconditional + guidance (conditional - unconditional)
estimate   = clamp(estimate_from_x x + estimate_from_prediction prediction, ±limit)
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
    estimate_from_x: float
    estimate_from_prediction: float
    limit: float
    x_weight: float
    prediction_weight: float
    estimate_weight: float
    last_weight: float
    second_last_weight: float
    noise_weight: float
    input_scale: float  # for the next step


def update(
    state: Tensor, model_input: Tensor, coefficients: Tensor, conditional: Tensor, unconditional: Tensor | None = None
) -> None:
    """Advances `state` by one step in place, and writes the next input to `model_input`.

    `state` is x, the last two estimates and the noise: [4, ...], in fp32 or wider.
    """
    _dispatch(
        state,
        model_input,
        coefficients,
        conditional.contiguous(),
        None if unconditional is None else unconditional.contiguous(),
    )


def reference(
    state: Tensor, model_input: Tensor, coefficients: Tensor, conditional: Tensor, unconditional: Tensor | None
) -> None:
    c, prediction, (x, last, second_last, noise) = StepCoefficients(*coefficients), conditional.to(state.dtype), state
    if unconditional is not None:
        prediction = unconditional + c.guidance * (prediction - unconditional)
    estimate = (c.estimate_from_x * x + c.estimate_from_prediction * prediction).clamp(-c.limit, c.limit)
    terms = x, prediction, estimate, last, second_last, noise
    weights = c.x_weight, c.prediction_weight, c.estimate_weight, c.last_weight, c.second_last_weight, c.noise_weight
    x = torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)]).sum(0)
    state[:3] = torch.stack((x, estimate, last))
    model_input.copy_(x * c.input_scale)


def _run_kernel(*arguments: Tensor) -> None:
    from megawatt.engines.denoise.kernel import launch_update

    launch_update(*arguments)


_dispatch = Dispatcher("denoise", Backend("triton", _run_kernel, why_no_kernel), Backend("reference", reference))
