// Reads of the model's small tensors, which do not go through the ring. The producers prefetch them into L2.
#pragma once

#include "arguments.cuh"
#include "pdl.cuh"

// Prefetches whole units of 16 bytes, from an address that is aligned to them. All producers must call it.
DEVICE void prefetch_range(const void* address, int bytes) {
  if constexpr (!USES_TMA) {
#pragma unroll 1
    for (int at = 128 * (threadIdx.x - CONSUMER_THREADS); at < bytes; at += 128 * 32 * PRODUCER_WARPS)
      prefetch_to_l2(static_cast<const char*>(address) + at);
  } else if (threadIdx.x == CONSUMER_THREADS) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes / 16 * 16));
  }
}

// The asm keeps a load where it is written, ahead of a wait, where the compiler would sink it to its use.
DEVICE uint4 load_vector(const void* address) {
  uint4 words;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(address));
  return words;
}

template <int BYTES = 4>
DEVICE u32 load_bits(const void* address) {
  u32 bits;
  if constexpr (BYTES == 4) asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  else if constexpr (BYTES == 2) asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  else asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}

// One element of an optional tensor. It is converted only when it is used, so that loading it waits for nothing.
template <Param P>
struct Element {
  static constexpr int BYTES = P.type == Type::f32 ? 4 : P.type == Type::bf16 || P.type == Type::f16 ? 2 : 1;
  u32 bits = 0;

  static DEVICE const char* address(Params params, int index) {
    return params.pointer<const char>(P) + u64(u32(index)) * BYTES;
  }

  static DEVICE Element load(Params params, int index) {
    if constexpr (P) return {load_bits<BYTES>(address(params, index))};
    else return {};
  }

  static DEVICE void prefetch(Params params, int index) {
    if constexpr (P) prefetch_to_l2(address(params, index));
  }

  DEVICE float value(float if_absent = 0) const {
    if constexpr (!P) return if_absent;
    else if constexpr (P.type == Type::bf16) return BF16::unpack(bits, 0);
    else if constexpr (P.type == Type::f16) return F16::unpack(bits, 0);
    else if constexpr (P.type == Type::i8) return __uint_as_float(bits ^ 0x4b000080) - 8388736.f;  // 2^23 + 128
    else if constexpr (P.type == Type::e8m0) return __uint_as_float(max(bits << 23, 1u << 22));
    else return __uint_as_float(bits);
  }
};

// An element that is loaded again and again. It keeps its address, so that no load first waits for the parameters.
template <Param P>
struct ElementCursor {
  const char* address;
  Element<P> element;

  DEVICE void load(Params params, int index) {
    if constexpr (P) address = Element<P>::address(params, index), move_by(0);
  }

  DEVICE void move_by(int count) {
    if constexpr (P) element.bits = load_bits<Element<P>::BYTES>(address += (long long)count * Element<P>::BYTES);
  }
};
