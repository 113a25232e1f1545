"""The two modes in which launchers run but launch nothing: shape inference and precompilation."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor


class _LaunchState(threading.local):
    shapes_only = False
    compile_pool: Executor | None = None  # set within compile_only


_state = _LaunchState()


@contextlib.contextmanager
def skipping_launches() -> Iterator[None]:
    """Makes launchers allocate their outputs but launch nothing, so that each is its own fake implementation."""
    previous, _state.shapes_only = _state.shapes_only, True
    try:
        yield
    finally:
        _state.shapes_only = previous


@contextlib.contextmanager
def compile_only(pool: Executor) -> Iterator[None]:
    """Makes launches compile their kernels on `pool`, and run nothing."""
    _state.compile_pool = pool
    try:
        yield
    finally:
        _state.compile_pool = None


def compile_pool() -> Executor | None:
    return _state.compile_pool


def launches_skipped() -> bool:
    return _state.shapes_only
