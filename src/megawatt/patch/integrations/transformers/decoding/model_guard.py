"""The guard of a model whose steps are replayed."""

import contextlib
import operator
import threading
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from megawatt.graph.guard import Guard
from megawatt.runtime.modes import modes
from megawatt.runtime.private import no_subclass_functions

_SET_BY_EACH_CALL = {"rope_deltas"}  # in Qwen's models of text and images, for a forward that is given no positions
_NBYTES = operator.attrgetter("nbytes")


class ModelGuard(Guard):
    """Also holds what a CUDA graph assumes: the global modes, and the identity and the address of each tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, _SET_BY_EACH_CALL)
        self.lock = threading.RLock()  # held to check or to extend the guard, and while a trace changes the model
        self._modes, self._held = _current_modes(), self.tensors()
        self._places, self._is_deferred = _places_of(self._held), False

    def is_current(self) -> bool:
        with self.lock:
            return self.defer_check() and self.finish_check()

    def defer_check(self) -> bool:
        """Returns whether a replay would read valid memory. Its results count only once `finish_check` has passed."""
        with self.lock:
            self._is_deferred = True
            return _current_modes() == self._modes and _places_of(self._held) == self._places and self.values_hold()

    def finish_check(self) -> bool:
        """Checks the rest, without waiting for the device."""
        with self.lock:
            if self._is_deferred:
                self._is_deferred = not (self.holds_on_host() and all(map(operator.is_, self.tensors(), self._held)))
            return not self._is_deferred

    @contextlib.contextmanager
    def growing(self) -> Iterator[None]:
        """Surrounds each new reading of the model, and pins the tensors that the guard first reaches in it."""
        with self.lock:
            if not self.finish_check():
                raise RuntimeError("the model was changed while it was generating")
            try:
                yield
            finally:
                new = self.tensors()[len(self._held) :]
                self._held += new
                self._places += _places_of(new)


def _current_modes() -> object:
    with torch.inference_mode(False), torch.no_grad():
        return modes()


def _places_of(tensors: list[Tensor]) -> list[tuple[int, int]]:
    with no_subclass_functions():
        return list(zip(map(Tensor.data_ptr, tensors), map(_NBYTES, tensors), strict=True))
