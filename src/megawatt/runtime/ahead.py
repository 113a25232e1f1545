"""Compiles all the kernels of a call at once, on threads, where its launches would compile them one by one."""

import contextlib
import importlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime.device import why_no_triton
from megawatt.runtime.launch import builders, only_compiling
from megawatt.runtime.tapes.harmless import is_harmless
from megawatt.runtime.tapes.recorder import Recorder, Unrepeatable
from megawatt.runtime.tapes.shelf import paused
from megawatt.runtime.watchers import is_traced

Function = Callable[..., Sequence[Tensor]]

_rehearsed: set[Hashable] = set()


def is_first(kind: Hashable, x: Tensor) -> bool:
    """Whether this is the first call of its kind in the process that `rehearse` can take."""
    if is_traced() or kind in _rehearsed or not x.is_cuda or why_no_triton(x) is not None:
        return False
    busy = builders() is not None or torch._C._len_torch_dispatch_stack() or torch.cuda.is_current_stream_capturing()
    if busy or torch.is_anomaly_enabled():
        return False
    _rehearsed.add(kind)
    return True


def rehearse(function: Function, tensors: Sequence[Tensor]) -> None:
    """For code that is not known beforehand. It is ended at the first op that garbage could upset."""
    device = tensors[0].device
    with (
        contextlib.suppress(Unrepeatable),
        torch.random.fork_rng([device] * (device.type == "cuda")),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # a checkpoint counts what is saved
        compiling_ahead(),
        _Guard(device),
    ):
        run_aside(function, tensors)


def run_aside(function: Function, tensors: Sequence[Tensor]) -> None:
    """In both directions if it trains, on aliases that have no hook or `.grad`. The backward stays on this thread."""
    outputs = function(*(x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled()) for x in tensors))
    if roots := [x for x in outputs if x.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
            torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Our launches do not run, so their results are garbage. A kernel that fails here fails again when it is used."""
    triton = importlib.import_module("triton")
    with (
        _Builders(min(os.cpu_count() or 1, 16)) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        only_compiling(pool),
        paused(),
    ):
        yield


class _Guard(Recorder):
    """It also lets nothing be written that was there before."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.guarded = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_harmless(op):
            raise Unrepeatable
        return super().__torch_dispatch__(op, types, args, kwargs)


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
