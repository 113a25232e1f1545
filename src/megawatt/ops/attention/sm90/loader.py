"""The warp of the forward that draws its tiles, and streams q, k and v to the others."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from megawatt.ops.attention.sm90.schedule import draw
from megawatt.tiles.dropout import col_keys
from megawatt.tiles.hopper.rings import (
    mark_ready,
    slot,
    wait_empty,
)
from megawatt.tiles.hopper.tma import (
    load_clipped,
    tma_load,
)


@gluon.jit
def blocks_of(tile, BLOCK_N: gl.constexpr):
    """A tile that sees nothing gets one block, all hidden, and so needs no path of its own."""
    return gl.maximum(gl.cdiv(tile.end - tile.first, BLOCK_N), 1)


@gluon.jit
def _claim(descs, ring, turn):
    wait_empty(ring, turn)
    REST: gl.constexpr = descs[-1].block_type.nbytes * (len(descs) - 1)
    mbarrier.expect(slot(ring.ready, turn), descs[0].block_type.nbytes + REST)
    return slot(ring.ready, turn)


@gluon.jit
def _load_keys(descs, ring, turn, matrix, start, end):
    ready = _claim(descs, ring, turn)
    for at in gl.static_range(len(descs)):
        load_clipped(descs[at], matrix, start, end, ready, slot(ring.buffers[at], turn), at * ring.buffers[0].shape[-1])


@gluon.jit
def _load_queries(descs, ring, turn, tile, row):
    ready = _claim(descs, ring, turn)
    for at in gl.static_range(len(descs)):
        place = [tile.batch, tile.head, row, at * ring.buffers[0].shape[-1]]
        tma_load(descs[at], place, ready, slot(ring.buffers[at], turn))


@gluon.jit
def feed(descs, rings, order, sight, group, dropout, WARPGROUPS: gl.constexpr):
    q_descs, k_descs, k_per_batch, v_descs, v_per_batch = descs
    mail, q_ring, k_ring, v_ring = rings
    BLOCK_N: gl.constexpr = k_ring.buffers[0].shape[-2]
    lap, turn = 0, 0
    tile = draw(mail, lap, order, sight, 64 * WARPGROUPS, True)
    while tile.batch >= 0:
        k_matrix, v_matrix = (
            tile.batch * k_per_batch + tile.head // group,
            tile.batch * v_per_batch + tile.head // group,
        )
        for block in range(blocks_of(tile, BLOCK_N)):
            start = tile.first + block * BLOCK_N
            _load_keys(k_descs, k_ring, turn, k_matrix, start, tile.end)
            if block == 0:
                for role in gl.static_range(WARPGROUPS):
                    _load_queries(q_descs, q_ring, lap * WARPGROUPS + role, tile, tile.start + 64 * role)
            _load_keys(v_descs, v_ring, turn, v_matrix, start, tile.end)
            if len(dropout) > 0:
                cols = start + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [1], [0]))
                slot(dropout[2], turn).store(col_keys(dropout[0], cols))
                mark_ready(v_ring, turn)
            turn += 1
        lap += 1
        tile = draw(mail, lap, order, sight, 64 * WARPGROUPS, True)
