// What both sampling kernels do with a row of logits, which a cluster of eight blocks owns.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"
// It needs the macros of the settings.
#include "number.cuh"

constexpr int CLUSTER = 8;

// sampler.py packs this as `_SAMPLE_ARGS`.
struct SampleArgs {
  const Number* logits;
  long long* tokens;
  int* running;
  bool* seen;  // [rows, VOCAB_SIZE], or null
  const long long* eos_tokens;
  const float* uniforms;  // [rows], unless it is greedy
  long long pad_token;
  int num_eos, allow_eos, top_k;
  float penalty, temperature, top_p, min_p;
};

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Loads the same variable from another block of the cluster.
DEVICE u32 load_remote(const u32& local, int block) {
  u32 value;
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2; ld.shared::cluster.u32 %0, [remote]; }"
               : "=r"(value) : "r"(shared_address(&local)), "r"(block) : "memory");
  return value;
}

DEVICE long long own_row() { return blockIdx.x / CLUSTER; }
DEVICE bool is_first_thread() { return blockIdx.x % CLUSTER == 0 && threadIdx.x == 0; }
DEVICE int token_id(int i) { return (i * CLUSTER + blockIdx.x % CLUSTER) * THREADS + threadIdx.x % THREADS; }

// The whole cluster gets one answer, since the flag is cleared only after a cluster barrier.
DEVICE bool pad_if_ended(const SampleArgs& args) {
  if (args.running[own_row()]) return false;
  if (is_first_thread()) args.tokens[own_row()] = args.pad_token;
  return true;
}

// Loads this thread's tokens from its `first` on. No loop that loads has a branch, so all loads are in flight at once.
template <int COUNT>
DEVICE void load_scores(const SampleArgs& args, int first, float (&scores)[COUNT]) {
  static_assert(COUNT <= 32);
  auto index = [&](int i) { return own_row() * VOCAB_SIZE + min(token_id(first + i), VOCAB_SIZE - 1); };
#pragma unroll
  for (int i = 0; i < COUNT; i++) scores[i] = args.logits[index(i)];
  if (args.seen) {
    u32 seen = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) seen |= u32(args.seen[index(i)]) << i;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (seen >> i & 1) scores[i] = scores[i] < 0 ? scores[i] * args.penalty : scores[i] / args.penalty;
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) scores[i] = token_id(first + i) < VOCAB_SIZE ? scores[i] : -infinity();
#pragma unroll 1
  for (int eos = 0; eos < (args.allow_eos ? 0 : args.num_eos); eos++)
#pragma unroll
    for (int i = 0; i < COUNT; i++) scores[i] = token_id(first + i) == args.eos_tokens[eos] ? -infinity() : scores[i];
}

DEVICE void store_token(const SampleArgs& args, long long token) {
  token = min(token, VOCAB_SIZE - 1ll);  // only a NaN score can lead out of range
  if (args.seen) args.seen[own_row() * VOCAB_SIZE + token] = true;
  args.tokens[own_row()] = token;
  for (int eos = 0; eos < args.num_eos; eos++)
    if (token == args.eos_tokens[eos]) args.running[own_row()] = 0;
}
