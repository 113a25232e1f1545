// Blocks pass activations to each other through global memory, with no grid barrier and no fence.
//
// Every word is written once in a step, and until then holds a sentinel: a NaN that no conversion produces. So a reader
// polls the data itself, and has it one L2 round trip after the store. Activations are double-buffered, and each step
// resets the next step's buffer.
#pragma once

#include "schedule.cuh"
#include "timeout.cuh"

constexpr u32 SENTINEL = ~0u;

// One layer's activations, as pairs of 16-bit numbers.
struct alignas(16) LayerActivations {
  u32 input[BATCH][HIDDEN / 2], qkv[BATCH][Q_DIM / 2 + KV_DIM], attention_out[BATCH][Q_DIM / 2];
  u32 mlp_input[BATCH][HIDDEN / 2], intermediate[BATCH][INTERMEDIATE / 2];
  uint4 split_out[TOTAL_SPLITS][GQA_GROUP][HEAD_DIM / 4];  // four values of a KV split's output, and its log-sum-exp
};
static_assert(sizeof(LayerActivations) == ACTIVATION_BYTES);

DEVICE void store_relaxed(u32* dst, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(dst), "r"(word));
}

DEVICE void store_relaxed(uint4* dst, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(dst), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

// The sentinel is the largest u32, so the maximum shows whether any word is still unwritten.
DEVICE u32 max_word(u32 word) { return word; }
DEVICE u32 max_word(uint4 words) { return max(max(words.x, words.y), max(words.z, words.w)); }

DEVICE void reload_if_unwritten(u32& word, const void* src) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, -1; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
               : "+r"(word) : "l"(src));
}

DEVICE void reload_if_unwritten(uint4& words, const void* src) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %5, -1; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(src), "r"(max_word(words)));
}

// Polls until each `values[i]` is written at `address(i)`, where null gives zeros. All loads are in flight at once.
template <typename T, int COUNT, typename Address>
DEVICE void poll(T (&values)[COUNT], WaitTimeout& timeout, Address address) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = T{address(i) ? SENTINEL : 0};
  for (int polls = 1;; polls++) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) reload_if_unwritten(values[i], address(i));
#pragma unroll
    for (int i = 0; i < COUNT; i++) largest = max(largest, max_word(values[i]));
    if (largest != SENTINEL || !timeout.keep_polling(polls)) return;
  }
}

DEVICE LayerActivations* activation_buffer(const DecodeArgs& args, int steps_ahead = 0) {
  return args.activations + (args.length + steps_ahead) % 2 * (LAYERS + 1);
}

// `split_out` needs no reset until the KV cache is long enough to be split.
DEVICE void reset_next_buffer(const DecodeArgs& args) {
  constexpr u32 FULL = sizeof(LayerActivations) / 16, UNSPLIT = FULL - sizeof(LayerActivations::split_out) / 16;
  uint4* words = reinterpret_cast<uint4*>(activation_buffer(args, 1));
  const u32 per_layer = args.length > MAX_UNSPLIT_KEYS ? FULL : UNSPLIT;
  for (u32 i = blockIdx.x * CONSUMER_THREADS + threadIdx.x; i < per_layer * (LAYERS + 1);
       i += BLOCKS * CONSUMER_THREADS)
    words[i / per_layer * FULL + i % per_layer] = {SENTINEL, SENTINEL, SENTINEL, SENTINEL};
}
