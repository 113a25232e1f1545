"""The tapes made so far, by all that a call's steps can depend on."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime.device import interpreting
from megawatt.runtime.launch import launches_skipped
from megawatt.runtime.observer import observed
from megawatt.runtime.tapes.recorder import Recorder
from megawatt.runtime.tapes.tape import Place, Tape

# A recording costs a few plain calls, so a shape must first have come this often.
_PLAIN_CALLS = 2
_MOST_KEYS = 2048

# The count of plain calls, then the tape; or None for a call that cannot be recorded.
_shelf: dict[Hashable, Any] = {}
_pauses = 0


def forget() -> None:
    _shelf.clear()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For while launchers are made to choose otherwise."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1


def key_of(first: Tensor, arguments: Sequence[Any]) -> Hashable | None:
    """None where no tape may run. `first` is the first of the tensors among the arguments."""
    if _pauses or launches_skipped() or torch._C._len_torch_dispatch_stack():
        return None
    device = first.get_device()
    if not (device == torch._C._cuda_getDevice() if first.is_cuda else first.is_cpu and interpreting()):
        return None
    flags = torch._C._get_fp32_precision_getter("cuda", "matmul"), torch._C._get_deterministic_algorithms()
    layouts = [
        (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.get_device()) if isinstance(x, Tensor) else x
        for x in arguments
    ]
    return *flags, torch._C._is_any_autocast_enabled(), *layouts


def look_up(key: Hashable, counts: bool = True) -> tuple[Any, bool]:
    """The tape if there is one, and whether to record it now. Only a call that `counts` brings that nearer."""
    found = _shelf.get(key, 0)
    if type(found) is not int:
        return found, False
    if not counts:
        return None, False
    if len(_shelf) >= _MOST_KEYS:
        _shelf.clear()
    _shelf[key] = found + 1
    return None, found >= _PLAIN_CALLS


def store(key: Hashable, tape: Any) -> None:
    _shelf[key] = tape


def taped(launcher: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
    """For a launcher whose steps follow from the layouts of its tensors, and from its other, hashable, arguments."""

    def run(*arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if (key := key_of(tensors[0], arguments)) is None:
            return observed(launcher, arguments)
        tape, due = look_up((launcher, key))
        if tape is not None:
            return tape.replay(tensors)
        return record((launcher, key), arguments, tensors) if due else launcher(*arguments)

    def record(key: Hashable, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        recorder = Recorder(tensors[0].device)
        aliases = [recorder.take(x) if isinstance(x, Tensor) else x for x in arguments]
        with recorder.recording():
            results = launcher(*aliases)
        inputs = {id(alias): x for alias, x in zip(aliases, arguments, strict=True)}
        outputs: list[Place | None] = [None if x is None else recorder.place_of(x) for x in results]
        store(key, None if recorder.spoiled else Tape(recorder.steps, range(len(tensors)), outputs))
        return tuple(inputs.get(id(x), x) for x in results)

    return run
