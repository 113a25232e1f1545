// Programmatic dependent launch (PDL), and stores to a cluster's distributed shared memory.
#pragma once

#include "barriers.cuh"

// Lets a next kernel that was launched with PDL start. It still waits for this one's end before it touches memory.
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Waits for the previous kernel, then lets the next one start. Before it, memory may only be prefetched.
DEVICE void pdl_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  pdl_launch_dependents();
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// `publish_barriers` in two halves, so that the wait for the other blocks costs nothing.
DEVICE void publish_barriers_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void publish_barriers_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores `value` to `slot` in the shared memory of `block`, whose barrier `arrived` counts the bytes.
DEVICE void store_to_cluster_block(int block, float4& slot, float4 value, Barrier arrived) {
  asm volatile("{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [counter];"
               "}" ::"r"(shared_address(&slot)), "r"(arrived.address), "r"(block),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}
