"""A launch plan: the allocations, kernel launches and ATen ops of a call. It holds no tensor and no address."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.ir import Program

Layout = tuple[Sequence[int], tuple[int, ...], torch.dtype]  # shape, strides, dtype


def layout_of(x: Tensor) -> Layout:
    return x.shape, x.stride(), x.dtype


def view_of(base: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a view that starts `offset` bytes after `base` does."""
    start = (int(base.storage_offset()) * base.itemsize + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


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
