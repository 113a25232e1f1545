"""A launch plan: the allocations, kernel launches and ATen ops of a call. It holds no tensor and no address."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.ir import Program

# From the addresses of a kernel's tensors to a function that launches it on a stream.
Bind = Callable[[Sequence[int]], Callable[[int], None]]
Layout = tuple[Sequence[int], tuple[int, ...], torch.dtype]  # shape, strides, dtype


def layout_of(x: Tensor) -> Layout:
    return x.shape, x.stride(), x.dtype


def view_of(base: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a view that starts `offset` bytes after `base` does."""
    start = (int(base.storage_offset()) * base.itemsize + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


class Launch:
    """One kernel launch of a plan. Each pointer is a byte offset from the address of a base tensor."""

    def __init__(self, bind: Bind, offsets: Sequence[int]) -> None:
        self.bind, self.offsets = bind, offsets

    def __call__(self, stream: int, *bases: Tensor) -> None:
        _bind_cached(self, *map(Tensor.data_ptr, bases))(stream)


@functools.lru_cache(8192)
def _bind_cached(launch: Launch, *bases: int) -> Callable[[int], None]:
    """Binds a launch to addresses. The cache hits because PyTorch's allocator repeats them step after step."""
    return launch.bind(list(map(operator.add, bases, launch.offsets)))


class LaunchPlan:
    """A compiled program of allocations, launches and ATen ops, whose first input is the stream."""

    def __init__(self, program: Program) -> None:
        self.program, self._run = program, program.compile()

    def replay(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Runs on the current stream of the tensors' device, which must be the current one."""
        stream = private.raw_stream(tensors[0].get_device()) if tensors[0].is_cuda else 0
        # The recorder saw the ops from below autocast and autograd.
        with private.no_autocast(), private.below_autograd():
            return self._run(stream, *tensors)
