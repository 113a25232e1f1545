"""Detects other threads that could use CUDA while this one captures a CUDA graph.

A device-wide synchronisation ends a capture in any mode, and a draw from the default generator raises during one.
"""

import contextlib
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from megawatt.runtime.modes import in_backward
from megawatt.runtime.private import COMPILE_WORKERS
from megawatt.runtime.settings import ThreadSetting

_INSTALL_PATHS = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")))
_CONDITION_WAIT = threading.Condition.wait.__code__

# Packages and modules that import torch, but reach CUDA only through other code, which a stack would show.
bystanders: set[str] = set()
# A background thread sets this to a context in which the threads that it serves stand still.
holding_others = ThreadSetting[Callable[[], contextlib.AbstractContextManager[None]]](contextlib.nullcontext)


def why_thread_unsafe() -> str | None:
    """Returns the reason not to capture now, if there is one."""
    if len(sys._current_frames()) == 1:
        return None
    this_ident = threading.get_ident()
    others = {
        ident: frame for ident, frame in sys._current_frames().items() if ident != this_ident and _may_use_cuda(frame)
    }
    # In a backward, this is the autograd thread and the caller waits for it.
    if in_backward() and [frame.f_code.co_name for frame in others.values()] == ["_engine_run_backward"]:
        return None
    names = [thread.name for thread in threading.enumerate() if thread.ident in others]
    return f"another thread ({', '.join(names) or 'unnamed'}) could use CUDA during the capture" if others else None


def _may_use_cuda(innermost: FrameType) -> bool:
    """Returns False for a thread that waits with no timeout, or runs only installed code that imports no torch."""
    if innermost.f_code is _CONDITION_WAIT:
        variables = innermost.f_locals
        if variables["timeout"] is None and variables.get("waiter") in variables["self"]._waiters:
            return False
    frames = list(_stack(innermost))
    if any(frame.f_code.co_name == "_pin_memory_loop" for frame in frames):  # a DataLoader's, which only pins
        return False
    if any(frame.f_globals.get("__package__") == COMPILE_WORKERS for frame in frames):
        return False
    return any(_may_call_torch(frame) for frame in frames)


def _may_call_torch(frame: FrameType) -> bool:
    if not bystanders.isdisjoint(map(frame.f_globals.get, ("__package__", "__name__"))):
        return False
    file = frame.f_code.co_filename
    return "torch" in frame.f_globals or not (file.startswith(_INSTALL_PATHS) or "-packages" in file)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        is_spawned = frame.f_globals.get("__name__") == "multiprocessing.spawn"  # below it is multiprocessing's `-c`
        frame = None if is_spawned else frame.f_back
