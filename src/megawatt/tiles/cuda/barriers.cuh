// mbarriers, named barriers and register reallocation. Shared memory addresses are 32-bit.
#pragma once

#define DEVICE __device__ __forceinline__
using u32 = unsigned;
using u64 = unsigned long long;

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

// The warp must be converged. The shuffle tells the compiler that the index may live in a uniform register.
DEVICE int warp() { return __shfl_sync(~0u, warp_index(), 0); }

// Returns true in one lane, always the same, of a converged warp (CUTLASS's elect_one_sync).
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// An mbarrier in shared memory.
struct Barrier {
  u32 address;

  DEVICE Barrier operator[](int index) const { return {address + 8 * index}; }

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered as many bytes.
  DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives once this thread's earlier cp.async copies have landed.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Arrives once for the whole warp, and holds the phase open until its threads' earlier cp.async copies have landed.
  DEVICE void arrive_after_warp_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    __syncwarp();
    if (lane() == 0) arrive();
  }

  // Arrives at the barrier with this address in another block of the cluster.
  DEVICE void arrive_remote(int block) const {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(block) : "memory");
  }

  // Tries once to wait for the phase, up to a time limit that the hardware sets. Before sm_90 it only tests.
  DEVICE bool try_wait(int phase) const {
    u32 passed;
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(address), "r"(phase) : "memory");
#else
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(address), "r"(phase) : "memory");
#endif
    return passed;
  }

  DEVICE void wait(int phase) const {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "  @!done bra AGAIN; }" ::"r"(address), "r"(phase) : "memory");
  }
};

// A pipeline's state: the stage in a ring of buffers, and the phase of that stage's barriers.
template <int STAGE_COUNT>
struct PipelineState {
  int stage = 0, phase = 0;

  DEVICE void next() {
    if (++stage == STAGE_COUNT) stage = 0, phase ^= 1;
  }

  DEVICE void skip(int count) {
    phase ^= (stage + count) / STAGE_COUNT % 2;
    stage = (stage + count) % STAGE_COUNT;
  }
};

// No block may touch a barrier before its owner has initialised it.
template <int CLUSTER>
DEVICE void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  if constexpr (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Ping-pong between two warpgroups, over named barriers 1 and 2.
DEVICE void pingpong_wait(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
DEVICE void pingpong_arrive(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
