// What both sampling kernels do with a row of logits, which a cluster of eight blocks owns.
#pragma once

#include "cluster.cuh"
#include "numbers.cuh"
// It needs the macros of the settings.
#include "number.cuh"

// sampler.py packs this as `_SAMPLE_ARGS`.
struct SampleArgs {
  const Number* logits;
  long long* tokens;
  int* running;
  bool* seen;  // [rows, VOCAB_SIZE], or null
  const long long* eos_tokens;
  const float* uniforms;  // [rows], unless it is greedy
  u32* workspace;
  long long pad_token;
  int first_row, num_eos, allow_eos, top_k;
  float penalty, temperature, top_p, min_p;
};

DEVICE long long own_row(const SampleArgs& args) { return args.first_row + blockIdx.x / CLUSTER; }
DEVICE bool is_first_thread() { return blockIdx.x % CLUSTER == 0 && threadIdx.x == 0; }
DEVICE int token_id(int i) { return (i * CLUSTER + blockIdx.x % CLUSTER) * THREADS + threadIdx.x % THREADS; }

// The whole cluster gets one answer, since the flag is cleared only after a cluster barrier.
DEVICE bool pad_if_ended(const SampleArgs& args) {
  if (args.running[own_row(args)]) return false;
  if (is_first_thread()) args.tokens[own_row(args)] = args.pad_token;
  return true;
}

// Loads this thread's tokens from its `first` on. No loop that loads has a branch, so all loads are in flight at once.
template <int COUNT>
DEVICE void load_scores(const SampleArgs& args, int first, float (&scores)[COUNT]) {
  static_assert(COUNT <= 32);
  auto index = [&](int i) { return own_row(args) * VOCAB_SIZE + min(token_id(first + i), VOCAB_SIZE - 1); };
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
  if (args.seen) args.seen[own_row(args) * VOCAB_SIZE + token] = true;
  args.tokens[own_row(args)] = token;
  for (int eos = 0; eos < args.num_eos; eos++)
    if (token == args.eos_tokens[eos]) args.running[own_row(args)] = 0;
}
