// The lookup of each column's token. A tile is a word for each consumer thread.
#pragma once

#include "stages/base.cuh"

struct EmbedConfig {
  Param first_block, out, table, position_table;
  int width, tokens, pitch;
  float scale;
  int padding;
  struct {
    int a = -1, b = -1, c = -1, d = -1;
  } placeholders;  // tokens that are embedded as padding
};

template <EmbedConfig C>
struct Embed {
  Params params;

  DEVICE void load(Producer&) const {}

  DEVICE void compute(Consumer& consumer) const {
    constexpr int WORDS = C.width / 2;
    const int first = first_tile(params.integer(C.first_block)) * CONSUMER_THREADS + threadIdx.x;
    for (int i = first; i < COLUMNS * WORDS; i += BLOCKS * CONSUMER_THREADS) {
      const int column = i / WORDS, word = i % WORDS;
      if (!consumer.is_active(column)) continue;
      u64 token = consumer.args.tokens[column];
      if (token >= C.tokens) {
        *consumer.args.fault = BAD_TOKEN;
        token = 0;
      }
      constexpr auto P = C.placeholders;
      if (P.a >= 0 && (token == P.a || token == P.b || token == P.c || token == P.d)) token = C.padding;
      float2 x = unpack(__ldg(params.pointer<const u32>(C.table) + token * (C.pitch / 2) + word)), position = {};
      if constexpr (C.position_table)
        position =
            unpack(__ldg(params.pointer<const u32>(C.position_table) + consumer.args.positions[column] * WORDS + word));
      u32* out = consumer.buffer(params.integer(C.out)) + column * buffer_pitch(C.width);
      store_relaxed(out + word, Half::pack(x.x * C.scale + position.x, x.y * C.scale + position.y));
    }
  }
};
