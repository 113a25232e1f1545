"""The cache of launch plans, keyed by all that a call's launches can depend on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.device import interpreting
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.modes import modes
from megawatt.runtime.observer import observed
from megawatt.runtime.replay.plan import LaunchPlan
from megawatt.runtime.replay.recorder import Recorder
from megawatt.runtime.settings import ProcessSetting

Result = TypeVar("Result")

# A recording costs a few plain calls, so a shape must first be seen this often.
_PLAIN_CALLS = 2
_MAX_KEYS = 2048

# The count of plain calls, then the plan; or None for a call that cannot be recorded.
_plans: dict[Hashable, Any] = {}
_previous_generation: dict[Hashable, Any] = {}  # entries unused since the limit was last reached
paused = ProcessSetting(False)  # disables replay, as tuning and profiling need


def forget() -> None:
    _plans.clear()
    _previous_generation.clear()


def is_on_another_gpu(x: Tensor) -> bool:
    """Returns whether `x` is not on the current GPU. Every launch plan assumes that its tensors are."""
    return x.is_cuda and x.get_device() != private.current_device()


def on_gpu_of(x: Tensor, function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls the function with the GPU of `x` as the current one. It is slow, so ask `is_on_another_gpu` first."""
    with torch.cuda.device(x.device):
        return function(*arguments)


def key_of(first: Tensor, arguments: Sequence[Any]) -> Hashable | None:
    """Returns the key of a call's plan, or None where no plan may run. `first` is its first tensor."""
    if paused.value or launches_skipped.value or private.dispatch_mode_count():
        return None
    if not (first.is_cuda or (first.is_cpu and interpreting())):
        return None
    layouts = [
        (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.get_device()) if isinstance(x, Tensor) else x
        for x in arguments
    ]
    return modes(), *layouts


def look_up(key: Hashable, at_once: bool = False) -> tuple[Any, bool]:
    """Returns the plan if there is one, and whether to record it now."""
    found = _plans.get(key, 0)
    if type(found) is not int:
        return found, False
    if len(_plans) >= _MAX_KEYS:  # as the lengths of a KV cache soon make it
        _previous_generation.clear()
        _previous_generation.update(_plans)
        _plans.clear()
    if type(found := _previous_generation.pop(key, found)) is not int:
        return _plans.setdefault(key, found), False
    _plans[key] = found + 1
    return None, at_once or found >= _PLAIN_CALLS


def store(key: Hashable, plan: Any, weight: int = 1) -> None:
    """Caches a plan, which counts as `weight` keys toward the limit."""
    _plans.update({(key, at): None for at in range(1, weight)} | {key: plan})


def planned(launcher: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
    """Replays a launcher whose launches follow from its tensors' layouts and its other, hashable, arguments."""

    def run(*arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if is_on_another_gpu(tensors[0]):
            return on_gpu_of(tensors[0], run, *arguments)
        if (key := key_of(tensors[0], arguments)) is None:
            return observed(launcher, arguments)
        plan, should_record = look_up((launcher, key))
        if plan is not None:
            return plan.replay(tensors)
        if not should_record:
            return launcher(*arguments)
        recorder = Recorder(tensors[0].device)
        aliases, results = recorder.record(launcher, arguments)
        program = recorder.take(results)
        store((launcher, key), LaunchPlan(program) if recorder.is_valid else None)
        originals = {id(alias): x for alias, x in zip(aliases, arguments, strict=True)}
        return tuple(originals.get(id(x), x) for x in results)

    return run
