// Which block does what. The loaders and the workers both follow this, so neither has to tell the other.
#pragma once

#include "model.cuh"

// A page is 16 lines of weights or of the cache. The padding spreads them over the banks.
constexpr int LINES = 16, PITCH = LINE_BYTES + 16, PAGE_BYTES = LINES * PITCH;

// A product's tile is 16 rows of its weights. Block b takes tiles b, b + BLOCKS and so on.
struct Row {
  const Matrix& matrix;
  int index;
};

template <int ROWS, int DEPTH_>
struct Single {
  static constexpr int TILES = ceil_div(ROWS, LINES), DEPTH = DEPTH_;
  const Matrix& matrix;

  DEVICE Row row(int tile, int line) const { return {matrix, min(LINES * tile + line, ROWS - 1)}; }
};

using Out = Single<HIDDEN, QUERY>;
using Down = Single<HIDDEN, INNER>;
using Head = Single<VOCABULARY, HIDDEN>;

struct Qkv {
  static constexpr int TILES = (QUERY + 2 * KEY) / LINES, DEPTH = HIDDEN;
  const Layer& layer;

  DEVICE Row row(int tile, int line) const {
    const int index = LINES * tile + line, part = (index >= QUERY) + (index >= QUERY + KEY);
    return {(&layer.q)[part], index - (part ? QUERY + (part - 1) * KEY : 0)};
  }
};

// The two take turns, so that one thread ends up with both factors.
struct GateUp {
  static constexpr int TILES = 2 * INNER / LINES, DEPTH = HIDDEN;
  const Layer& layer;

  DEVICE Row row(int tile, int line) const { return {(&layer.gate)[line % 2], LINES / 2 * tile + line / 2}; }
};

// A line of a page holds a run of keys, or of values.
constexpr int LINE_KEYS = LINE_BYTES / (2 * HEAD), PAGE_KEYS = LINES * LINE_KEYS;
constexpr int GROUPS = BATCH * KV_HEADS, SPLITS = most(least(BLOCKS / GROUPS, 16), 1), SHARES = GROUPS * SPLITS;

// One block's part of attention: a group of heads in one row of the batch, and some of its keys.
struct Share {
  int row, kv_head, group, split, splits;
  int first, end;

  DEVICE Share(const Step& step, const Layer& layer, const int* starts, int index)
      : group(index % GROUPS), split(index / GROUPS) {
    row = group / KV_HEADS, kv_head = group % KV_HEADS;
    const int oldest = max(starts[row], step.length + 1 - int(layer.window)), count = step.length - oldest;
    splits = count <= UNSPLIT_KEYS ? 1 : min(ceil_div(count, PAGE_KEYS), SPLITS);
    const int each = ceil_div(count, splits);
    first = oldest + split * each, end = min(first + each, step.length);
  }

  // Of a key, in a layer's cache.
  DEVICE long long offset(const Step& step, int key) const { return ((long long)group * step.capacity + key) * HEAD; }
};

// From the last block down, since the first ones have the spare tiles.
template <typename Visit>
DEVICE void for_each_share(const Step& step, const Layer& layer, const int* starts, Visit visit) {
#pragma unroll 1
  for (int index = BLOCKS - 1 - blockIdx.x; index < SHARES; index += BLOCKS)
    if (const Share share(step, layer, starts, index); share.split < share.splits) visit(share);
}
