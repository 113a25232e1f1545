// How blocks pass activations to each other, with no barrier and no fence.
//
// Every word is written once in a step, and until then holds a NaN that no conversion makes. So a reader polls the
// words themselves, and has them one trip to L2 after they are sent. Steps take turns at two sets of mail, and each
// empties the other's.
#pragma once

#include "patience.cuh"
#include "schedule.cuh"

constexpr u32 EMPTY = ~0u;

// Pairs of 16-bit numbers, for one layer.
struct alignas(16) Mail {
  u32 input[BATCH][HIDDEN / 2], qkv[BATCH][QUERY / 2 + KEY], attended[BATCH][QUERY / 2];
  u32 middle[BATCH][HIDDEN / 2], inner[BATCH][INNER / 2];
  uint4 shares[SHARES][GROUP][HEAD / 4];  // four values, and their log-sum-exp
};
static_assert(sizeof(Mail) == MAIL_BYTES);

DEVICE void send(u32* to, u32 word) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word)); }

DEVICE void send(uint4* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

DEVICE u32 greatest(u32 word) { return word; }
DEVICE u32 greatest(uint4 words) { return max(max(words.x, words.y), max(words.z, words.w)); }

DEVICE void reload_if_empty(u32& word, const void* from) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, -1; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
               : "+r"(word) : "l"(from));
}

DEVICE void reload_if_empty(uint4& words, const void* from) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %5, -1; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(from), "r"(greatest(words)));
}

// `source(i)` is the address of a letter, or null for one of zeros. All are in flight at once.
template <typename Letter, int COUNT, typename Source>
DEVICE void receive(Letter (&letters)[COUNT], Patience& patience, Source source) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) letters[i] = Letter{source(i) ? EMPTY : 0};
  for (int tries = 1;; tries++) {
    u32 top = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) reload_if_empty(letters[i], source(i));
#pragma unroll
    for (int i = 0; i < COUNT; i++) top = max(top, greatest(letters[i]));
    if (top != EMPTY || !patience.allows(tries)) return;
  }
}

DEVICE Mail* mail_of(const Step& step, int later = 0) { return step.mail + (step.length + later) % 2 * (LAYERS + 1); }

// The shares are untouched until a cache is long enough to be split.
DEVICE void empty_next_mail(const Step& step) {
  constexpr u32 WHOLE = sizeof(Mail) / 16, SHORT = WHOLE - sizeof(Mail::shares) / 16;
  uint4* words = reinterpret_cast<uint4*>(mail_of(step, 1));
  const u32 each = step.length > UNSPLIT_KEYS ? WHOLE : SHORT;
  for (u32 i = blockIdx.x * WORKERS + threadIdx.x; i < each * (LAYERS + 1); i += BLOCKS * WORKERS)
    words[i / each * WHOLE + i % each] = {EMPTY, EMPTY, EMPTY, EMPTY};
}
