// The model, and a step's arguments. "settings.cuh" is written for each build, and holds the sizes.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"

using u16 = unsigned short;

constexpr int WARPS = 8, WORKERS = 32 * WARPS;
constexpr int GROUP = HEADS / KV_HEADS, QUERY = HEADS * HEAD, KEY = KV_HEADS * HEAD;
constexpr int WEIGHT_BYTES = INT8 ? 1 : 2;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int least(int a, int b) { return a < b ? a : b; }
constexpr __device__ int most(int a, int b) { return a < b ? b : a; }

struct Matrix {
  const char* values;
  const float* scales;  // of the rows, in int8
  const u16* bias;      // or null
};

struct Layer {
  Matrix q, k, v, out, gate, up, down;
  const u16 *attention_norm, *mlp_norm, *q_norm, *k_norm;
  u16 *keys, *values;  // [BATCH, KV_HEADS, capacity, HEAD]
  long long window;
};

struct Mail;

struct Step {
  float* logits;
  const Layer* layers;
  Matrix head;
  const u16 *embedding, *norm, *cos, *sin;
  const long long *tokens, *starts;  // for each row: its latest token, and where its padding ends
  const int* running;                // the same, or null: the step does nothing once all are zero
  Mail* mail;                        // [2, LAYERS + 1]
  volatile int* fault;               // in the host's memory
  int capacity, length;              // of the cache, without the latest token
  float eps, scale;
};

DEVICE void sync_workers() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }
DEVICE float2 unpack(u32 pair) { return {Half::unpack(pair, 0), Half::unpack(pair, 1)}; }

template <int LANES = 32>
DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}
