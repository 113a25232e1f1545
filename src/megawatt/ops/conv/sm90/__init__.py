"""The 1-D convolution on Hopper, for up to 32 positions: a launch of conv1d.cu."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div, power_of_two
from megawatt.runtime.cuda import CudaKernel, number_macros, settings_of

_JOB = struct.Struct("P3q" * 9 + "4P6if")
_LARGEST_CLUSTER, _MOST_TEAMS = 8, 4
_FIXED_BYTES, _SHARED_BYTES = 2592, 110_000  # of `Shared` without its lines, and in all


class Conv1dShape(NamedTuple):
    inputs: int
    taps: int
    stride: int
    columns: int
    teams: int
    cluster: int
    vector: int
    transposed: bool
    norm: bool

    @classmethod
    def of(cls, weight: Tensor, length: int, stride: int, groups: int, transposed: bool) -> "Conv1dShape":
        inputs, outputs, taps = weight.shape[not transposed], weight.shape[transposed], weight.shape[2]
        columns = max(power_of_two(length), 4)
        needed = ceil_div(outputs // groups * columns, 32) if groups else 2  # teams, for a group
        teams = power_of_two(ceil_div(needed, _LARGEST_CLUSTER)) if groups else needed
        vector = 1 if (taps if transposed else inputs * taps) % 4 else 4
        return cls(
            inputs,
            taps,
            1 if transposed else stride,
            columns,
            teams,
            ceil_div(needed, teams),
            vector,
            transposed,
            groups > 0,
        )

    @property
    def shared_bytes(self) -> int:
        return _FIXED_BYTES + 4 * self.inputs * ((self.columns - 1) * self.stride + self.taps)

    def why_not(self) -> str | None:
        if self.columns > 32 or self.teams > _MOST_TEAMS or self.shared_bytes > _SHARED_BYTES:
            return "it takes up to 32 positions, groups of up to 1,024 values, and an input that fits shared memory"
        return None


def launch_conv1d(
    y: Tensor, sums: Any, statistics: Any, x: Tensor, weight: Tensor, views: Sequence[Any], options: Any
) -> None:
    """`views` are the terms, and then the factor and the term after them."""
    (samples, outputs, length), taps = y.shape, weight.shape[2]
    sizes = Conv1dShape.of(weight, length, options.stride, options.groups, options.transposed)
    height = outputs // options.groups if options.groups else sizes.teams * 32 // sizes.columns
    weight = (
        weight
        if weight.is_contiguous() and weight.data_ptr() % 16 == 0
        else weight.clone(memory_format=torch.contiguous_format)
    )
    padding, spacing = (taps - 1 - options.padding, options.stride) if options.transposed else (options.padding, 1)
    fields = [field for view in (x, *views) for field in _view(view)]
    fields += [weight, y, sums, statistics, outputs, height, length, x.shape[2], padding, spacing, options.eps]
    if y.numel():
        blocks = samples * ceil_div(outputs, height) * sizes.cluster
        kernel_for(sizes, options.activation, x.dtype).run(blocks, _JOB, fields)


def _view(x: Tensor | None) -> tuple[Any, ...]:
    """Of [C], [N, C] or [N, C, L]."""
    strides = () if x is None else (0, *x.stride()) if x.ndim == 1 else x.stride()
    return x, *(*strides, 0, 0, 0)[:3]


@functools.cache
def kernel_for(sizes: Conv1dShape, activation: str, dtype: torch.dtype) -> CudaKernel:
    written = {"settings.cuh": "\n".join([*settings_of(sizes._asdict(), activation, dtype), *number_macros(dtype)])}
    source = Path(__file__).with_name("conv1d.cu")
    return CudaKernel(source, "conv1d_sm90_kernel", written, "sm_90a", 512, sizes.shared_bytes, overlaps=True)
