"""Rings of shared buffers, through which one role of a program feeds another."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

# Among the warps of one role.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """Each role counts its own turns. A turn picks the slot, and the phase of that slot's two barriers."""

    buffers: Any
    ready: Any
    empty: Any


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def ring_of(buffers, SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    return Ring(buffers, _barriers(SLOTS, WRITERS), _barriers(SLOTS, READERS))


@gluon.jit
def slot(buffers, turn):
    return buffers.index(turn % buffers.shape[0])


@gluon.jit
def wait_ready(ring, turn):
    mbarrier.wait(slot(ring.ready, turn), turn // ring.ready.shape[0] & 1)


@gluon.jit
def wait_empty(ring, turn):
    """Passes at once on the first lap."""
    mbarrier.wait(slot(ring.empty, turn), (turn // ring.empty.shape[0] & 1) ^ 1)


@gluon.jit
def mark_ready(ring, turn):
    barrier()  # one thread arrives for all
    mbarrier.expect(slot(ring.ready, turn), 0)


@gluon.jit
def mark_empty(ring, turn):
    """One thread arrives for all, so a finished wgmma or a barrier must stand between their reads and this.

    To expect no bytes is to arrive, without the two barriers that Triton puts around `mbarrier.arrive`.
    """
    mbarrier.expect(slot(ring.empty, turn), 0)


@gluon.jit
def take_turn(ROLE: gl.constexpr):
    """Waits until the warpgroup before this one passes. Triton's own barriers have the ids under 8."""
    gl.inline_asm_elementwise(f"bar.sync {8 + ROLE}, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(ROLE: gl.constexpr, ROLES: gl.constexpr):
    gl.inline_asm_elementwise(f"bar.arrive {8 + (ROLE + 1) % ROLES}, 256;", "=r", [], gl.int32, False, 1)
