// The eight blocks that sample one row. On Hopper they are a cluster, and read each other's shared memory. Elsewhere
// they are neighbours in a cooperative launch, and exchange copies through global memory.
#pragma once

#include "barriers.cuh"
#include "settings.cuh"

constexpr int CLUSTER = 8;

#if __CUDA_ARCH__ == 900
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)

struct Cluster {
  DEVICE Cluster(u32*) {}

  // A barrier of all eight blocks, after which each may `load` the others' words.
  DEVICE void publish(const u32*, int) { sync(); }

  DEVICE u32 load(const u32* words, int index, int block) const {
    u32 value;
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2; ld.shared::cluster.u32 %0, [remote]; }"
                 : "=r"(value) : "r"(shared_address(words + index)), "r"(block) : "memory");
    return value;
  }

  DEVICE void finish() { sync(); }  // a block's shared memory must outlive the others' reads of it

 private:
  static DEVICE void sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
};
#else
#define CLUSTER_DIMS

class Cluster {
  // sampler.py allocates it. The copies are double-buffered, since a block may be one barrier ahead of another.
  struct Workspace {
    u32 arrivals[32], copies[2][CLUSTER][THREADS];
  }& workspace;
  int parity = 0;

 public:
  DEVICE Cluster(u32* memory) : workspace(reinterpret_cast<Workspace*>(memory)[blockIdx.x / CLUSTER]) {}

  DEVICE void publish(const u32* words, int count) {
    __syncthreads();
    parity ^= 1;
    if (threadIdx.x < count) workspace.copies[parity][blockIdx.x % CLUSTER][threadIdx.x] = words[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0) {
      // The arrivals add up to 2^31, so the last one flips the top bit, and the counter never needs a reset.
      __threadfence();
      const u32 before = atomicAdd(workspace.arrivals, blockIdx.x % CLUSTER ? 1 : (1u << 31) - (CLUSTER - 1));
      for (u32 now = before; !((now ^ before) >> 31);)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(workspace.arrivals) : "memory");
    }
    __syncthreads();
  }

  DEVICE u32 load(const u32*, int index, int block) const { return __ldcg(&workspace.copies[parity][block][index]); }
  DEVICE void finish() {}
};
#endif
