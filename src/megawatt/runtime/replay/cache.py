"""The cache of launch plans, keyed by all that a call's launches can depend on."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.device import interpreting
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.modes import modes
from megawatt.runtime.observer import observed
from megawatt.runtime.replay.recorder import Recorder

# A recording costs a few plain calls, so a shape must first be seen this often.
_PLAIN_CALLS = 2
_MAX_KEYS = 2048

# The count of plain calls, then the plan; or None for a call that cannot be recorded.
_plans: dict[Hashable, Any] = {}
_previous_generation: dict[Hashable, Any] = {}  # entries unused since the limit was last reached
_pauses = 0


def forget() -> None:
    _plans.clear()
    _previous_generation.clear()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Disables replay, as tuning and profiling need."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1


def key_of(first: Tensor, arguments: Sequence[Any]) -> Hashable | None:
    """Returns None where no plan may run. `first` is the first of the tensors among the arguments."""
    if _pauses or launches_skipped() or private.dispatch_mode_count():
        return None
    if not (first.get_device() == private.current_device() if first.is_cuda else first.is_cpu and interpreting()):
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
        if (key := key_of(tensors[0], arguments)) is None:
            return observed(launcher, arguments)
        plan, should_record = look_up((launcher, key))
        if plan is not None:
            return plan.replay(tensors)
        return record((launcher, key), arguments, tensors) if should_record else launcher(*arguments)

    def record(key: Hashable, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        recorder = Recorder(tensors[0].device)
        aliases = [recorder.add_input(x) if isinstance(x, Tensor) else x for x in arguments]
        inputs = [recorder.value_of(x) for x in aliases if isinstance(x, Tensor)]
        with recorder.recording():
            results = launcher(*aliases)
        outputs = list(map(recorder.value_of, results))
        store(key, recorder.plan(inputs, outputs) if recorder.is_valid else None)
        originals = {id(alias): x for alias, x in zip(aliases, arguments, strict=True)}
        return tuple(originals.get(id(x), x) for x in results)

    return run
