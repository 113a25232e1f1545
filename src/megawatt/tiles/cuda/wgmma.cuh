// Products of one warpgroup, from operands in shared memory with the 128-byte swizzle.
#pragma once

#include "barriers.cuh"

// 128 bytes of depth for each row of an operand, in blocks of 64 rows. One wgmma takes a quarter of that depth.
template <bool TRANSPOSED>
struct Operand {
  static constexpr int BLOCK_BYTES = 64 * 128;
  u32 address;

  DEVICE u64 descriptor(int row, int quarter) const {
    constexpr u64 SWIZZLE = 1ull << 62, EIGHT_LINES = u64(1024 >> 4) << 32, NEXT_BLOCK = u64(BLOCK_BYTES >> 4) << 16;
    u32 offset = row * 128 + quarter * (TRANSPOSED ? 16 * 128 : 32);
    return SWIZZLE | EIGHT_LINES | u32(((address & 0x3ffff) >> 4) + (offset >> 4) + NEXT_BLOCK);
  }
};

DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LATEST>
DEVICE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory"); }

// Keeps the compiler from moving a use of these registers across a wait.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}
