// Products of one warp, 16 by 8 by 16.
#pragma once

#include "numbers.cuh"

// 16 by 16 numbers of 16 bits, in quarters: x and y are the upper and lower left, z and w the right.
using Square = uint4;

// Lane i gives the address of row i % 16, and of its half i / 16. TURNED transposes each quarter where it is.
template <bool TURNED = false>
DEVICE Square load_square(u32 address) {
  Square to;
  if constexpr (TURNED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "r"(address) : "memory");
  return to;
}

#define MMA(TYPE)                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

template <typename Half>
DEVICE void mma(float (&sums)[4], Square a, u32 b_low, u32 b_high) {
  if constexpr (Half::UNIT_STEPS == BF16::UNIT_STEPS) MMA("bf16");
  else MMA("f16");
}
