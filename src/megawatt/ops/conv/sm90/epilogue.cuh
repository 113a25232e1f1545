// The sums over a warp and the activation that both conv1d kernels end with.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"

DEVICE float warp_reduce_sum(float value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// Lane i gets the warp's sum of acc[i]. At each step a lane hands over half of what it still holds.
template <int HALF = 16>
DEVICE float warp_reduce_scatter(float (&acc)[32]) {
  bool upper = lane() & HALF;
#pragma unroll
  for (int i = 0; i < HALF; i++) {
    float kept = upper ? acc[i + HALF] : acc[i], sent = upper ? acc[i] : acc[i + HALF];
    acc[i] = kept + __shfl_xor_sync(~0u, sent, HALF);
  }
  if constexpr (HALF > 1) return warp_reduce_scatter<HALF / 2>(acc);
  else return acc[0];
}

// The approximate GELU of numbers.cuh is accurate enough only for 16-bit results.
DEVICE float precise_activation(float x) {
  return ACTIVATION == Activation::gelu ? x * normcdff(x) : activate<ACTIVATION>(x).value;
}
