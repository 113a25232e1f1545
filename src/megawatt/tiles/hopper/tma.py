"""Tiles between global and shared memory, through the tensor memory accelerator."""

import functools
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megawatt.runtime import private
from megawatt.tiles.hopper.rings import barrier

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_FAR = gl.constexpr(1 << 30)
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def for_tma(x: torch.Tensor) -> torch.Tensor:
    """[B, H, S, D], or a copy if TMA cannot address it."""
    strides = _strides(x)[:-1]
    aligned = (
        x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(step and step * x.itemsize % 16 == 0 for step in strides)
    )
    return x if aligned and (len(x) == 1 or strides[0] % strides[1] == 0) else x.new_empty(x.shape).copy_(x)


def _strides(x: torch.Tensor) -> list[int]:
    """PyTorch puts any number on an axis of size 1, and TMA checks it."""
    return [stride if size > 1 else x.shape[-1] for stride, size in zip(x.stride()[:-1], x.shape, strict=False)] + [1]


def describe(x: torch.Tensor, *tile: int) -> Any:
    """Tiles over the last dimensions. Loads past an edge give zeros, and stores there are dropped."""
    block = (1,) * (x.ndim - len(tile)) + tile
    return TensorDescriptor(x, x.shape, _strides(x), list(block), _shared_layout(block, x.dtype))


def describe_clipped(x: torch.Tensor, rows: int, cols: int) -> tuple[Any, int]:
    """For `load_clipped`, whose edge may be any row of [B, H, S, D]; and the number of matrices in a step of B.

    The rows become two axes with one stride. One moves the window to where it should end. The other is _FAR long, and
    is read near its end, which TMA guards. A third axis takes those _FAR rows back, by wrapping the address around.
    Moving the base back instead would fault where nothing is mapped before the tensor.
    """
    (batch, heads, length, width), (stride_batch, stride_head, stride_row, _) = x.shape, _strides(x)
    far, per_batch, block = _FAR.value, stride_batch // stride_head, (1, 1, 1, rows, cols)
    shape = [far + 1, (batch - 1) * per_batch + heads, length + 1, far, width]
    strides = [(1 << 64) // far - stride_row, stride_head, stride_row, stride_row, 1]
    return TensorDescriptor(x, shape, strides, list(block), _shared_layout(block, x.dtype)), per_batch


@functools.cache
def _shared_layout(block: tuple[int, ...], dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])


@gluon.jit
def buffers(desc, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)  # noqa: RUF005


@gluon.jit
def as_matrix(buffer):
    return buffer.reshape([buffer.shape[-2], buffer.shape[-1]])


@gluon.jit
def load_clipped(desc, matrix, start, end, ready, buffer, COL: gl.constexpr = 0):
    """Rows from `end` on arrive as zeros. They may hold NaN, which a weight of zero would not stop."""
    tma_load(desc, [_FAR, matrix, end, _FAR - end + start, COL], ready, buffer)


@private.gluon_builtin
def _tma_add(desc, coordinates, source, _semantic=None):
    """Triton 3.6 has the instruction, and no function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = private.triton_ir().DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, desc.handle, coordinates, source.handle)


@gluon.jit
def _stage(buffer, tile, OTHERS: gl.constexpr):
    tma.store_wait(OTHERS)  # TMA has read what this buffer held
    barrier()
    as_matrix(buffer).store(tile.to(buffer.dtype))
    fence_async_shared()  # TMA reads what these threads stored
    barrier()


@gluon.jit
def store_tile(desc, batch, head, row, buffer, tile, COL: gl.constexpr = 0):
    """From registers to [B, H, S, D], through a buffer as wide as the tile, or half as wide."""
    WIDTH: gl.constexpr = buffer.shape[-1]
    if tile.shape[1] == WIDTH:
        parts = (tile,)
    else:
        parts = tile.reshape([tile.shape[0], 2, WIDTH]).permute(0, 2, 1).split()
    for part in gl.static_range(len(parts)):
        _stage(buffer, parts[part], 0)
        _tma_store(desc, [batch, head, row, COL + part * WIDTH], buffer)


@gluon.jit
def add_tile(desc, coordinates, buffer, tile, OTHERS: gl.constexpr):
    """Adds a tile to global memory. This role has used OTHERS buffers since it last used this one."""
    _stage(buffer, tile, OTHERS)
    _tma_add(desc, coordinates, buffer)
