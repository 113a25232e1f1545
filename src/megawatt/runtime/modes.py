"""The global state of PyTorch that decides what a call does, and the transforms and hooks that observe it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from megawatt.runtime import private
from megawatt.runtime.forcing import forcing

_choices_by_frame = weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]()  # one dict for each checkpoint


def modes() -> Hashable:
    """Returns the key of all global modes. A recording is replayed only under the key that it was made under."""
    autocast = private.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    return (
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, private.is_deterministic(),
        private.fp32_precision("cuda", "matmul"), private.fp32_precision("cuda", "conv"),
        private.allows_cudnn_attention(), torch.get_default_dtype(), forcing(),
        private.function_mode_count() and getattr(private.function_mode_at(0), "device", None),
    )  # fmt: skip


class OwnFunctionMode(torch.overrides.TorchFunctionMode):
    """A mode of ours, which a patch within it may leave for the length of its call."""


def is_in_own_mode() -> bool:
    count = private.function_mode_count()
    return count > 0 and isinstance(private.function_mode_at(count - 1), OwnFunctionMode)


def is_transformed() -> bool:
    """Returns whether a compiler, torch.jit, torch.func or a torch function mode needs to see PyTorch's own calls."""
    if torch.compiler.is_compiling() or private.in_functorch() or private.in_forward_ad() or private.in_jit_trace():
        return True
    count = private.function_mode_count()
    return count > 1 or (count == 1 and type(private.function_mode_at(0)).__name__ != "DeviceContext")


def checkpointing() -> bool:
    """Returns whether a non-reentrant checkpoint is on, whose recomputation must save exactly what its forward did."""
    hook = private.pack_hook()
    return hook is not None and "checkpoint" in f"{getattr(hook, '__module__', '')}{hook}".lower()


def checkpoint_choices() -> tuple[dict[Hashable, Any] | None, bool]:
    """Returns a dict that a non-reentrant checkpoint's forward and recomputation share, and whether this is the latter.

    The recomputation must save what the forward did, so it repeats the forward's choices whatever has changed since.
    """
    if torch.compiler.is_compiling() or (hook := private.pack_hook()) is None:
        return None, False
    frame, recomputes = private.checkpoint_frame(hook)
    return None if frame is None else _choices_by_frame.setdefault(frame, {}), recomputes


def in_backward() -> bool:
    return private.graph_task_id() != -1


def may_be_reentrant(training: bool) -> bool:
    """Returns whether this may be either pass of a reentrant checkpoint. Both must draw the same random numbers."""
    if not training or torch.is_grad_enabled():
        return training and in_backward() and not checkpointing()
    return not (private.forward_grad_is_enabled() or torch.is_inference_mode_enabled())


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Returns a context that restores the generators of the CPU and of `device`."""
    return torch.random.fork_rng([device] * (device.type == "cuda"))


class RandomState:
    """The state of a device's generator, from which a recomputation draws what its forward drew."""

    def __init__(self, device: torch.device) -> None:
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._state = self._generator.get_state()

    def restore(self) -> None:
        self._generator.set_state(self._state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = self._generator.get_state()
        self.restore()
        try:
            yield
        finally:
            self._generator.set_state(now)


def autocast_as_now(device: torch.device) -> Callable[[], torch.autocast]:
    """Returns a maker of contexts in which the device's autocast is as it is now."""
    kind = device.type
    return functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
