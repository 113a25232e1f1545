"""Compiles all the kernels of a call at once, on threads, where its launches would compile them one by one."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from megawatt.runtime.launch import only_compiling
from megawatt.runtime.tapes.shelf import paused


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Our launches do not run, so their results are garbage. A kernel that fails here fails again when it is used."""
    triton = importlib.import_module("triton")
    with (
        _Builders(min(os.cpu_count() or 1, 16)) as builders,
        triton.AsyncCompileMode(builders, ignore_errors=True),
        only_compiling(builders),
        paused(),
    ):
        yield


class _Builders(ThreadPoolExecutor):
    def submit(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(_with_its_launcher, build)


def _with_its_launcher(build: Callable[[], Any]) -> Any:
    """Triton 3.6 has a C compiler make one for each kernel, and keeps it on disk."""
    kernel = build()
    if hasattr(kernel, "metadata"):
        with contextlib.suppress(Exception):
            importlib.import_module("triton").runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel
