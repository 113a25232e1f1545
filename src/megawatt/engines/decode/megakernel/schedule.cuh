// The static assignment of work to blocks. Producers and consumers both follow it, so neither has to tell the other.
#pragma once

#include "model.cuh"

// A pipeline stage holds 16 rows of weights or of the KV cache. The padding avoids bank conflicts.
constexpr int TILE_ROWS = 16, ROW_PITCH = ROW_BYTES + 16, STAGE_BYTES = TILE_ROWS * ROW_PITCH;

// A GEMV's tile is 16 rows of its weights. Block b takes tiles b, b + BLOCKS and so on.
struct WeightRow {
  const WeightMatrix& matrix;
  int index;
};

template <int N, int K_>
struct LinearGemv {
  static constexpr int TILES = ceil_div(N, TILE_ROWS), K = K_;
  const WeightMatrix& matrix;

  DEVICE WeightRow weight_row(int tile, int row) const { return {matrix, min(TILE_ROWS * tile + row, N - 1)}; }
};

using OutGemv = LinearGemv<HIDDEN, Q_DIM>;
using DownGemv = LinearGemv<HIDDEN, INTERMEDIATE>;
using LmHeadGemv = LinearGemv<VOCAB_SIZE, HIDDEN>;

// The rows of q, k and v are concatenated.
struct QkvGemv {
  static constexpr int TILES = (Q_DIM + 2 * KV_DIM) / TILE_ROWS, K = HIDDEN;
  const LayerParams& layer;

  DEVICE WeightRow weight_row(int tile, int row) const {
    const int index = TILE_ROWS * tile + row, part = (index >= Q_DIM) + (index >= Q_DIM + KV_DIM);
    return {(&layer.q)[part], index - (part ? Q_DIM + (part - 1) * KV_DIM : 0)};
  }
};

// The rows of gate and up are interleaved, so that one thread ends up with both factors.
struct GateUpGemv {
  static constexpr int TILES = 2 * INTERMEDIATE / TILE_ROWS, K = HIDDEN;
  const LayerParams& layer;

  DEVICE WeightRow weight_row(int tile, int row) const {
    return {(&layer.gate)[row % 2], TILE_ROWS / 2 * tile + row / 2};
  }
};

// A row of a stage holds consecutive keys, or consecutive values.
constexpr int KEYS_PER_ROW = ROW_BYTES / (2 * HEAD_DIM), KEYS_PER_STAGE = TILE_ROWS * KEYS_PER_ROW;
constexpr int GROUPS = BATCH * KV_HEADS, MAX_SPLITS = const_max(const_min(BLOCKS / GROUPS, 16), 1);
constexpr int TOTAL_SPLITS = GROUPS * MAX_SPLITS;

// One block's part of attention: one KV head of one sequence, its GQA group of query heads, and a range of keys.
struct DecodeSplit {
  int seq, kv_head, group, index, num_splits;
  int first_key, end_key;

  DEVICE DecodeSplit(const DecodeArgs& args, const LayerParams& layer, const int* starts, int work_id)
      : group(work_id % GROUPS), index(work_id / GROUPS) {
    seq = group / KV_HEADS, kv_head = group % KV_HEADS;
    const int oldest = max(starts[seq], args.length + 1 - int(layer.window)), num_keys = args.length - oldest;
    num_splits = num_keys <= MAX_UNSPLIT_KEYS ? 1 : min(ceil_div(num_keys, KEYS_PER_STAGE), MAX_SPLITS);
    const int keys_per_split = ceil_div(num_keys, num_splits);
    first_key = oldest + index * keys_per_split, end_key = min(first_key + keys_per_split, args.length);
  }

  // Returns a key's offset in a layer's KV cache, in elements.
  DEVICE long long cache_offset(const DecodeArgs& args, int key) const {
    return ((long long)group * args.capacity + key) * HEAD_DIM;
  }
};

// Splits are assigned from the last block down, since the first blocks have the GEMVs' leftover tiles.
template <typename Visit>
DEVICE void for_each_split(const DecodeArgs& args, const LayerParams& layer, const int* starts, Visit visit) {
#pragma unroll 1
  for (int work_id = BLOCKS - 1 - blockIdx.x; work_id < TOTAL_SPLITS; work_id += BLOCKS)
    if (const DecodeSplit split(args, layer, starts, work_id); split.index < split.num_splits) visit(split);
}
