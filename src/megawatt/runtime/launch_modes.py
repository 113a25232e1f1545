"""The two modes in which launchers run but launch nothing: for shapes only, and to compile."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor


class _LaunchState(threading.local):
    shapes_only = False
    compile_pool: Executor | None = None  # while launches only compile


_mode = _LaunchState()


@contextlib.contextmanager
def skipping_launches() -> Iterator[None]:
    """Launchers allocate and launch nothing, which makes each its own fake implementation."""
    previous, _mode.shapes_only = _mode.shapes_only, True
    try:
        yield
    finally:
        _mode.shapes_only = previous


@contextlib.contextmanager
def only_compiling(pool: Executor) -> Iterator[None]:
    _mode.compile_pool = pool
    try:
        yield
    finally:
        _mode.compile_pool = None


def compile_pool() -> Executor | None:
    return _mode.compile_pool


def launches_skipped() -> bool:
    return _mode.shapes_only
