"""Notices a call into someone's compiled extension, which may write into a tensor without PyTorch knowing."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

_TRUSTED = sys.stdlib_module_names | {"numpy", "torch"}  # they reach a tensor only through functions that are seen


class Lookout:
    """It is the thread's profiling hook. One that is already there could not be put back, so it then sees nothing."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse, self._hook_is_free = refuse, sys.getprofile() is None

    @contextlib.contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        if not self._hook_is_free:
            yield
            return
        before = sys.getprofile()
        sys.setprofile(self._see if on else None)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not function.__module__:
            return
        home = str(getattr(function.__module__, "__name__", function.__module__))  # psutil puts the module itself there
        # The hook is not told the arguments. An import or a finaliser that comes by has no tensor at hand.
        if home.partition(".")[0] not in _TRUSTED and any(map(_has_tensor, frame.f_locals.values())):
            self._refuse(f"it calls {home}.{function.__name__}, an extension that PyTorch cannot see")


def _has_tensor(local: Any) -> bool:
    items = local.values() if type(local) is dict else local if type(local) in (tuple, list) else [local]
    return any(isinstance(item, Tensor) for item in items)
