// A mixture of experts. Each expert that any column chose is read once, and multiplied with all columns. A block owns a
// tile of the output across all of those experts, and sums them in the order of their numbers, with no atomics.
#pragma once

#include "stages/base.cuh"
#include "stages/matrix.cuh"
#include "stages/router.cuh"

struct ExpertsConfig {
  Param first_block, first_down_block, out, hidden;  // `hidden` is [COLUMNS, top_k, intermediate]
  InputConfig input;
  RouterConfig router;
  MatrixConfig gate_up, down;
  NonlinearityConfig nonlinearity;
  int width;
  Param residual;
};

template <ExpertsConfig C>
struct Experts {
  using UpTile = MatrixTile<C.gate_up>;
  using DownTile = MatrixTile<C.down>;
  static constexpr int INTERMEDIATE = C.down.k, UP_TILES = INTERMEDIATE / UpTile::OUTPUTS;
  static constexpr int ALL_HIDDEN = C.router.top_k * INTERMEDIATE;
  static constexpr bool HIDDEN_FITS = ALL_HIDDEN <= INPUT_WIDTH;
  Params params;

  struct Chosen {
    const u16* experts;
    int count;
  };

  static DEVICE Chosen wait_for_routes(Block& block) {
    sync_on_routes();
    const int parity = block.routes_done++ % 2;
    return {block.smem.routes.chosen[parity], block.smem.routes.counts[parity]};
  }

  template <typename Visit>
  DEVICE void for_each_up_tile(Chosen chosen, Visit visit) const {
#pragma unroll 1
    for (int tile = first_tile(params.integer(C.first_block)); tile < chosen.count * UP_TILES; tile += BLOCKS)
      visit(UpTile{params, INTERMEDIATE, tile % UP_TILES, chosen.experts[tile / UP_TILES]});
  }

  template <typename Visit>
  DEVICE void for_each_down_tile(Visit visit) const {
#pragma unroll 1
    for (int tile = first_tile(params.integer(C.first_down_block)); tile * TILE_ROWS < C.width; tile += BLOCKS)
      visit(tile);
  }

  DEVICE void load(Producer& producer) const {
    prefetch_norm<C.input.norm>(params, C.input.width);
    const Chosen chosen = wait_for_routes(producer);
    for_each_up_tile(chosen, [&](const UpTile& tile) { tile.load(producer); });
    for_each_down_tile([&](int tile) {
#pragma unroll 1
      for (int i = 0; i < chosen.count; i++) DownTile{params, C.width, tile, chosen.experts[i]}.load(producer);
    });
  }

  DEVICE void compute(Consumer& consumer) const {
    route<C.router>(consumer, params);
    const Chosen chosen = wait_for_routes(consumer);
    for_each_up_tile(chosen, [&](const UpTile& tile) { compute_up(consumer, tile); });
    for_each_down_tile([&](int tile) { compute_down(consumer, chosen, tile); });
    sync_consumers();  // the next router overwrites the routes
  }

  DEVICE u32* hidden(const Block& block, int column, int rank) const {
    return block.buffer(params.integer(C.hidden)) + (column * ALL_HIDDEN + rank * INTERMEDIATE) / 2;
  }

  DEVICE void compute_up(Consumer& consumer, const UpTile& tile) const {
    const auto biases = tile.load_biases();
    Accumulator acc = tile.multiply(consumer, InputPointers(consumer, [](int) { return 0; }),
                                    [&](int start) { load_input<C.input>(consumer, params, start); });
    float2 y = reduce_tile(consumer, acc);
    if (!is_epilogue_thread()) return;
    y = UpTile::template activate<C.nonlinearity>(biases.added_to(y));
    if (const int rank = consumer.smem.routes.ranks[epilogue_column()][tile.expert]; rank >= 0 && UpTile::has_word())
      store_relaxed(hidden(consumer, epilogue_column(), rank) + tile.word(), Half::pack(y.x, y.y));
  }

  // Brings the hidden values into shared memory: all of them if they fit, and else a part of one expert's.
  DEVICE void load_hidden(Consumer& consumer, int expert, int start) const {
    if constexpr (HIDDEN_FITS) {
      load_input<InputConfig{C.hidden, ALL_HIDDEN}>(consumer, params);
    } else {
      InputFragment<const_min(INTERMEDIATE, INPUT_WIDTH)> x = {min(INTERMEDIATE - start, INPUT_WIDTH)};
      x.poll(consumer, [&](int column) -> const u32* {
        const int rank = consumer.smem.routes.ranks[column][expert];
        return rank < 0 ? nullptr : hidden(consumer, column, rank) + start / 2;
      });
      sync_consumers();  // another warp may still read the part before
      x.store_shared(consumer);
      sync_consumers();
      consumer.resident = -1;
    }
  }

  DEVICE void compute_down(Consumer& consumer, Chosen chosen, int index) const {
    const Routes& routes = consumer.smem.routes;
    const bool has_word = is_epilogue_thread() && consumer.is_active(epilogue_column());
    const int at = epilogue_column() * buffer_pitch(C.width) + DownTile{params, C.width, index}.word();
    EarlyWord residual = {C.residual && has_word ? consumer.buffer(params.integer(C.residual)) + at : nullptr};
    residual.start();
    typename DownTile::Biases biases[C.router.top_k];
#pragma unroll
    for (int rank = 0; rank < C.router.top_k; rank++)
      if (C.down.bias && has_word)
        biases[rank] = DownTile{params, C.width, index, routes.experts[epilogue_column()][rank]}.load_biases();
    Accumulator total;
#pragma unroll 1
    for (int i = 0; i < chosen.count; i++) {
      const DownTile tile = {params, C.width, index, chosen.experts[i]};
      const InputPointers input(consumer, [&](int column) {
        return HIDDEN_FITS ? max(int(routes.ranks[column][tile.expert]), 0) * INTERMEDIATE : 0;
      });
      const Accumulator acc =
          tile.multiply(consumer, input, [&](int start) { load_hidden(consumer, tile.expert, start); });
      total.for_each([&](float& value, int column_tile, int j) {
        const int column = min(Accumulator::column(column_tile, j), COLUMNS - 1),
                  rank = routes.ranks[column][tile.expert];
        if (rank >= 0) value += routes.weights[column][rank] * acc.values[column_tile][j];
      });
    }
    float2 y = reduce_tile(consumer, total);
    if (!has_word) return;
    if constexpr (C.down.bias) {
#pragma unroll
      for (int rank = 0; rank < C.router.top_k; rank++) {
        const float weight = routes.weights[epilogue_column()][rank];
        y.x += weight * biases[rank].first.value(), y.y += weight * biases[rank].second.value();
      }
    }
    const float2 other = unpack(residual.wait(consumer.timeout));
    store_relaxed(consumer.buffer(params.integer(C.out)) + at, Half::pack(y.x + other.x, y.y + other.y));
  }
};
