"""Compiles all the kernels of a call at once, on threads, where its launches would compile them one by one."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from megawatt.runtime import private
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.launch_modes import compile_pool
from megawatt.runtime.modes import forked_rng, is_capturing, is_transformed
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten
from megawatt.runtime.replay.cache import paused
from megawatt.runtime.replay.shortcuts import run_for_layout
from megawatt.runtime.replay.static_graph import gc_disabled

_DRAWS_INTO = ("bernoulli_", "normal_", "uniform_")
_precompiled: set[Hashable] = set()


def precompile(
    kind: Hashable,
    function: Callable[..., Sequence[Any]],
    arguments: Sequence[Any],
    others: Iterable[Sequence[Any]] = (),
) -> None:
    """Compiles what function(*arguments) and its backward would launch, once in the process for each kind of call.

    `others` are the arguments of calls that are expected later.
    """
    x = next(x for x in arguments if isinstance(x, Tensor))
    if is_transformed() or kind in _precompiled or not x.is_cuda or why_no_triton(x) is not None:
        return
    if compile_pool.value is not None or private.dispatch_mode_count() or is_capturing(x) or torch.is_anomaly_enabled():
        return
    _precompiled.add(kind)
    triton = importlib.import_module("triton")
    # A kernel that fails here fails again when it is used. Threads outnumber cores, as many wait for the GIL.
    with (
        gc_disabled(),
        _CompilePool(min(3 * (os.cpu_count() or 1), 48)) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        compile_pool.set_to(pool),
    ):
        for each in itertools.chain([arguments], others):
            dry_run(function, each)


def dry_run(function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> None:
    """Runs both directions on aliases that have no hook or `.grad`. It leaves no generator or tensor changed."""
    trains, device = torch.is_grad_enabled(), next(x.device for x in arguments if isinstance(x, Tensor))
    aliases = [x.detach().requires_grad_(trains and x.requires_grad) if isinstance(x, Tensor) else x for x in arguments]
    with (
        contextlib.suppress(Refusal, Exception),  # a genuine error is raised again by the real call
        forked_rng(device),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # a checkpoint counts what is saved
        paused.set_to(True),
        _UninitialisedGuard(),
    ):
        if roots := [x for x in aten.tensors_in(function(*aliases)) if x.requires_grad]:
            with torch.autograd.set_multithreading_enabled(False), private.no_autocast():
                torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))


class _UninitialisedGuard(private.DispatchMode):
    """Stops a dry run at the first op that depends on values, since our kernels leave their outputs uninitialised."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated: set[StorageWeakRef] = set()
        self._uninitialised: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if aten.name_of(op) in _DRAWS_INTO and len(aten.tensors_in(args)) == 1:  # as drop path does, into a new tensor
            self._uninitialised.discard(aten.storage_of(args[0]))
        uninitialised = [x for x in aten.tensors_in((args, kwargs)) if aten.storage_of(x) in self._uninitialised]
        is_risky = torch.Tag.nondeterministic_seeded in op.tags or aten.name_of(op).startswith(("linalg", "_linalg"))
        may_fail = bool(uninitialised) and (is_risky or not all(x.is_floating_point() for x in uninitialised))
        written = aten.written_by(op, args, kwargs)
        if aten.reads_values(op, args) or (may_fail and not aten.is_capture_safe(op)) or not written <= self._allocated:
            raise Refusal
        result = run_for_layout(op, args, kwargs)
        outputs = set(map(aten.storage_of, aten.tensors_in(result))) | written
        self._allocated |= outputs
        if uninitialised or aten.name_of(op) in aten.ALLOCATIONS:
            self._uninitialised |= outputs
        return result


class _CompilePool(ThreadPoolExecutor):
    """Builds each kernel and also its launcher, which Triton 3.6 compiles from C for each kernel and keeps on disk."""

    def submit(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        source = private.source_of_triton_build(build)
        # Only the launcher of a kernel with TMA descriptors depends on the kernel's metadata.
        if source is not None and "tensordesc" not in str(source.signature):
            super().submit(_build_launcher, source, None)
            return super().submit(build)
        return super().submit(_build_with_launcher, build)


def _build_with_launcher(build: Callable[[], Any]) -> Any:
    kernel = build()
    if hasattr(kernel, "metadata"):
        _build_launcher(kernel.src, kernel.metadata)
    return kernel


def _build_launcher(source: Any, metadata: Any) -> None:
    with contextlib.suppress(Exception):
        importlib.import_module("triton").runtime.driver.active.launcher_cls(source, metadata)


@contextlib.contextmanager
def starting_triton(x: Tensor) -> Iterator[None]:
    """Has Triton hash itself and build its driver on other threads, which its first kernel would wait for."""
    if not x.is_cuda or why_no_triton(x) is not None or "started" in _precompiled:
        yield
        return
    _precompiled.add("started")
    runtime = importlib.import_module("triton").runtime
    with ThreadPoolExecutor(2) as pool:  # an error here comes again with the first kernel
        pool.submit(lambda: runtime.cache.triton_key())
        pool.submit(lambda: runtime.driver.active)
        yield
