// A block's shared memory after the ring, and what its producers and consumers both know.
#pragma once

#include "arguments.cuh"

// A slot of the ring holds 16 rows of weights or of the KV cache. The padding avoids bank conflicts.
constexpr int TILE_ROWS = 16, ROW_PITCH = ROW_BYTES + 16, SLOT_BYTES = TILE_ROWS * ROW_PITCH;

// With grouped scales, the warps meet only after this many tiles. They drift apart, and hide each other's latencies.
constexpr int BATCH_TILES = const_max(8 / COLUMNS, 1);

// The experts that a layer's router chose.
struct Routes {
  float weights[COLUMNS][MAX_TOP_K];
  u16 experts[COLUMNS][MAX_TOP_K];
  signed char ranks[COLUMNS][MAX_EXPERTS];  // of each expert among the column's choices, or -1
  // All that any column chose, in order. It is double-buffered, since the producers may still read the last layer's.
  u16 chosen[2][COLUMNS * MAX_TOP_K], counts[2];
};

// build.py's `_storage_bytes` bounds its size.
struct DecodeStorage {
  // Each byte of 4-bit weights as two 16-bit numbers. With a copy for each lane, no lookups conflict.
  alignas(16) u32 lookup[HAS_CODEBOOK ? 256 * LOOKUP_COPIES : 1];
  float scale_table[HAS_SCALE_TABLE ? 256 : 1];  // of nested scales
  // A stage ends with a barrier after its last read of this, so the next one may write it at once.
  union {
    alignas(16) u32 input[COLUMNS][INPUT_WIDTH / 2 + INPUT_PADDING];  // of a GEMV
    alignas(16) char scratch[SCRATCH_BYTES];
  };
  alignas(16) u32 table[round_up(TABLE_WORDS, 4)];
  // Double-buffered, so that a batch of tiles needs only one barrier.
  float partial_sums[2][CONSUMER_WARPS][BATCH_TILES * COLUMNS][TILE_ROWS + 2];
  float2 moments[COLUMNS][CONSUMER_WARPS];
  float largest[COLUMNS][CONSUMER_WARPS];
  Routes routes;
  u64 barriers[2 * SLOTS];
};

struct Block {
  const DecodeArgs& args;
  DecodeStorage& smem;
  u32 active;           // a bit for each column. Nobody reads the buffers of the others, so they need not be written.
  int routes_done = 0;  // by this role

  DEVICE bool is_active(int column) const { return COLUMNS == 1 || active >> column & 1; }
  DEVICE u32* buffer(int offset) const { return reinterpret_cast<u32*>(args.activations + offset); }
};

DEVICE void fill_lookup_tables(const DecodeArgs& args, DecodeStorage& smem) {
  if (HAS_SCALE_TABLE && threadIdx.x < 256) smem.scale_table[threadIdx.x] = __ldg(args.scale_table + threadIdx.x);
  if constexpr (HAS_CODEBOOK) {
    const float value = __ldg(args.codebook + lane() % 16);
    for (int byte = warp_index(); byte < 256; byte += CONSUMER_WARPS + PRODUCER_WARPS) {
      const float low = __shfl_sync(~0u, value, byte % 16), high = __shfl_sync(~0u, value, byte / 16);
      if (lane() < LOOKUP_COPIES)
        smem.lookup[byte * LOOKUP_COPIES + lane()] = LOW_FIRST ? Half::pack(low, high) : Half::pack(high, low);
    }
  }
}
