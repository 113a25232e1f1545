"""Gluon pieces for Hopper: TMA descriptors, barriers and rings. Works on Triton 3.6 to 3.9."""

import functools
from typing import Any

import torch
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Among the warps of one role.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def for_tma(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if TMA cannot address it."""
    strides_fit = x.stride(-1) == 1 and all(stride > 0 and stride * x.itemsize % 16 == 0 for stride in x.stride()[:-1])
    aligned = x.storage_offset() * x.itemsize % 16 == 0
    return x if strides_fit and aligned else x.new_empty(x.shape).copy_(x)


def describe(x: torch.Tensor, *tile: int) -> Any:
    """Tiles over the last dimensions. Loads past an edge give zeros, and stores there are dropped."""
    block = (1,) * (x.ndim - len(tile)) + tile
    return TensorDescriptor(x, x.shape, x.stride(), list(block), _shared_layout(block, x.dtype))


@functools.cache
def _shared_layout(block: tuple[int, ...], dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])


@builtin
def tma_add(desc, coordinates, source, _semantic=None):
    """Adds a shared tile to global memory. Triton 3.6 has the instruction, and no function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coordinates, source.handle)


@gluon.jit
def buffers(desc, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)  # noqa: RUF005


@gluon.jit
def as_matrix(buffer):
    return buffer.reshape([buffer.shape[-2], buffer.shape[-1]])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def slot(ring, turn):
    return ring.index(turn % ring.shape[0])


@gluon.jit
def wait_ready(ring, turn):
    mbarrier.wait(slot(ring, turn), turn // ring.shape[0] & 1)


@gluon.jit
def wait_empty(ring, turn):
    """Passes at once on the first lap."""
    mbarrier.wait(slot(ring, turn), (turn // ring.shape[0] & 1) ^ 1)


@gluon.constexpr_function
def accumulator_layout(cols):
    """Of one warpgroup's [64, cols] product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, cols, 16])
