"""The plans of a model that a trainer may have prepared."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.views import ForwardPlan
from megawatt.patch.integrations.trainers import autocast_of, without_checkpointing
from megawatt.patch.integrations.transformers.decoding.model_guard import ModelGuard
from megawatt.patch.integrations.transformers.decoding.plans import ForwardPlans


def _as_the_model_runs(plan_for: Callable[..., ForwardPlan]) -> Callable[..., ForwardPlan]:
    def wrapped(plans: "TrainedPlans", *sizes: int) -> ForwardPlan:
        with _autocast(plans.autocast):
            plan = plan_for(plans, *sizes)
        if plan.why_not_fused is not None:
            plan = plan._replace(run=functools.partial(_run_without_checkpointing, plans._guard, plan.run))
        if plans.autocast is not None:
            plan = plan._replace(run=functools.partial(_run_under, plans.autocast, plan.run))
        return plan

    return wrapped


class TrainedPlans(ForwardPlans):
    """Plans that are made and run with checkpointing off, and under the autocast of the forward's wrapper.

    A trace cannot switch autocast, so it is on from the start. The sampler and the caller's code stay outside it.
    """

    prompt, step = _as_the_model_runs(ForwardPlans.prompt), _as_the_model_runs(ForwardPlans.step)
    chunk = _as_the_model_runs(ForwardPlans.chunk)

    @functools.cached_property
    def autocast(self) -> tuple[str, torch.dtype, bool] | None:
        return autocast_of(self._guard.root)


@contextlib.contextmanager
def _autocast(settings: tuple[str, torch.dtype, bool] | None) -> Iterator[None]:
    if settings is None:
        yield
        return
    try:
        with torch.autocast(*settings, cache_enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()  # which the wrapper turns on again, and from which no graph may take a weight


def _run_under(settings: tuple[str, torch.dtype, bool], run: Callable[..., Tensor], *args: Any) -> Tensor:
    with _autocast(settings):
        return run(*args)


def _run_without_checkpointing(guard: ModelGuard, run: Callable[..., Tensor], *args: Any) -> Tensor:
    with guard.lock, without_checkpointing(guard.modules):
        return run(*args)
