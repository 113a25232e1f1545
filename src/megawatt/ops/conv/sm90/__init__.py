"""The launcher of conv1d.cu, the Hopper conv1d for up to 32 output positions."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.conv.options import Conv1dOptions
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.cuda import CudaKernel, config_lines, number_macros

_PARAMS = struct.Struct("P3q" * 9 + "4P6if")  # the layout of Conv1dParams
_MAX_CLUSTER, _MAX_TILES = 8, 4
_FIXED_SHARED_BYTES = 2592  # Conv1dSharedStorage without its copy of x
_MAX_SHARED_BYTES = 110_000


class Conv1dShape(NamedTuple):
    """The compile-time constants of conv1d.cu, where their names are in capitals."""

    in_channels: int
    taps: int
    stride: int
    tile_l: int  # positions of a tile, which has 32 outputs
    tiles: int  # of a block
    cluster: int
    vector: int  # weights in one load
    transposed: bool
    norm: bool

    @classmethod
    def of(cls, weight: Tensor, length: int, stride: int, groups: int, transposed: bool) -> "Conv1dShape":
        in_channels, out_channels, taps = weight.shape[not transposed], weight.shape[transposed], weight.shape[2]
        tile_l = max(next_power_of_two(length), 4)
        group_tiles = ceil_div(out_channels // groups * tile_l, 32) if groups else 2
        tiles = next_power_of_two(ceil_div(group_tiles, _MAX_CLUSTER)) if groups else group_tiles
        vector = 1 if (taps if transposed else in_channels * taps) % 4 else 4
        stride, cluster = 1 if transposed else stride, ceil_div(group_tiles, tiles)
        return cls(in_channels, taps, stride, tile_l, tiles, cluster, vector, transposed, groups > 0)

    @property
    def shared_bytes(self) -> int:
        return _FIXED_SHARED_BYTES + 4 * self.in_channels * ((self.tile_l - 1) * self.stride + self.taps)

    def why_not(self) -> str | None:
        if self.tile_l > 32 or self.tiles > _MAX_TILES or self.shared_bytes > _MAX_SHARED_BYTES:
            return "it takes up to 32 positions, groups of up to 1,024 values, and an input that fits shared memory"
        return None


def launch_conv1d_sm90(
    y: Tensor,
    conv_out: Tensor | None,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    epilogue_inputs: Sequence[Tensor | None],
    options: Conv1dOptions,
) -> None:
    """Launches the kernel. `epilogue_inputs` are the fields of `GroupNormTerms`, then post_scale and post_add."""
    (samples, out_channels, length), taps = y.shape, weight.shape[2]
    shape = Conv1dShape.of(weight, length, options.stride, options.groups, options.transposed)
    group_size = out_channels // options.groups if options.groups else shape.tiles * 32 // shape.tile_l
    if not (weight.is_contiguous() and weight.data_ptr() % 16 == 0):
        weight = weight.clone(memory_format=torch.contiguous_format)
    padding, dilation = (taps - 1 - options.padding, options.stride) if options.transposed else (options.padding, 1)
    fields: list[Tensor | float | None] = [field for each in (x, *epilogue_inputs) for field in _operand_fields(each)]
    fields += [weight, y, conv_out, statistics]
    fields += [out_channels, group_size, length, x.shape[2], padding, dilation, options.eps]
    if y.numel():
        blocks = samples * ceil_div(out_channels, group_size) * shape.cluster
        kernel_for(shape, options.activation, x.dtype).run(blocks, _PARAMS, fields)


def _operand_fields(x: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """Returns the fields of a Conv1dOperand for x [C], [N, C] or [N, C, L]. A missing axis has a stride of 0."""
    strides = () if x is None else (0, *x.stride()) if x.ndim == 1 else x.stride()
    return x, *(*strides, 0, 0, 0)[:3]


@functools.cache
def kernel_for(shape: Conv1dShape, activation: str, dtype: torch.dtype) -> CudaKernel:
    headers = {"settings.cuh": "\n".join([*config_lines(shape._asdict(), activation, dtype), *number_macros(dtype)])}
    source = Path(__file__).with_name("conv1d.cu")
    return CudaKernel(source, "conv1d_sm90_kernel", headers, "sm_90a", 512, shape.shared_bytes, pdl=True)
