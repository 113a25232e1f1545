"""Lets a profiler see our launchers, which PyTorch's dispatcher does not."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

Count = float | Callable[[], float]  # of FLOPs. A function is called after the run, so it may read a tensor


class Observer(Protocol):
    def run_launcher(self, launcher: Callable[..., Any], arguments: Sequence[Any]) -> Any: ...

    def add_flops(self, count: Count, operands: torch.dtype) -> None: ...

    def add_grouped_reads(self, weights: Sequence[Tensor | None], ends: Tensor) -> None: ...


# Not thread-local, since a backward runs on an autograd thread.
_current: Observer | None = None


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    global _current
    if _current is not None:
        raise RuntimeError("a profile is already running in this process")
    _current = observer
    try:
        yield
    finally:
        _current = None


def observed(launcher: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return launcher(*arguments) if _current is None else _current.run_launcher(launcher, arguments)


def count_gemm_flops(count: Count, operands: torch.dtype) -> None:
    """Reports the tensor-core FLOPs of the running launcher to the profiler, if one is on."""
    if _current is not None:
        _current.add_flops(count, operands)


def count_grouped_reads(weights: Sequence[Tensor | None], ends: Tensor) -> None:
    """Reports that the running launcher reads only those groups of `weights` [E, ...] that have rows, by `ends` [E]."""
    if _current is not None:
        _current.add_grouped_reads(weights, ends)
