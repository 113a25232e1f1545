// Online softmax over 16 keys at a time, and the merge of such states by their log-sum-exp.
#pragma once

#include "consumer.cuh"

constexpr float LOWEST = -3e38f;

// One warp's state, for up to 8 query heads of width D. It computes all scores, and SLICE of each head's output.
template <int D, int SLICE, float SCALE, float SOFTCAP>
struct WarpSoftmax {
  // Transposed: lane l has dimensions l / 4 and l / 4 + 8 of heads 2 * (l % 4) and the next.
  float acc[SLICE / 16][4] = {};
  float row_max = LOWEST, row_sum = 0;  // of head l / 4

  // `q` points to this lane's head. Of the 16 keys, those in [first, end) are valid, and the others may hold anything.
  DEVICE void update(const u32* q, u32 k_smem, u32 v_smem, int first, int end) {
    update(q, k_smem, v_smem, first, end, [](int) { return true; });
  }

  // The same, where this lane's head gets only the valid keys that it `sees`.
  template <typename Sees>
  DEVICE void update(const u32* q, u32 k_smem, u32 v_smem, int first, int end, Sees sees) {
    float scores[2][4] = {}, probs[4], new_max = row_max;
#pragma unroll 8
    for (int i = 0; i < D / 16; i++) {
      const MmaFragment k = ldmatrix_x4(k_smem + 32 * i),
                        heads = {q[8 * i + lane() % 4], 0, q[8 * i + lane() % 4 + 4], 0};
      // Each is [16 heads, 16 dims] @ [16 dims, 8 keys] -> [16 heads, 8 keys].
      mma<Half>(scores[0], heads, k.x, k.z), mma<Half>(scores[1], heads, k.y, k.w);
    }
    u32 masks[2] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int key = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      const bool is_valid = key >= first && key < end;
      float score = scores[i / 2][i % 2] * (SCALE * LOG2_E);
      if constexpr (SOFTCAP > 0) score = SOFTCAP * LOG2_E * fast_tanh(scores[i / 2][i % 2] * (SCALE / SOFTCAP));
      masks[i / 2] |= is_valid ? 0xffffu << 16 * (i % 2) : 0;
      probs[i] = is_valid && sees(key) ? score : -infinity(), new_max = fmaxf(new_max, probs[i]);
    }
    for (int offset = 1; offset <= 2; offset++) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, offset));
    const float rescale = fast_exp2(row_max - new_max);
    const float rescales[2] = {__shfl_sync(~0u, rescale, lane() % 4 * 8),
                               __shfl_sync(~0u, rescale, lane() % 4 * 8 + 4)};
    row_max = new_max, row_sum *= rescale;
    for (float& prob : probs) row_sum += prob = fast_exp2(prob - row_max);
    const u32 p_low = Half::pack(probs[0], probs[1]), p_high = Half::pack(probs[2], probs[3]);
#pragma unroll
    for (int i = 0; i < SLICE / 16; i++) {
      const MmaFragment v = ldmatrix_x4<true>(v_smem + 32 * i);
#pragma unroll
      for (int j = 0; j < 4; j++) acc[i][j] *= rescales[j % 2];
      // [16 dims, 16 keys] @ [16 keys, 8 heads] -> [16 dims, 8 heads]
      mma<Half>(acc[i], {v.x & masks[0], v.z & masks[0], v.y & masks[1], v.w & masks[1]}, p_low, p_high);
    }
  }
};

// The online softmax state of four elements of a head, over some of the keys.
struct PartialAttention {
  float4 acc = {};
  float row_max = LOWEST, row_sum = 0;

  // Returns the normalised output, with its base-2 log-sum-exp as `row_max`.
  template <int COUNT, typename Source>
  static DEVICE PartialAttention merge(Source partial) {
    float row_max = LOWEST, row_sum = 0;
    float4 acc = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) row_max = fmaxf(row_max, partial(i).row_max);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const PartialAttention part = partial(i);
      const float rescale = fast_exp2(part.row_max - row_max);
      row_sum += rescale * part.row_sum;
      acc.x += rescale * part.acc.x, acc.y += rescale * part.acc.y;
      acc.z += rescale * part.acc.z, acc.w += rescale * part.acc.w;
    }
    const float inverse = reciprocal(row_sum);
    return {{acc.x * inverse, acc.y * inverse, acc.z * inverse, acc.w * inverse}, row_max + __log2f(row_sum), 1};
  }

  DEVICE uint4 packed() const { return {Half::pack(acc.x, acc.y), Half::pack(acc.z, acc.w), __float_as_uint(row_max)}; }

  static DEVICE PartialAttention from_packed(uint4 packed) {
    const float2 low = unpack(packed.x), high = unpack(packed.y);
    return {{low.x, low.y, high.x, high.y}, __uint_as_float(packed.z), 1};
  }
};
