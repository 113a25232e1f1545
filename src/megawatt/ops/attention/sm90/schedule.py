"""The schedule of both directions: persistent programs draw tiles from a counter, longest first.

A tile is a block of one side, queries or keys, with the interval of the other side that the block meets. A program's
loader draws it, and posts it to the roles that compute.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from megawatt.ops.attention.kernel.spans import visible_to_block
from megawatt.ops.attention.kernel.tiles import locate
from megawatt.tiles.hopper.rings import FLAT, barrier, mark_empty, mark_ready, ring_of, slot, wait_empty, wait_ready

_NOTE = gl.constexpr(8)


class Tile(NamedTuple):
    batch: Any  # -1 once there are no more tiles
    head: Any
    start: Any
    first: Any
    end: Any


class Order(NamedTuple):
    counter_ptr: Any  # zero at the launch; or None, to deal the tiles in turn
    matrices: Any
    section: Any
    heads: Any


@gluon.jit
def mailbox(READERS: gl.constexpr):
    return ring_of(gl.allocate_shared_memory(gl.int32, [2, _NOTE], FLAT), 2, 1, READERS)


@gluon.jit
def _lanes():
    """Every thread holds a whole note, so that to read a field costs nothing."""
    return gl.arange(0, _NOTE, gl.BlockedLayout([_NOTE], [32], [gl.num_warps()], [0]))


@gluon.jit
def draw(mail, lap, order, sight, BLOCK: gl.constexpr, LAST_FIRST: gl.constexpr):
    """The program's next tile, which is also posted."""
    index = gl.program_id(0)
    if order.counter_ptr is None:
        index += lap * gl.num_programs(0)
    elif lap > 0:
        index = gl.num_programs(0) + gl.atomic_add(order.counter_ptr, 1, sem="relaxed")
    blocks = gl.cdiv(sight[2], BLOCK)
    tiles = order.matrices * blocks
    matrix, block = locate(gl.minimum(index, tiles - 1), order.matrices, blocks, order.section, LAST_FIRST)
    first, end = visible_to_block(sight, matrix // order.heads, block * BLOCK, BLOCK)[:2]
    tile = Tile(gl.where(index < tiles, matrix // order.heads, -1), matrix % order.heads, block * BLOCK, first, end)
    note = _lanes()
    for field in gl.static_range(len(tile)):
        note = gl.where(_lanes() == field, tile[field], note)
    wait_empty(mail, lap)
    slot(mail.buffers, lap).store(note)
    mark_ready(mail, lap)
    return tile


@gluon.jit
def _field(note, INDEX: gl.constexpr):
    return gl.sum(gl.where(_lanes() == INDEX, note, 0), 0)


@gluon.jit
def receive(mail, lap):
    wait_ready(mail, lap)
    note = slot(mail.buffers, lap).load(_lanes().type.layout)
    barrier()
    mark_empty(mail, lap)
    return Tile(_field(note, 0), _field(note, 1), _field(note, 2), _field(note, 3), _field(note, 4))
