// What the workers of a block keep.
#pragma once

#include "mail.cuh"
#include "mma.cuh"
#include "pages.cuh"

// A product's input passes through here, at most CHUNK of its depth at a time.
struct Input {
  alignas(16) u32 pairs[BATCH][CHUNK / 2 + (INT8 ? 8 : 4)];  // padded, for the banks
};

// Attention's parts: one for each warp, and one for the latest token.
struct Heads {
  alignas(16) float sums[WARPS + 1][GROUP][HEAD];
  float tops[WARPS + 1][GROUP], totals[WARPS + 1][GROUP];
  u32 queries[GROUP][HEAD / 2 + 4];
};

struct Desk {
  Layer layers[LAYERS];
  union {
    Input input;
    Heads heads;
  };
  float sums[2][WARPS][BATCH][LINES + 2];  // of a tile; two, so that one barrier a tile is enough
  float squares[BATCH][WARPS];
  // The residual stream, in fp32. The same thread finishes the same numbers in every layer.
  float2 stream[ceil_div(Out::TILES, BLOCKS)][BATCH * LINES / 2];
  int starts[BATCH];
  u64 barriers[2 * SLOTS];
};

struct Worker {
  const Step& step;
  Desk& desk;
  Ring ring;
  Patience patience;
  int tiles_done = 0;
};
