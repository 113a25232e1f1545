// A linear layer, with all that follows it element by element.
#pragma once

#include "stages/base.cuh"
#include "stages/matrix.cuh"

struct GemvConfig {
  Param first_block, outputs, out;  // with no `out`, it writes the logits
  InputConfig input;
  MatrixConfig matrix;
  NonlinearityConfig nonlinearity;
  float scale = 1, clip = 0, softcap = 0;
  Param times;
  bool times_one_number = false;
  Param residual;
};

// An adapter's second factor. It adds to the accumulators, and warp w takes the ranks w, w + 8 and so on.
template <MatrixConfig M>
struct AdapterUpdate {
  static constexpr int RANKS = const_max(ceil_div(M.rank, CONSUMER_WARPS), 1), PER_RANK = const_min(COLUMNS, 2);
  u32 low[RANKS * COLUMN_TILES * PER_RANK];
  Element<M.lora_b> b[RANKS][2];

  static DEVICE int rank(int i) { return i * CONSUMER_WARPS + warp_index(); }

  DEVICE void load_b(const MatrixTile<M>& tile) {
#pragma unroll
    for (int i = 0; i < 2 * RANKS; i++) {
      const auto row = tile.row(lane() / 4 + i % 2 * 8);
      b[i / 2][i % 2] = Element<M.lora_b>::load(row.params, row.index * M.rank + min(rank(i / 2), M.rank - 1));
    }
  }

  DEVICE void poll_low_rank(Consumer& consumer, const MatrixTile<M>& tile) {
    const u32* words = consumer.buffer(tile.row(lane() / 4).params.integer(M.low_rank));
    poll(low, consumer.timeout, [&](int i) {
      const int column = Accumulator::column(i / PER_RANK % COLUMN_TILES, i % PER_RANK);
      const int own = rank(i / PER_RANK / COLUMN_TILES);
      return column < COLUMNS && own < M.rank ? words + column * M.rank + own : nullptr;
    });
  }

  DEVICE void add_to(Accumulator& acc) const {
    acc.for_each([&](float& value, int tile, int i) {
#pragma unroll
      for (int r = 0; r < RANKS; r++)
        value += b[r][i / 2].value() * __uint_as_float(low[(r * COLUMN_TILES + tile) * PER_RANK + i % PER_RANK]);
    });
  }
};

template <GemvConfig C>
struct Gemv {
  using Tile = MatrixTile<C.matrix>;
  static constexpr int BATCH = Tile::HAS_GROUPS ? BATCH_TILES : 1;  // other weights are slower in batches
  Params params;

  // What one tile leaves in registers for the next.
  struct Carried {
    typename Tile::Scales scales;
    AdapterUpdate<C.matrix> adapter;
  };

  DEVICE void load(Producer& producer) const {
    const int outputs = params.integer(C.outputs);
#pragma unroll 1
    for (int tile = first_tile(params.integer(C.first_block)); tile * Tile::OUTPUTS < outputs; tile += BLOCKS) {
      if (tile == 0) prefetch_norm<C.input.norm>(params, C.input.width);
      Tile{params, outputs, tile}.load(producer);
    }
  }

  DEVICE void compute(Consumer& consumer) const {
    const int outputs = params.integer(C.outputs), tiles = ceil_div(outputs, Tile::OUTPUTS);
    int first = first_tile(params.integer(C.first_block));
    if (first >= tiles) return;
    Carried carried = {Tile{params, outputs, first}.load_first_scales()};
#pragma unroll 1
    for (; first < tiles; first += BATCH * BLOCKS)
      compute_batch(consumer, carried, {params, outputs, first}, min(ceil_div(tiles - first, BLOCKS), BATCH));
  }

  // Computes `count` of the block's tiles, from `tile` on.
  DEVICE void compute_batch(Consumer& consumer, Carried& carried, Tile tile, int count) const {
    auto& adapter = carried.adapter;
    const InputPointers input(consumer, [](int) { return 0; });
    const Tile own = {params, tile.outputs, tile.tile + epilogue_tile() % BATCH * BLOCKS};
    const bool has_word = Tile::has_word(count) && consumer.is_active(epilogue_column());
    const int at = epilogue_column() * buffer_pitch(own.outputs) + own.word();
    auto operand = [&](Param param, int word) {
      return EarlyWord{param && has_word ? consumer.buffer(params.integer(param)) + word : nullptr};
    };
    EarlyWord times = operand(C.times, C.times_one_number ? epilogue_column() * buffer_pitch(1) : at);
    EarlyWord residual = operand(C.residual, at);
    const auto biases = own.load_biases();
#pragma unroll 1
    for (int i = 0; i < (BATCH == 1 ? 1 : count); i++, tile.tile += BLOCKS) {
      if constexpr (C.matrix.rank > 0) adapter.load_b(tile);
      Accumulator acc = tile.multiply(consumer, input, carried.scales, [&](int start) {
        load_input<C.input>(consumer, params, start);
        if (i == 0) times.start(), residual.start();
      });
      if constexpr (C.matrix.rank > 0) {
        if (tile.tile < BLOCKS) adapter.poll_low_rank(consumer, tile);
        adapter.add_to(acc);
      }
      store_partial_sums(consumer, acc, i);
    }
    float2 y = reduce_batch(consumer, count);
    if (!is_epilogue_thread(count)) return;
    y = Tile::template activate<C.nonlinearity>(biases.added_to(y));
    y = {limited(y.x * C.scale), limited(y.y * C.scale)};
    if constexpr (C.times) {
      const float2 factors = unpack(times.wait(consumer.timeout));
      y = {y.x * factors.x, y.y * (C.times_one_number ? factors.x : factors.y)};
    }
    const float2 other = unpack(C.residual ? residual.wait(consumer.timeout) : 0);
    const u32 word = Half::pack(y.x + other.x, y.y + other.y);
    if constexpr (C.out) {
      if (has_word) store_relaxed(consumer.buffer(params.integer(C.out)) + at, word);
    } else if (Tile::has_word(count) && epilogue_column() < consumer.args.columns) {
      u16* logits = consumer.args.logits + epilogue_column() * own.outputs;  // an odd width misaligns the words
      if (2 * own.word() < own.outputs) logits[2 * own.word()] = word;
      if (2 * own.word() + 1 < own.outputs) logits[2 * own.word() + 1] = word >> 16;
    }
  }

  static DEVICE float limited(float y) {
    if constexpr (C.clip > 0) y = clip(y, C.clip);
    if constexpr (C.softcap > 0) y = C.softcap * fast_tanh(y * (1 / C.softcap));
    return y;
  }
};
