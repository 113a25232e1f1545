// Copies between global and shared memory by the tensor memory accelerator (TMA).
#pragma once

#include "barriers.cuh"

// The coordinates of a box's first element. `inner` is the contiguous axis.
struct TmaCoord {
  int inner, outer, batch;
};

// Loads past an edge give zeros, and stores there are dropped.
struct alignas(64) TensorMap {
  char opaque[128];

  DEVICE void load(u32 buffer, Barrier ready, TmaCoord at) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(buffer), "l"(this), "r"(ready.address), "r"(at.inner), "r"(at.outer), "r"(at.batch) : "memory");
  }

  // One read of L2 fills the same buffer in each block of the cluster.
  template <int CLUSTER>
  DEVICE void multicast(u32 buffer, Barrier ready, TmaCoord at) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(buffer), "l"(this), "r"(ready.address), "r"(at.inner), "r"(at.outer), "r"(at.batch),
                   "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
  }

  DEVICE void store(u32 buffer, TmaCoord at) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
                 "cp.async.bulk.commit_group;"
                 ::"l"(this), "r"(buffer), "r"(at.inner), "r"(at.outer), "r"(at.batch) : "memory");
  }

  DEVICE void add(u32 buffer, TmaCoord at) const {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4}], [%1];"
                 "cp.async.bulk.commit_group;"
                 ::"l"(this), "r"(buffer), "r"(at.inner), "r"(at.outer), "r"(at.batch) : "memory");
  }
};

// Loads contiguous bytes. Both addresses and the size must be multiples of 16.
DEVICE void load_bulk(u32 buffer, Barrier ready, const void* source, int bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(buffer), "l"(source), "r"(bytes), "r"(ready.address) : "memory");
}

// For bytes that are read once, and so should not evict others from L2.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void load_bulk(u32 buffer, Barrier ready, const void* source, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(buffer), "l"(source), "r"(bytes), "r"(ready.address), "l"(policy) : "memory");
}

DEVICE float load_shared(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until TMA has read the buffers of all this thread's stores, except the latest PENDING.
template <int PENDING>
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Orders this thread's own accesses to shared memory before TMA's.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
