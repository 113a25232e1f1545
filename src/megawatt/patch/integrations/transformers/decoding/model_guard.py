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


class ModelGuard(Guard):
    """Also holds what a CUDA graph assumes: the global modes, and the identity and the address of each tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, _SET_BY_EACH_CALL)
        self.lock = threading.RLock()  # held to check or to extend the guard, and while a trace changes the model
        self._modes, self._held = _current_modes(), self.tensors()
        self._addresses = _addresses_of(self._held)

    def is_current(self) -> bool:
        with self.lock:
            if not (self.holds() and _current_modes() == self._modes):
                return False
            tensors = self.tensors()
            return all(map(operator.is_, tensors, self._held)) and _addresses_of(tensors) == self._addresses

    @contextlib.contextmanager
    def growing(self) -> Iterator[None]:
        """Pins the tensors that the guard reaches for the first time within."""
        with self.lock:
            try:
                yield
            finally:
                new = self.tensors()[len(self._held) :]
                self._held += new
                self._addresses += _addresses_of(new)


def _current_modes() -> object:
    with torch.inference_mode(False), torch.no_grad():
        return modes()


def _addresses_of(tensors: list[Tensor]) -> list[int]:
    with no_subclass_functions():
        return list(map(Tensor.data_ptr, tensors))
