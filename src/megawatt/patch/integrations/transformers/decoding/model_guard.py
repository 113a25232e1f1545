"""The guard of a model whose steps are replayed."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.guard import HOOKS, Guard
from megawatt.patch.integrations.hooks import CHECKPOINT, is_input_grad_hook
from megawatt.patch.integrations.trainers import without_checkpointing
from megawatt.runtime.modes import modes
from megawatt.runtime.private import no_subclass_functions

_IGNORED = {
    "rope_deltas",  # set by each call of Qwen's models of text and images, for a forward that is given no positions
    "gradient_checkpointing", CHECKPOINT,  # which is off whenever we call the model
    "_require_grads_hook", "_require_grads_hooks",  # handles, which a trainer replaces around each rollout
    "_cached_continuous_batching_manager",
}  # fmt: skip
_NBYTES = operator.attrgetter("nbytes")


class ModelGuard(Guard):
    """A guard that also holds what a CUDA graph assumes: the global modes, and each tensor's identity and address."""

    has_backward = False

    def __init__(self, model: Any) -> None:
        self._embedding_hooks = model.get_input_embeddings()._forward_hooks
        super().__init__(model, _IGNORED)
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

    def holds_only_live_tensors(self) -> bool:
        """Returns whether the model still has every module and tensor that the guard keeps alive."""
        with self.lock:
            tensors = self.tensors()
            is_same = len(tensors) == len(self._held) and all(map(operator.is_, tensors, self._held))
            return is_same and _places_of(tensors) == self._places and not self.is_obsolete()

    @contextlib.contextmanager
    def growing(self) -> Iterator[None]:
        """Surrounds each new reading of the model, and pins the tensors that the guard first reaches in it."""
        with self.lock:
            if not self.finish_check():
                raise RuntimeError("the model was changed while it was generating")
            try:
                with without_checkpointing(self.modules):
                    yield
            finally:
                new = self.tensors()[len(self._held) :]
                self._held += new
                self._places += _places_of(new)

    def _add_hooks(self, own: dict[str, Any]) -> None:
        for hooks in (own[name] for name in HOOKS):
            # A trainer adds one more whenever it turns checkpointing on.
            if hooks is self._embedding_hooks or any(map(is_input_grad_hook, hooks.values())):
                self._add_read(_other_hooks, hooks)
            else:
                self._add_container(hooks)


def _other_hooks(hooks: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(hook for hook in hooks.values() if not is_input_grad_hook(hook))


def _current_modes() -> object:
    with torch.inference_mode(False), torch.no_grad():
        return modes()


def _places_of(tensors: list[Tensor]) -> list[tuple[int, int]]:
    with no_subclass_functions():
        return list(zip(map(Tensor.data_ptr, tensors), map(_NBYTES, tensors), strict=True))
