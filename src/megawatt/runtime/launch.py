"""The one place where a Triton kernel is launched."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import torch

from megawatt.runtime.cache import move_triton_s_cache
from megawatt.runtime.device import interpreting
from megawatt.runtime.ptxas import install_workaround
from megawatt.runtime.replay.recorder import this_thread
from megawatt.runtime.replay.triton_launch import opened


class _Mode(threading.local):
    shapes_only = False
    builders: Executor | None = None  # while launches only compile


_mode = _Mode()
_retired: list[Any] = []
_OPTIONS = {"warmup": False, "enable_fp_fusion": True}  # Triton 3.10 stops fusing multiplies and adds unless asked


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first tensor, on that device's current stream."""
    if _mode.shapes_only or 0 in grid:
        return
    first, recorder = next((x for x in args if isinstance(x, torch.Tensor)), None), this_thread.recorder
    if getattr(kernel, "hash", "") is None:
        _hash_helpers_first(kernel)
    if _mode.builders is not None:
        constants["warmup"] = True
    if interpreting():
        from megawatt.runtime.interpreter import interpret

        if recorder is None:
            interpret(kernel, grid, *args, **constants)
        else:
            recorder.call(interpret, kernel, grid, *args, **constants)
    elif first is not None and first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            _run(kernel, grid, args, constants)
    else:
        compiled = _run(kernel, grid, args, constants)
        if recorder is not None:
            recorder.launched(*opened(kernel, compiled, grid, args, constants))


def _run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    if not kernel.device_caches:
        install_workaround(kernel)
    try:
        return kernel.run(*args, grid=grid, **_OPTIONS | constants)
    except OSError as error:
        if not move_triton_s_cache(error):
            raise
    # It may hold a build whose launcher could not be stored. Plans may point into the others, so they stay loaded.
    _retired.append(dict(kernel.device_caches))
    kernel.device_caches.clear()
    return _run(kernel, grid, args, constants)


def _hash_helpers_first(kernel: Any) -> str:
    """In Triton 3.6 a kernel's hash depends on which of its helpers have one, so the disk cache would hit or miss by
    the order in which a process launches its kernels.
    """
    for name in kernel.fn.__code__.co_names:
        if getattr(helper := kernel.__globals__.get(name), "hash", "") is None and helper is not kernel:
            _hash_helpers_first(helper)
    return str(kernel.cache_key)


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
    _mode.builders = pool
    try:
        yield
    finally:
        _mode.builders = None


def builders() -> Executor | None:
    return _mode.builders


def launches_skipped() -> bool:
    return _mode.shapes_only


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(int(n) - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
