// How a warp finishes one group of one sample, from the raw sums that all blocks wrote.
#pragma once

#include "chain_params.cuh"

constexpr u32 UNWRITTEN = ~0u;  // a NaN that no arithmetic produces

DEVICE bool is_unwritten(const Positions& x) {
  u32 largest = 0;
#pragma unroll
  for (int j = 0; j < VECTOR; j++) largest = max(largest, __float_as_uint(x.at[j]));
  return largest == UNWRITTEN;
}

DEVICE void load_relaxed(Positions& x, const float* src) {
  if constexpr (VECTOR == 4) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.at[0]), "=f"(x.at[1 % VECTOR]), "=f"(x.at[2 % VECTOR]), "=f"(x.at[3 % VECTOR]) : "l"(src));
  } else {
#pragma unroll
    for (int j = 0; j < VECTOR; j++) asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(x.at[j]) : "l"(src + j));
  }
}

// A lane's vectors of the group. Their operands are loaded while the sums are still on their way.
class GroupFragment {
  const ChainLayer& layer;
  const int sample;
  bool is_valid[ITEMS];
  int vectors[ITEMS], channels[ITEMS];  // a vector counts through all samples
  float conv_bias[ITEMS], embedding[ITEMS], weight[ITEMS], bias[ITEMS];
  float scale[ITEMS], shift[ITEMS], post_scale[ITEMS], post_add[ITEMS];
  Positions x[ITEMS];

  // Calls `visit(value, i)` for each value of each vector i.
  template <typename Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ITEMS * VECTOR; i++) visit(x[i / VECTOR].at[i % VECTOR], i / VECTOR);
  }

  DEVICE void load(float (&values)[ITEMS], const ChannelOperand& operand, float fallback) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) values[i] = fallback;
    if (!operand.data) return;
    const float* row = operand.data + sample * operand.stride_n;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) values[i] = __ldg(row + channels[i] * operand.stride_c);
  }

  template <typename Term>
  DEVICE float sum(Term term) {
    float totals[ITEMS] = {}, total = 0;
    for_each([&](float value, int i) { totals[i] += term(value); });
#pragma unroll
    for (int i = 0; i < ITEMS; i++) total += is_valid[i] ? totals[i] : 0;
    return warp_reduce_sum(total);
  }

 public:
  DEVICE GroupFragment(const ChainLayer& layer, int sample, int first_channel) : layer(layer), sample(sample) {
    const float inverse = reciprocal(layer.group_channels);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const int at = 32 * i + lane(), vector = (at + 0.5f) * inverse;
      const int channel = first_channel + at - vector * layer.group_channels;
      is_valid[i] = vector * VECTOR < layer.length && channel < layer.result.channels;
      vectors[i] = sample * (layer.length / VECTOR) + vector, channels[i] = min(channel, layer.result.channels - 1);
    }
    load(conv_bias, layer.conv_bias, 0), load(embedding, layer.embedding, 0);
    load(weight, layer.weight, 1), load(bias, layer.bias, 0), load(scale, layer.scale, 1), load(shift, layer.shift, 0);
    load(post_scale, layer.post_scale, 1), load(post_add, layer.post_add, 0);
  }

  // The warp leaves the loop together, since ptxas may not bring it together again before a shuffle.
  DEVICE void poll(const float* sums) {
    for_each([&](float& value, int i) { value = __uint_as_float(is_valid[i] ? UNWRITTEN : 0); });
    for (bool is_missing = true; __any_sync(~0u, is_missing);) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++)
        if (is_unwritten(x[i])) load_relaxed(x[i], sums + layer.sums.index(vectors[i], channels[i]));
      is_missing = false;
#pragma unroll
      for (int i = 0; i < ITEMS; i++) is_missing |= is_unwritten(x[i]);
    }
  }

  DEVICE void normalize() {
    for_each([&](float& value, int i) { value += conv_bias[i] + embedding[i]; });
    if (!layer.has_norm) return;
    const float share = 1.f / (layer.group_channels * layer.length);
    const float mean = share * sum([](float value) { return value; });
    for_each([&](float& value, int) { value -= mean; });
    const float rstd = rsqrtf(share * sum([](float value) { return value * value; }) + layer.eps);
    for_each([&](float& value, int i) {
      value = value * (rstd * weight[i] * scale[i]) + (bias[i] * scale[i] + shift[i]);
    });
    if (layer.activates) for_each([](float& value, int) { value = precise_activation(value); });
  }

  DEVICE void store(float* activations) {
    for_each([&](float& value, int i) { value = value * post_scale[i] + post_add[i]; });
    auto in_shared = [&](ChainBuffer buffer, int i) -> Positions& {
      return *reinterpret_cast<Positions*>(activations + buffer.index(vectors[i], channels[i]));
    };
    if (layer.residual.channels) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        const Positions residual = is_valid[i] ? in_shared(layer.residual, i) : Positions{};
#pragma unroll
        for (int j = 0; j < VECTOR; j++) x[i].at[j] += residual.at[j];
      }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (is_valid[i]) in_shared(layer.result, i) = x[i];
    if (!layer.y || blockIdx.x) return;
    float* y = layer.y + sample * (layer.result.channels - 1) * layer.length;  // the vectors add the last row
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (is_valid[i]) *reinterpret_cast<Positions*>(y + channels[i] * layer.length + vectors[i] * VECTOR) = x[i];
  }
};
