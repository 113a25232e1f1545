"""Reads a scheduler's constants by giving it unit vectors, so that no solver's formulas are written twice.

The table is then proved on a whole run beside the scheduler. One that fails, as with thresholding, has none.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megawatt.engines.denoise.loop import Schedule
from megawatt.engines.denoise.update import StepCoefficients, reference

_LANES = 5  # x, the prediction, the last two estimates, noise
_TOLERANCE = 2e-4  # schedulers compute in fp32


class Stepper:
    """One run of a scheduler of diffusers, as a pipeline makes it. The user's own is left untouched."""

    def __init__(self, scheduler: Any, steps: int, device: torch.device | str = "cpu", **config: Any) -> None:
        self.scheduler = copy.deepcopy(scheduler)
        if config:
            self.scheduler.register_to_config(**config)
        moves = "device" in inspect.signature(scheduler.set_timesteps).parameters
        self.scheduler.set_timesteps(steps, **{"device": device} if moves else {})
        if hasattr(scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(0)  # or it looks the timestep up, and waits for the card
        self.timesteps = self.scheduler.timesteps
        self.start_scale = float(getattr(self.scheduler, "init_noise_sigma", 1))
        self._takes_generator = "generator" in inspect.signature(scheduler.step).parameters

    def input_for(self, x: Tensor, step: int) -> Tensor:
        scale = getattr(self.scheduler, "scale_model_input", None)
        return x if scale is None else scale(x, self.timesteps[step])

    def advance(self, prediction: Tensor, step: int, x: Tensor, generator: Any = None) -> Any:
        return self.scheduler.step(
            prediction, self.timesteps[step], x, **{"generator": generator} if self._takes_generator else {}
        )


class _Probe(NamedTuple):
    input_scale: float
    weights: list[float]  # by lane, in the next x
    estimate: list[float]  # by lane
    drawn: torch.dtype | None


class _Drawing(TorchFunctionMode):
    """Gives a scheduler `noise` for whatever it draws."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.noise = noise
        self.drawn: torch.dtype | None = None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.randn:
            return function(*args, **kwargs or {})
        self.drawn = kwargs.get("dtype") or torch.float32
        return self.noise.to(self.drawn, copy=True)


def read_schedule(scheduler: Any, steps: int) -> Schedule | None:
    if has_learned_variance(scheduler):
        return None
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            schedule = _read(scheduler, steps)
            return schedule if _is_true_to(schedule, Stepper(scheduler, steps)) else None
    except Exception:  # unit vectors are not what every scheduler expects, and its own step will then do
        return None


def has_learned_variance(scheduler: Any) -> bool:
    return getattr(scheduler.config, "variance_type", None) in ("learned", "learned_range")


def _read(scheduler: Any, steps: int) -> Schedule:
    clips = getattr(scheduler.config, "clip_sample", False)
    stepper = Stepper(scheduler, steps, clip_sample=False) if clips else Stepper(scheduler, steps)
    probes = list(_probes(stepper))
    # With the estimate clipped to nothing, what is left came by another way.
    direct = list(_probes(Stepper(scheduler, steps, clip_sample_range=0.0))) if clips else probes
    limit, rows = scheduler.config.clip_sample_range if clips else math.inf, []
    for at, (whole, rest) in enumerate(zip(probes, direct, strict=True)):
        estimate = [each if math.isfinite(each) else 0.0 for each in whole.estimate[:2]]
        through = sum((a - b) * e for a, b, e in zip(whole.weights, rest.weights, estimate, strict=False))
        of_estimate, scale = (
            through / (sum(e * e for e in estimate) or 1),
            probes[min(at + 1, len(probes) - 1)].input_scale,
        )
        rows.append(StepCoefficients(1.0, *estimate, limit, *rest.weights[:2], of_estimate, *rest.weights[2:], scale))  # type: ignore[call-arg]
    dtype = next((probe.drawn for probe in probes if probe.drawn is not None), torch.float64)
    draws = [probe.drawn is not None for probe in probes]
    rule = None if dtype == torch.float64 else dtype
    return Schedule(torch.tensor(rows, dtype=torch.float64), stepper.start_scale, probes[0].input_scale, draws, rule)


def _probes(stepper: Stepper) -> Iterator[_Probe]:
    x, prediction, last, last_but_one, noise = torch.eye(_LANES, dtype=torch.float64).view(_LANES, 1, 1, 1, _LANES)
    for step in range(len(stepper.timesteps)):
        history = getattr(stepper.scheduler, "model_outputs", None) or []
        for at, lane in zip(range(len(history) - 1, -1, -1), (last, last_but_one), strict=False):
            history[at] = None if history[at] is None else lane
        scale = float(stepper.input_for(x, step).flatten()[0])
        with _Drawing(noise) as drawing:
            result = stepper.advance(prediction, step, x)
        estimate = history[-1] if history else getattr(result, "pred_original_sample", None)
        estimate = torch.zeros_like(x) if estimate is None else estimate
        yield _Probe(scale, result[0].flatten().tolist(), estimate.flatten().tolist(), drawing.drawn)


def _is_true_to(schedule: Schedule, stepper: Stepper) -> bool:
    """Each step starts from the scheduler's own x, so that rounding does not add up."""
    generator = torch.Generator().manual_seed(0)
    state, given = torch.zeros(4, 2, 3, 4, 4, dtype=torch.float64), torch.zeros(2, 3, 4, 4, dtype=torch.float64)
    x, scale = 2 * torch.randn(given.shape, generator=generator).double() * stepper.start_scale, schedule.input_scale
    for step, row in enumerate(schedule.rows):
        prediction, noise = torch.randn(2, *x.shape, generator=generator).double()
        state[0], state[3], expected = x, noise, stepper.input_for(x, step)
        if not _is_near(x * scale, expected):
            return False
        with _Drawing(noise):
            x, scale = stepper.advance(prediction, step, x)[0].double(), float(row[-1])
        reference(state, given, row, prediction, None)
        if not _is_near(state[0], x):
            return False
    return True


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
