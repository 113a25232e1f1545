// A kernel that starts while the one before it still runs, and blocks that write into each other's shared memory.
#pragma once

#include "barriers.cuh"

// One that was launched to overlap may start. It still waits for this one's end before it touches memory.
DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Until this returns, no memory may be read or written, though it may be prefetched. It then lets the next one start.
DEVICE void pdl_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  release_next_kernel();
}

DEVICE void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// `publish_barriers` in two halves, so that the wait for the other blocks costs nothing.
DEVICE void announce_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void await_barriers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// To the twin of `own` in a block of the cluster, whose twin of `arrived` counts the bytes.
DEVICE void send(int block, float4& own, float4 value, Barrier arrived) {
  asm volatile("{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [counter];"
               "}" ::"r"(shared_address(&own)), "r"(arrived.address), "r"(block),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}
