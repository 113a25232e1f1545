// Rounds a GEMV's input to e4m3 and back, as a checkpoint that also quantises its activations does.
#pragma once

#include "consumer.cuh"

struct Fp8InputConfig {
  bool is_on = false;
  int group = 0;  // elements that share a scale; 0 for a whole column
  Param static_scale;
};

constexpr float E4M3_MAX = 448;

DEVICE float round_to_half(float x) { return unpack(Half::pack(x, 0)).x; }

// Adding a power of two that is 2^20 times the number's own leaves it three bits of mantissa.
DEVICE float round_to_e4m3(float x) {
  const float size = fabsf(x) > E4M3_MAX ? E4M3_MAX : fabsf(x);
  const float shift = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 1.f / 64) * (1 << 20);
  return __uint_as_float(__float_as_uint(size + shift - shift) | __float_as_uint(x) & 0x80000000);
}

template <int LANES>
DEVICE float warp_reduce_max(float value) {
#pragma unroll
  for (int offset = 1; offset < LANES; offset *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, offset));
  return value;
}

// A barrier must follow.
template <Fp8InputConfig Q, typename Fragment>
DEVICE void round_input(Consumer& consumer, Fragment& x, Element<Q.static_scale> static_scale) {
  constexpr int ITERS = Fragment::ITERS;
  auto largest = [&](int first, int count) {
    float result = 0;
#pragma unroll
    for (int i = 4 * first; i < 4 * (first + count); i++)
      if (const float2 pair = unpack(word_of(x.values[i / 4], i % 4)); x.has(i / 4))
        result = fmaxf(result, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    return result;
  };
  if constexpr (!Q.static_scale && !Q.group) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column++)
      if (const float own = warp_reduce_max<32>(largest(column * ITERS, ITERS)); lane() == 0)
        consumer.smem.largest[column][warp_index()] = own;
    sync_consumers();
  }
#pragma unroll
  for (int i = 0; i < COLUMNS * ITERS; i++) {
    float scale = static_scale.value();
    if constexpr (!Q.static_scale) {
      if constexpr (Q.group > 0) scale = warp_reduce_max<Q.group / 8>(largest(i, 1));
      else for (float partial : consumer.smem.largest[i / ITERS]) scale = fmaxf(scale, partial);
      scale = round_to_half(scale * (1 / E4M3_MAX));
      if (scale == 0) scale = Half::MAGIC_BIAS == BF16::MAGIC_BIAS ? 1.f / 128 : 1.f / 1024;  // the dtype's epsilon
    }
    const float inverse = reciprocal(scale);
    auto rounded = [&](float value) { return round_to_e4m3(round_to_half(value * inverse)) * scale; };
#pragma unroll
    for (int j = 0; j < 4; j++) {
      u32& word = word_of(x.values[i], j);
      word = Half::pack(rounded(unpack(word).x), rounded(unpack(word).y));
    }
  }
}
