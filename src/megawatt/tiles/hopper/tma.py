"""Tile loads and stores between global and shared memory, through the tensor memory accelerator (TMA)."""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megawatt.runtime import private
from megawatt.tiles.hopper.pipeline import barrier

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_RAGGED_ROWS = gl.constexpr(1 << 30)
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def tma_addressable(x: torch.Tensor) -> torch.Tensor:
    """Returns `x`, which is [B, H, S, D], or a copy if TMA cannot address it."""
    strides = _strides(x)[:-1]
    aligned = (
        x.stride(-1) == 1
        and x.data_ptr() % 16 == 0
        and all(stride and stride * x.itemsize % 16 == 0 for stride in strides)
    )
    return x if aligned and (len(x) == 1 or strides[0] % strides[1] == 0) else x.new_empty(x.shape).copy_(x)


def _strides(x: torch.Tensor) -> list[int]:
    """Returns strides that TMA accepts: PyTorch puts any number on an axis of size 1, and TMA checks it."""
    return [stride if size > 1 else x.shape[-1] for stride, size in zip(x.stride()[:-1], x.shape, strict=False)] + [1]


def make_descriptor(x: torch.Tensor, *tile: int) -> TensorDescriptor:
    """Returns a descriptor that tiles the last dimensions. Out of bounds, loads give zeros and stores are dropped."""
    block = (1,) * (x.ndim - len(tile)) + tile
    return TensorDescriptor(x, x.shape, _strides(x), list(block), _shared_layout(block, x.dtype))


def make_ragged_descriptor(x: torch.Tensor, rows: int, cols: int) -> tuple[TensorDescriptor, int]:
    """Returns a descriptor of [B, H, S, D] for `load_ragged`, and the batch stride in units of the head stride.

    A ragged load may end at any row. For that the rows become two axes with one stride. One moves the window to where
    it should end. The other is _RAGGED_ROWS long, and is read near its end, which TMA bounds-checks. A third axis takes
    those rows back, by wrapping the address around. Moving the base back instead would fault where nothing is mapped
    before the tensor.
    """
    (batch, heads, length, head_dim), (stride_batch, stride_head, stride_row, _) = x.shape, _strides(x)
    ragged_rows, per_batch, block = _RAGGED_ROWS.value, stride_batch // stride_head, (1, 1, 1, rows, cols)
    shape = [ragged_rows + 1, (batch - 1) * per_batch + heads, length + 1, ragged_rows, head_dim]
    strides = [(1 << 64) // ragged_rows - stride_row, stride_head, stride_row, stride_row, 1]
    return TensorDescriptor(x, shape, strides, list(block), _shared_layout(block, x.dtype)), per_batch


@functools.cache
def _shared_layout(block: tuple[int, ...], dtype: torch.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])


@gluon.jit
def alloc_tiles(desc, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)  # noqa: RUF005


@gluon.jit
def as_matrix(buffer):
    return buffer.reshape([buffer.shape[-2], buffer.shape[-1]])


@gluon.jit
def load_ragged(desc, batch_head, start, end, ready, buffer, col=0):
    """Loads a tile whose rows from `end` on arrive as zeros. In memory they may be NaN, and 0 * NaN is NaN."""
    tma_load(desc, [_RAGGED_ROWS, batch_head, end, _RAGGED_ROWS - end + start, col], ready, buffer)


@gluon.jit
def store_ragged(desc, batch_head, start, end, buffer, col):
    """Stores a tile's rows up to `end`, from a buffer that `write_to_smem` has filled."""
    tma_store(desc, [_RAGGED_ROWS, batch_head, end, _RAGGED_ROWS - end + start, col], buffer)


@private.gluon_builtin
def _tma_add(desc, coordinates, source, _semantic=None):
    """Emits a TMA reduce-add. Triton 3.6 has the instruction, but no function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = private.triton_ir().DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, desc.handle, coordinates, source.handle)


@gluon.jit
def write_to_smem(buffer, tile, PENDING: gl.constexpr, TRANSPOSED: gl.constexpr = False):
    tma.store_wait(PENDING)  # TMA has read what this buffer held
    barrier()
    (as_matrix(buffer).permute((1, 0)) if TRANSPOSED else as_matrix(buffer)).store(tile.to(buffer.dtype))
    fence_async_shared()  # TMA reads what these threads stored
    barrier()


@gluon.jit
def store_tile(desc, batch, head, row, buffer, tile, COL: gl.constexpr = 0):
    """Stores a tile from registers to [B, H, S, D], through a shared buffer as wide as the tile or half as wide."""
    WIDTH: gl.constexpr = buffer.shape[-1]
    if tile.shape[1] == WIDTH:
        parts = (tile,)
    else:
        parts = tile.reshape([tile.shape[0], 2, WIDTH]).permute(0, 2, 1).split()
    for part in gl.static_range(len(parts)):
        write_to_smem(buffer, parts[part], 0)
        tma_store(desc, [batch, head, row, COL + part * WIDTH], buffer)


@gluon.jit
def add_tile(desc, coordinates, buffer, tile, PENDING: gl.constexpr):
    """Adds a tile to global memory. PENDING is the number of stores issued from other buffers since this one's last."""
    write_to_smem(buffer, tile, PENDING)
    _tma_add(desc, coordinates, buffer)
