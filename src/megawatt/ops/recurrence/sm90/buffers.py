"""A chunk's tiles and vectors, as TMA copies them into shared memory."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megawatt.ops.recurrence.kernel.chunks import CHUNK
from megawatt.tiles.hopper.pipeline import stage
from megawatt.tiles.hopper.tma import alloc_tiles, as_matrix, load_ragged, make_ragged_descriptor, tma_addressable
from megawatt.tiles.hopper.wgmma import accumulator_layout, operand_layout

BLOCK_V = gl.constexpr(64)
TILE = gl.constexpr(accumulator_layout(64))


class Buffered(NamedTuple):
    """A tensor and its buffers in shared memory. One that a kernel does not use is () instead."""

    desc: "tma.tensor_descriptor"
    smem: gl.shared_memory_descriptor
    per_batch: Any  # from `tokens_descriptor`


def tokens_descriptor(x: Tensor | None, cols: int) -> tuple[TensorDescriptor | None, int]:
    """Returns the descriptor of [B, T, H, D], and its batch stride in heads."""
    return (None, 0) if x is None else make_ragged_descriptor(tma_addressable(x.transpose(1, 2)), CHUNK.value, cols)


def vectors_descriptor(x: Tensor) -> TensorDescriptor:
    """Returns the descriptor of fp32 [..., rows, CHUNK], whose box is all the rows of one entry."""
    entries = x.flatten(0, -3).flatten(1)
    return TensorDescriptor(
        entries, entries.shape, entries.stride(), [1, entries.shape[1]], gl.NVMMASharedLayout(0, 32, 2)
    )


@gluon.jit
def buffered(desc, per_batch, COUNT: gl.constexpr):
    if desc is None:
        return ()
    else:
        return Buffered(desc, alloc_tiles(desc, COUNT), per_batch)


@gluon.jit
def fetch_tokens(source, iteration, ready, chunk, head, col):
    if len(source) > 0:
        buffer = stage(source.smem, iteration)
        load_ragged(source.desc, chunk.batch * source.per_batch + head, chunk.start, chunk.end, ready, buffer, col)


@gluon.jit
def tile_of(source, iteration):
    return as_matrix(stage(source.smem, iteration))


@gluon.jit
def vector_of(source, iteration, ROW: gl.constexpr, LAYOUT: gl.constexpr):
    return stage(source.smem, iteration).reshape([source.smem.shape[-1]]).slice(ROW * CHUNK, CHUNK).load(LAYOUT)


@gluon.jit
def by_row(source, iteration, ROW: gl.constexpr):
    return vector_of(source, iteration, ROW, gl.SliceLayout(1, TILE))


@gluon.jit
def by_col(source, iteration, ROW: gl.constexpr):
    return vector_of(source, iteration, ROW, gl.SliceLayout(0, TILE))[None, :]


@gluon.jit
def to_operand(tile, DTYPE: gl.constexpr, COLS: gl.constexpr):
    return gl.convert_layout(tile.to(DTYPE), operand_layout(COLS), assert_trivial=True)
