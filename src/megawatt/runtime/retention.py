"""Selective checkpointing: a few calls of a costly op keep their results for the recomputation."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.modes import checkpoint_choices
from megawatt.runtime.settings import ThreadSetting

# At once, on one device. A fused block peaks below stock's by about 3 attention outputs in Flux and 6 in Wan, so a
# step that keeps this many still needs less memory than stock.
MAX_KEPT = 2
_Results = tuple[Tensor | None, ...]

_kept_counts = Counter[torch.device]()


class _Kept:
    def __init__(self, results: _Results, device: torch.device) -> None:
        self.results, self._device = tuple(None if x is None else x.detach() for x in results), device
        self._versions = self._read_versions()
        _kept_counts[device] += 1

    def __del__(self) -> None:
        _kept_counts[self._device] -= 1

    def is_unchanged(self) -> bool:
        return self._read_versions() == self._versions

    def _read_versions(self) -> list[int]:
        return [private.version_of(x) for x in self.results if x is not None]


class _Calls:
    """The calls within one checkpoint, in order, each with what it kept."""

    def __init__(self) -> None:
        self._pending, self._backward = deque[_Kept | None](), -1

    def run(self, launcher: Callable[..., _Results], arguments: Sequence[Any]) -> _Results:
        if not checkpoint_choices()[1]:
            results, device = launcher(*arguments), arguments[0].device
            self._pending.append(_Kept(results, device) if _kept_counts[device] < MAX_KEPT else None)
            return results
        # A second recomputation starts from the first call again, wherever the last one ended.
        if self._backward not in (-1, private.graph_task_id()):
            self._pending.clear()
        self._backward = private.graph_task_id()
        found = self._pending.popleft() if self._pending else None
        return found.results if found is not None and found.is_unchanged() else launcher(*arguments)


active = ThreadSetting[_Calls | None](None)


def retaining(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls the function. Under a checkpoint, its ops' results may be kept instead of recomputed."""
    if (choices := checkpoint_choices()[0]) is None:
        return function(*args, **kwargs)
    with active.set_to(choices.setdefault(_Calls, _Calls())):
        return function(*args, **kwargs)
