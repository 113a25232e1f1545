"""Producer/consumer pipelines over shared memory, and the named barriers of ping-pong scheduling."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

# Synchronises the warps of one partition of `warp_specialize`.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class SmemPipeline(NamedTuple):
    """A circular buffer of stages, each with a `ready` and an `empty` mbarrier.

    The producer and each consumer count their own iterations. An iteration gives the stage and its barriers' phase.
    """

    buffers: Any  # one allocation of [STAGES, ...], or a tuple of them
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(buffers, STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr):
    return SmemPipeline(buffers, _barriers(STAGES, PRODUCERS), _barriers(STAGES, CONSUMERS))


@gluon.jit
def stage(buffers, iteration):
    return buffers.index(iteration % buffers.shape[0])


@gluon.jit
def wait_ready(pipeline, iteration):
    mbarrier.wait(stage(pipeline.ready, iteration), iteration // pipeline.ready.shape[0] & 1)


@gluon.jit
def wait_empty(pipeline, iteration):
    """Waits until the consumers have released the stage. The first use of each stage does not wait."""
    mbarrier.wait(stage(pipeline.empty, iteration), (iteration // pipeline.empty.shape[0] & 1) ^ 1)


@gluon.jit
def mark_ready(pipeline, iteration):
    barrier()  # one thread arrives for all
    mbarrier.expect(stage(pipeline.ready, iteration), 0)


@gluon.jit
def mark_empty(pipeline, iteration):
    """Releases the stage to the producer.

    One thread arrives for all, so a finished wgmma or a barrier must stand between the others' reads and this call.
    Expecting zero bytes is an arrival, without the two barriers that Triton puts around `mbarrier.arrive`.
    """
    mbarrier.expect(stage(pipeline.empty, iteration), 0)


@gluon.jit
def pingpong_wait(WG: gl.constexpr):
    """Waits for the previous warpgroup's `pingpong_signal`. Triton's own named barriers have the ids under 8."""
    gl.inline_asm_elementwise(f"bar.sync {8 + WG}, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def pingpong_signal(WG: gl.constexpr, WARPGROUPS: gl.constexpr):
    gl.inline_asm_elementwise(f"bar.arrive {8 + (WG + 1) % WARPGROUPS}, 256;", "=r", [], gl.int32, False, 1)
