"""Values that a `with` block sets, for its own thread or for the whole process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

Setting = TypeVar("Setting")


class ThreadSetting(threading.local, Generic[Setting]):
    def __init__(self, default: Setting) -> None:
        self.value = default

    @contextlib.contextmanager
    def set_to(self, value: Setting) -> Iterator[None]:
        previous, self.value = self.value, value
        try:
            yield
        finally:
            self.value = previous


class _Block(Generic[Setting]):
    def __init__(self, value: Setting) -> None:
        self.value = value


class ProcessSetting(Generic[Setting]):
    """A setting with the value of the latest block that is still open, since threads end their blocks in any order."""

    def __init__(self, default: Setting) -> None:
        self._open = [_Block(default)]

    @property
    def value(self) -> Setting:
        return self._open[-1].value

    @contextlib.contextmanager
    def set_to(self, value: Setting) -> Iterator[None]:
        self._open.append(block := _Block(value))
        try:
            yield
        finally:
            self._open.remove(block)
