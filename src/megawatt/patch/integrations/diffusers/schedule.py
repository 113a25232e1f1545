"""Extracts a scheduler's coefficients by giving it unit vectors, so that no solver's formulas are written twice.

The table is then checked against the scheduler over a whole run. One that fails, as with thresholding, gets no table.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megawatt.engines.denoise.loop import Generators, Schedule
from megawatt.engines.denoise.update import StepCoefficients, reference

_BASIS_SIZE = 5  # x, the prediction, the last two estimates, noise
_TOLERANCE = 2e-4  # schedulers compute in fp32


class Steps(NamedTuple):
    """The arguments of a scheduler's `set_timesteps`."""

    number: int
    sigmas: tuple[float, ...] | None = None
    mu: float | None = None

    def set_on(self, scheduler: Any, device: torch.device | str) -> None:
        takes = inspect.signature(scheduler.set_timesteps).parameters
        given = {"sigmas": self.sigmas and np.array(self.sigmas), "mu": self.mu}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if unknown := options.keys() - takes.keys():
            raise ValueError(f"{type(scheduler).__name__} takes no {' or '.join(sorted(unknown))}")
        options |= {"device": device} if "device" in takes else {}
        scheduler.set_timesteps(*[self.number] * (self.sigmas is None), **options)


def shifts_dynamically(scheduler: Any) -> bool:
    return bool(getattr(scheduler.config, "use_dynamic_shifting", False))


def shift_for(scheduler: Any, tokens: int) -> float:
    """Returns the `mu` that pipelines give a scheduler with dynamic shifting. It is linear in the number of tokens."""
    defaults = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
    few, many, low, high = (getattr(scheduler.config, name, default) for name, default in defaults.items())
    return float(low + (high - low) * (tokens - few) / (many - few))


class SchedulerRun:
    """One run of a scheduler of diffusers, as a pipeline makes it. The user's own is left untouched."""

    def __init__(self, scheduler: Any, steps: Steps, device: torch.device | str = "cpu", **config: Any) -> None:
        self.scheduler = copy.deepcopy(scheduler)
        if config:
            self.scheduler.register_to_config(**config)
        steps.set_on(self.scheduler, device)
        if hasattr(scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(0)  # or it looks the timestep up, and synchronises with the GPU
        self.timesteps = self.scheduler.timesteps
        self.init_noise_sigma = float(getattr(self.scheduler, "init_noise_sigma", 1))
        self._takes_generator = "generator" in inspect.signature(scheduler.step).parameters

    def scale_input(self, x: Tensor, step: int) -> Tensor:
        scale = getattr(self.scheduler, "scale_model_input", None)
        return x if scale is None else scale(x, self.timesteps[step])

    def advance(self, prediction: Tensor, step: int, x: Tensor, generator: Generators = None) -> Any:
        return self.scheduler.step(
            prediction, self.timesteps[step], x, **{"generator": generator} if self._takes_generator else {}
        )


class _StepResponse(NamedTuple):
    input_scale: float
    weights: list[float]  # of each basis vector, in the next x
    estimate: list[float]  # of each basis vector, in the estimate
    noise_dtype: torch.dtype | None


class _FixedNoise(TorchFunctionMode):
    """Makes torch.randn return `noise`, and records the dtype that was asked for."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.noise = noise
        self.noise_dtype: torch.dtype | None = None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.randn:
            return function(*args, **kwargs or {})
        self.noise_dtype = kwargs.get("dtype") or torch.float32
        return self.noise.to(self.noise_dtype, copy=True)


def extract_schedule(scheduler: Any, steps: Steps) -> Schedule | None:
    if has_learned_variance(scheduler):
        return None
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            schedule = _extract(scheduler, steps)
            return schedule if _matches_scheduler(schedule, SchedulerRun(scheduler, steps)) else None
    except Exception:  # unit vectors are not what every scheduler expects, and its own step will then do
        return None


def has_learned_variance(scheduler: Any) -> bool:
    return getattr(scheduler.config, "variance_type", None) in ("learned", "learned_range")


def _extract(scheduler: Any, steps: Steps) -> Schedule:
    clips = getattr(scheduler.config, "clip_sample", False)
    run = SchedulerRun(scheduler, steps, clip_sample=False) if clips else SchedulerRun(scheduler, steps)
    responses = list(_step_responses(run))
    # With the estimate clipped to zero, what is left is each input's direct contribution.
    direct_responses = (
        list(_step_responses(SchedulerRun(scheduler, steps, clip_sample_range=0.0))) if clips else responses
    )
    limit, coefficients = scheduler.config.clip_sample_range if clips else math.inf, []
    for index, (total, direct) in enumerate(zip(responses, direct_responses, strict=True)):
        estimate = [each if math.isfinite(each) else 0.0 for each in total.estimate[:2]]
        via_estimate = sum((a - b) * e for a, b, e in zip(total.weights, direct.weights, estimate, strict=False))
        estimate_weight = via_estimate / (sum(e * e for e in estimate) or 1)
        scale = responses[min(index + 1, len(responses) - 1)].input_scale
        weights = *direct.weights[:2], estimate_weight, *direct.weights[2:]
        coefficients.append(StepCoefficients._make((1.0, *estimate, limit, *weights, scale)))
    dtype = next((response.noise_dtype for response in responses if response.noise_dtype is not None), torch.float64)
    draws_noise = [response.noise_dtype is not None for response in responses]
    noise_dtype = None if dtype == torch.float64 else dtype
    table = torch.tensor(coefficients, dtype=torch.float64)
    return Schedule(table, run.init_noise_sigma, responses[0].input_scale, draws_noise, noise_dtype)


def _step_responses(run: SchedulerRun) -> Iterator[_StepResponse]:
    basis = torch.eye(_BASIS_SIZE, dtype=torch.float64).view(_BASIS_SIZE, 1, 1, 1, _BASIS_SIZE)
    x, prediction, last, second_last, noise = basis
    for step in range(len(run.timesteps)):
        history = getattr(run.scheduler, "model_outputs", None) or []
        for index, basis_vector in zip(range(len(history) - 1, -1, -1), (last, second_last), strict=False):
            history[index] = None if history[index] is None else basis_vector
        scale = float(run.scale_input(x, step).flatten()[0])
        with _FixedNoise(noise) as fixed_noise:
            result = run.advance(prediction, step, x)
        estimate = history[-1] if history else getattr(result, "pred_original_sample", None)
        estimate = torch.zeros_like(x) if estimate is None else estimate
        yield _StepResponse(scale, result[0].flatten().tolist(), estimate.flatten().tolist(), fixed_noise.noise_dtype)


def _matches_scheduler(schedule: Schedule, run: SchedulerRun) -> bool:
    """Compares the table with the scheduler. Each step starts from the scheduler's x, so rounding does not add up."""
    generator = torch.Generator().manual_seed(0)
    state, model_input = torch.zeros(4, 2, 3, 4, 4, dtype=torch.float64), torch.zeros(2, 3, 4, 4, dtype=torch.float64)
    x = 2 * torch.randn(model_input.shape, generator=generator).double() * run.init_noise_sigma
    scale = schedule.input_scale
    for step, row in enumerate(schedule.coefficients):
        prediction, noise = torch.randn(2, *x.shape, generator=generator).double()
        state[0], state[3], expected = x, noise, run.scale_input(x, step)
        if not _is_near(x * scale, expected):
            return False
        with _FixedNoise(noise):
            x, scale = run.advance(prediction, step, x)[0].double(), float(row[-1])
        reference(state, model_input, row, prediction, None)
        if not _is_near(state[0], x):
            return False
    return True


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
