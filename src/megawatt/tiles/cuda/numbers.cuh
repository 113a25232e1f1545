// The 16-bit types, and the C++ versions of tiles/activations.py and tiles/dropout.py for 16-bit results.
#pragma once

#include "barriers.cuh"

// MAGIC_BIAS packs two copies of the power of two at which one ulp is 1, for fast conversion from integers.
struct BF16 {
  static constexpr u32 MAGIC_BIAS = 0x43004300;

#if __CUDA_ARCH__ >= 900
  static DEVICE u32 sub(u32 a, u32 b) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE u32 mul(u32 a, u32 b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#else
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  static DEVICE u32 sub(u32 a, u32 b) { return fma(b, 0xbf80bf80, a); }  // b * -1 + a
  static DEVICE u32 mul(u32 a, u32 b) { return fma(a, b, 0x80008000); }  // a * b + -0
#endif
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  static DEVICE float unpack(u32 pair, int half) { return __uint_as_float(half ? pair & 0xffff0000 : pair << 16); }
  static DEVICE u32 max_abs(u32 a, u32 b) {  // the larger magnitude of each half, with an arbitrary sign
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

struct F16 {
  static constexpr u32 MAGIC_BIAS = 0x64006400;

  static DEVICE u32 sub(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE u32 mul(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  static DEVICE float unpack(u32 pair, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(half ? pair >> 16 : pair)));
    return value;
  }
  static DEVICE u32 max_abs(u32 a, u32 b) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

constexpr float LOG2_E = 1.4426950408889634f;
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Maps floats to unsigned integers that have the same order.
DEVICE u32 to_ordered_bits(float x) { return __float_as_uint(x + 0.f) ^ (x < 0 ? ~0u : 1u << 31); }
DEVICE float from_ordered_bits(u32 bits) { return __uint_as_float(bits ^ (bits >> 31 ? 1u << 31 : ~0u)); }

template <int LANES = 32>
DEVICE float warp_reduce_sum(float value) {
#pragma unroll
  for (int offset = 1; offset < LANES; offset *= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// Returns the warp's sum of `values[lane % COUNT]`. Each exchange halves the values that a lane still holds.
template <int COUNT>
DEVICE float warp_reduce_scatter(float (&values)[COUNT]) {
#pragma unroll
  for (int half = COUNT / 2; half > 0; half /= 2)
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
      if (i >= half) continue;
      const float low = values[i], high = values[i + half];
      values[i] = (lane() & half ? high : low) + __shfl_xor_sync(~0u, lane() & half ? low : high, half);
    }
#pragma unroll
  for (int offset = COUNT; offset < 32; offset *= 2) values[0] += __shfl_xor_sync(~0u, values[0], offset);
  return values[0];
}

// Sums over the four lanes that hold one row of an MMA's accumulator.
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

DEVICE float fp8_scale(float amax) { return fmaxf(amax * (1.f / 448), 1e-30f); }

DEVICE float sigmoid(float x) { return reciprocal(1 + fast_exp2(x * -LOG2_E)); }
DEVICE float fast_tanh(float x) { return 1 - 2 * reciprocal(1 + fast_exp2(x * (2 * LOG2_E))); }

DEVICE float normal_cdf(float x) {
  float t = fabsf(x);
  float tail = fast_exp2(
      ((((-0.00042480538f * t + 0.0068031673f) * t - 0.051346657f) * t - 0.46018263f) * t - 1.1508835f) * t - 1);
  return x > 0 ? 1 - tail : tail;
}

enum class Activation { identity, relu, relu2, gelu, gelu_tanh, silu, mish };

struct Activated {
  float value, derivative;
};

// Each activation is x * gate(x). The compiler drops the derivative where it is not used.
template <Activation KIND>
DEVICE Activated activate(float x) {
  float gate = 1, dgate = 0;
  if (KIND == Activation::identity) return {x, 1};
  if (KIND == Activation::relu) return {x < 0 ? 0 : x, x > 0 ? 1.f : 0.f};
  if constexpr (KIND == Activation::relu2) {
    gate = fmaxf(x, 0), dgate = x > 0;
  } else if constexpr (KIND == Activation::gelu) {
    gate = normal_cdf(x);
    dgate = 0.3989422804014327f * fast_exp2(x * x * (-0.5f * LOG2_E));
  } else if constexpr (KIND == Activation::gelu_tanh) {
    constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
    float square = fminf(x * x, 1e4f);
    gate = sigmoid(x * (LINEAR + CUBIC * square));
    dgate = gate * (1 - gate) * (LINEAR + 3 * CUBIC * square);
  } else if constexpr (KIND == Activation::silu) {
    gate = sigmoid(x);
    dgate = gate * (1 - gate);
  } else if constexpr (KIND == Activation::mish) {
    float exp_x = fast_exp2(fminf(x, 20) * LOG2_E), n = exp_x * (exp_x + 2), inverse = reciprocal(n + 2);
    gate = n * inverse;
    dgate = x < 20 ? 4 * exp_x * (exp_x + 1) * inverse * inverse : 0;
  }
  return {x * gate, gate + x * dgate};
}

// The hardware's tanh has 11 bits, and takes one special-function instruction where a sigmoid takes two.
template <Activation KIND>
DEVICE float activate_for_fp8(float x) {
  if (KIND != Activation::gelu_tanh && KIND != Activation::silu) return activate<KIND>(x).value;
  float half = 0.5f * x, tanh = KIND == Activation::silu ? half : x * (0.7978845608f + 0.0356774081f * (x * x));
  asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
  return half * tanh + half;
}

// The dropout mask of one row of matrix 0.
struct Dropout {
  u32 row_key, col_seed, threshold;
  float keep_scale;

  static DEVICE u32 fmix32(u32 bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35;
    return bits ^ (bits >> 16);
  }

  static DEVICE Dropout of(u64 seed, int row, float rate) {
    u32 threshold = fminf(rate * 4294967296.f, 4294967040.f);
    u32 row_key = fmix32(fmix32(seed) + row * 0x9E3779B1u) | 1;
    return {row_key, u32(seed >> 32), threshold, rate < 1 ? 1 / (1 - rate) : 0};
  }

  DEVICE u32 col_key(int col) const { return fmix32(col_seed + col * 0x27D4EB2Fu) | 1; }
  DEVICE float factor(u32 col_key) const { return row_key * col_key >= threshold ? keep_scale : 0; }
};
