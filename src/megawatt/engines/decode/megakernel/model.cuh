// The model's weights, and the kernel's arguments. build.py writes "settings.cuh", with the sizes, for each build.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"

using u16 = unsigned short;

constexpr int CONSUMER_WARPS = 8, CONSUMER_THREADS = 32 * CONSUMER_WARPS;
constexpr int GQA_GROUP = HEADS / KV_HEADS, Q_DIM = HEADS * HEAD_DIM, KV_DIM = KV_HEADS * HEAD_DIM;
constexpr int WEIGHT_BYTES = INT8 ? 1 : 2;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int const_min(int a, int b) { return a < b ? a : b; }
constexpr __device__ int const_max(int a, int b) { return a < b ? b : a; }

struct WeightMatrix {
  const char* values;   // [N, K], row-major
  const float* scales;  // [N], only for int8
  const u16* bias;      // [N], or null
};

// engine.py's `_build_layer_table` writes these fields in this order.
struct LayerParams {
  WeightMatrix q, k, v, out, gate, up, down;
  const u16 *attention_norm, *mlp_norm, *q_norm, *k_norm;
  u16 *k_cache, *v_cache;  // [BATCH, KV_HEADS, capacity, HEAD_DIM]
  long long window;
};

struct LayerActivations;

// engine.py packs this as `_DECODE_ARGS`.
struct DecodeArgs {
  float* logits;
  const LayerParams* layers;
  WeightMatrix lm_head;
  const u16 *embedding, *norm, *cos, *sin;
  const long long *tokens, *starts;  // [BATCH]: each sequence's new token, and where its left padding ends
  const int* running;                // [BATCH], or null; the step does nothing once all are zero
  LayerActivations* activations;     // [2, LAYERS + 1]
  volatile int* fault;               // in pinned host memory
  int capacity, length;              // of the KV cache, without the new token
  float eps, scale_log2;             // RMSNorm's epsilon, and the softmax scale times log2(e)
};

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMER_THREADS) : "memory"); }
DEVICE float2 unpack(u32 pair) { return {Half::unpack(pair, 0), Half::unpack(pair, 1)}; }

template <int LANES = 32>
DEVICE float warp_reduce_sum(float value) {
#pragma unroll
  for (int offset = 1; offset < LANES; offset *= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}
