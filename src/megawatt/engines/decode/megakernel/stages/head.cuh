// One head's vector across a warp, for its norm and its rope.
#pragma once

#include "stages/base.cuh"

struct RopeConfig {
  int width = 0;
  bool interleaved = false;
  Param cos, sin;
};

// A lane holds items of two words, which hold whole pairs of the rope.
template <int D, RopeConfig R>
struct HeadFragment {
  static constexpr int ITEMS = ceil_div(D, 128), WORDS = 2 * ITEMS;
  float2 values[WORDS];

  static DEVICE int item(int i) { return i / 2 * 32 + lane(); }
  static DEVICE bool has(int i) { return item(i) < D / 4; }
  static DEVICE bool is_rotated(int i) { return item(i) < R.width / 4; }

  static DEVICE int word(int i) {
    return !R.interleaved && is_rotated(i) ? item(i) + i % 2 * (R.width / 4) : 2 * item(i) + i % 2;
  }

  // A norm's weights, or the rope's angles. They are loaded before the wait for the head.
  struct Words {
    u32 words[WORDS] = {};

    template <Param P>
    static DEVICE Words of_weights(Params params) {
      Words result;
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        if (P && has(i)) result.words[i] = load_bits(params.pointer<const u32>(P) + word(i));
      return result;
    }

    template <Param P>
    static DEVICE Words of_angles(Params params, int position) {
      Words result;
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        if (P && is_rotated(i))
          result.words[i] = load_bits(params.pointer<const u32>(P) + position * (R.width / 2) + 2 * item(i) + i % 2);
      return result;
    }
  };

  DEVICE HeadFragment(const u32* words) {
#pragma unroll
    for (int i = 0; i < WORDS; i++) values[i] = unpack(words[i]);
  }

  template <NormConfig N>
  DEVICE void normalize(const Words& weights, const Words& biases) {
    if constexpr (N.is_on) {
      float mean = 0, squares = 0;
      if constexpr (N.centers) {
        for (float2 x : values) mean += x.x + x.y;
        mean = warp_reduce_sum(mean) * (1.f / D);
      }
#pragma unroll
      for (int i = 0; i < WORDS; i++) {
        if (has(i)) values[i] = {values[i].x - mean, values[i].y - mean};
        squares += values[i].x * values[i].x + values[i].y * values[i].y;
      }
      const float rstd = rsqrtf(warp_reduce_sum(squares) * (1.f / D) + N.eps);
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        values[i] = scale_and_shift<N>({values[i].x * rstd, values[i].y * rstd}, weights.words[i], biases.words[i]);
    }
  }

  DEVICE void rotate(const Words& cos, const Words& sin) {
    auto rotate_pair = [&](float& a, float& b, int i) {
      const float c = __uint_as_float(cos.words[i]), s = __uint_as_float(sin.words[i]), first = a * c - b * s;
      b = b * c + a * s, a = first;
    };
#pragma unroll
    for (int i = 0; i < WORDS; i += 2) {
      if (!is_rotated(i)) continue;
      float2 &low = values[i], &high = values[i + 1];
      if constexpr (R.interleaved) rotate_pair(low.x, low.y, i), rotate_pair(high.x, high.y, i + 1);
      else rotate_pair(low.x, high.x, i), rotate_pair(low.y, high.y, i + 1);
    }
  }

  DEVICE void store(u32* head) const {
#pragma unroll
    for (int i = 0; i < WORDS; i++)
      if (has(i)) head[word(i)] = Half::pack(values[i].x, values[i].y);
  }
};
