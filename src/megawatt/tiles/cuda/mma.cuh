// Warp-level MMA (mma.sync m16n8k16), and ldmatrix to load its operands.
#pragma once

#include "numbers.cuh"

// A 16 x 16 fragment of 16-bit values, in 8 x 8 quarters: x and y are the upper and lower left, z and w the right.
using MmaFragment = uint4;

// Lane i gives the address of row i % 16, and of its half i / 16. TRANS transposes each quarter in place.
template <bool TRANS = false>
DEVICE MmaFragment ldmatrix_x4(u32 address) {
  MmaFragment fragment;
  if constexpr (TRANS)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.x), "=r"(fragment.y), "=r"(fragment.z), "=r"(fragment.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.x), "=r"(fragment.y), "=r"(fragment.z), "=r"(fragment.w) : "r"(address) : "memory");
  return fragment;
}

#define MMA(TYPE)                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

// [16, 16] @ [16, 8] -> [16, 8], added to acc.
template <typename Half>
DEVICE void mma(float (&acc)[4], MmaFragment a, u32 b_low, u32 b_high) {
  if constexpr (Half::MAGIC_BIAS == BF16::MAGIC_BIAS) MMA("bf16");
  else MMA("f16");
}
