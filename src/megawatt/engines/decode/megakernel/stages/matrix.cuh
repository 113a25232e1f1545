// One tile of a batched GEMV on tensor cores: weights [16, K] @ x^T [K, COLUMNS]. The consumer warps split each slot's
// K, and reduce through shared memory. Scales multiply the fp32 sums of their groups, and not the weights.
#pragma once

#include "stages/scales.cuh"

struct NonlinearityConfig {
  Activation activation = Activation::identity;
  bool is_sigmoid = false, squares = false;
  float limit = 0, alpha = 1, up_offset = 0;
};

template <NonlinearityConfig N>
DEVICE float apply_activation(float x) {
  if (N.limit) x = x > N.limit ? N.limit : x;
  x = (N.is_sigmoid ? sigmoid(x * N.alpha) : activate<N.activation>(x * N.alpha).value) * (1 / N.alpha);
  return N.squares ? x * x : x;
}

DEVICE float clip(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }  // which keeps a NaN

// An epilogue thread holds two adjacent rows of one tile of a batch, for one column.
DEVICE int epilogue_tile() { return threadIdx.x / (COLUMNS * TILE_ROWS / 2); }
DEVICE int epilogue_column() { return threadIdx.x / (TILE_ROWS / 2) % COLUMNS; }
DEVICE int epilogue_pair() { return threadIdx.x % (TILE_ROWS / 2); }
DEVICE bool is_epilogue_thread(int tiles = 1) { return epilogue_tile() < tiles; }

DEVICE void store_partial_sums(Consumer& consumer, Accumulator& acc, int in_batch) {
  auto* partials = consumer.smem.partial_sums[consumer.batches_done % 2][warp_index()] + in_batch * COLUMNS;
  acc.for_each([&](float value, int tile, int i) {
    if (acc.column(tile, i) < COLUMNS) partials[acc.column(tile, i)][lane() / 4 + i / 2 * 8] = value;
  });
}

// Sums the warps' parts of a batch of tiles. The result is valid in the epilogue threads.
DEVICE float2 reduce_batch(Consumer& consumer, int tiles) {
  const auto& partials = consumer.smem.partial_sums[consumer.batches_done++ % 2];
  sync_consumers();
  float2 y = {};
  if (is_epilogue_thread(tiles))
    for (const auto& partial : partials) {
      const float* pair = partial[threadIdx.x / (TILE_ROWS / 2)] + 2 * epilogue_pair();
      y.x += pair[0], y.y += pair[1];
    }
  return y;
}

DEVICE float2 reduce_tile(Consumer& consumer, Accumulator& acc) {
  store_partial_sums(consumer, acc, 0);
  return reduce_batch(consumer, 1);
}

// With an up projection, its rows alternate with the gate's, so that one thread ends up with both factors.
template <MatrixConfig M>
struct MatrixTile {
  static constexpr bool IS_GATED = M.up_shift > 0, IS_QUANTIZED = bits_of(M.format) < 16;
  static constexpr int OUTPUTS = IS_GATED ? TILE_ROWS / 2 : TILE_ROWS, BITS = bits_of(M.format), BYTES = M.k * BITS / 8;
  // The bytes of a row in one slot. A row is divided evenly, unless groups of scales or parts of the input forbid it.
  static constexpr int SLOT_ROW = IS_QUANTIZED || M.k > INPUT_WIDTH
      ? const_min(const_max(ceil_power_of_two(BYTES), 256), ROW_BYTES)
      : round_up(ceil_div(BYTES, ceil_div(BYTES, ROW_BYTES)), 256);
  static constexpr int SLOT_K = SLOT_ROW * 8 / BITS, WARP_K = SLOT_K / CONSUMER_WARPS, FRAGMENT_K = 256 / BITS;
  static constexpr bool HAS_GROUPS = IS_QUANTIZED && M.block < M.k;
  static constexpr int GROUP_K = HAS_GROUPS ? const_min(M.block, WARP_K) : WARP_K, GROUPS = WARP_K / GROUP_K;
  // A single column leaves seven of the MMA's free, so each group's input takes its own. One read of the input then
  // serves all groups, and a group's product lands in the lane that holds its scale.
  static constexpr bool GROUPS_ARE_COLUMNS = HAS_GROUPS && COLUMNS == 1;
  static_assert(M.k <= INPUT_WIDTH || INPUT_WIDTH % SLOT_K == 0);

  Params params;
  int outputs, tile, expert = 0;

  struct Row {
    Params params;
    int index;  // among all experts' rows
  };

  DEVICE Row row(int in_tile) const {
    const Params own = {params.words + in_tile % 2 * M.up_shift};
    const int output = min(tile * OUTPUTS + (IS_GATED ? in_tile / 2 : in_tile), outputs - 1);
    return {own, expert * M.rows_each + (M.first_row ? own.integer(M.first_row) : 0) + output * M.row_step};
  }

  DEVICE int2 lane_rows() const { return {row(lane() / 4).index, row(lane() / 4 + 8).index}; }

  using Scales = SlotScales<M, WARP_K, GROUPS>;
  DEVICE Scales load_first_scales() const { return Scales(row(lane() / 4).params, lane_rows()); }

  DEVICE void load(Producer& producer) const {
    const Row own = row(producer.row);
    const int part = producer.part;  // the lanes of a row spread their prefetches
    constexpr int LAST_PART = Producer::LANES_PER_ROW - 1;
    Element<M.bias>::prefetch(own.params, own.index);
    Element<M.lora_b>::prefetch(own.params, own.index * M.rank + part * (M.rank - 1) / LAST_PART);
    const char* values = own.params.template pointer<const char>(M.values);
#pragma unroll 1
    for (int k = 0; k < M.k; k += SLOT_K) {
      if constexpr (M.format == Format::transposed) {
        const int first = row(0).index - expert * M.rows_each;
        const char* src = values + 2 * (((long long)expert * M.k + k) * M.rows_each + first);
        producer.load_columns<SLOT_ROW>(src, 2 * M.rows_each, min(M.k - k, SLOT_K));
      } else {
        producer.load_rows<SLOT_ROW>(values + (long long)own.index * BYTES + k * BITS / 8,
                                     min(M.k - k, SLOT_K) * BITS / 8);
      }
      if constexpr (IS_QUANTIZED)
        if (HAS_GROUPS || k == 0)
          GroupScale<M>::prefetch(own.params, GroupScale<M>::index_of(own.index, k + part * (SLOT_K - 1) / LAST_PART));
    }
  }

  // Returns this warp's part of the product. `load_input(start)` is called for each part of the input.
  //
  // Scales load a whole slot ahead, since they queue behind the weights. `ahead` comes in with those of this tile's
  // first slot, and goes out with those of the tile BLOCKS further on.
  template <typename LoadInput>
  DEVICE Accumulator multiply(
      Consumer& consumer, const InputPointers& input, Scales& ahead, LoadInput load_input) const {
    const int2 rows = lane_rows(), next_rows = MatrixTile{params, outputs, tile + BLOCKS, expert}.lane_rows();
    const Scales whole = ahead;
    if constexpr (!HAS_GROUPS) ahead.move_to(next_rows, 0);
    Accumulator acc[2], sums[2];  // two, for independent MMAs
#pragma unroll 1
    for (int start = 0; start < M.k; start += INPUT_WIDTH) {
      load_input(start);
#pragma unroll 1
      for (int k = 0; k < min(M.k - start, INPUT_WIDTH); k += SLOT_K)
        if constexpr (HAS_GROUPS) {
          const bool is_last = start + k + SLOT_K >= M.k;
          multiply_groups(consumer, input, start, k, ahead, acc[0], [&] {
            ahead.move_to(is_last ? next_rows : rows, is_last ? 0 : start + k + SLOT_K);
          });
        } else {
          multiply_slot<1>(consumer, consumer.pipeline.consumer_wait(consumer.timeout), input, start, k, acc, sums);
        }
    }
    if constexpr (GROUPS_ARE_COLUMNS)
      acc[0].for_each([](float& value, int, int i) { value = i % 2 ? 0 : quad_sum(value); });
    if constexpr (!HAS_GROUPS)
      acc[0].for_each([&](float& value, int tile, int i) {
        value += acc[1].values[tile][i];
        if constexpr (M.zero_points) value -= whole.zero(i / 2) * (sums[0].values[tile][i] + sums[1].values[tile][i]);
        if constexpr (IS_QUANTIZED) value *= whole.scale(consumer, i / 2);
      });
    return acc[0];
  }

  // The same, for a tile whose scales nobody has loaded ahead.
  template <typename LoadInput>
  DEVICE Accumulator multiply(Consumer& consumer, const InputPointers& input, LoadInput load_input) const {
    Scales ahead = load_first_scales();
    return multiply(consumer, input, ahead, load_input);
  }

  // The biases of an epilogue thread's two rows.
  struct Biases {
    Element<M.bias> first, second;

    DEVICE float2 added_to(float2 y) const { return {y.x + first.value(), y.y + second.value()}; }
  };

  DEVICE Biases load_biases() const {
    const Row first = row(2 * epilogue_pair()), second = row(2 * epilogue_pair() + 1);
    return {Element<M.bias>::load(first.params, first.index), Element<M.bias>::load(second.params, second.index)};
  }

  // Which word of the output an epilogue thread finishes, if any. With a gate, the odd threads have none.
  static DEVICE bool has_word(int tiles = 1) { return is_epilogue_thread(tiles) && !(IS_GATED && lane() % 2); }
  DEVICE int word() const { return tile * OUTPUTS / 2 + epilogue_pair() / (IS_GATED ? 2 : 1); }

  // Returns that word's two numbers. All epilogue threads must call it.
  template <NonlinearityConfig N>
  static DEVICE float2 activate(float2 y) {
    if constexpr (!IS_GATED) return {apply_activation<N>(y.x), apply_activation<N>(y.y)};
    const float low = apply_activation<N>(y.x) * ((N.limit ? clip(y.y, N.limit) : y.y) + N.up_offset);
    return {low, __shfl_down_sync(0xffu << lane() / 8 * 8, low, 1, 8)};
  }

 private:
  // Multiplies this warp's part of a slot, which begins `k` after the input's `start`, and releases the slot. The
  // accumulators take turns, of RUN steps each.
  template <int RUN, int COUNT>
  DEVICE void multiply_slot(Consumer& consumer, int slot, const InputPointers& input, int start, int k,
                            Accumulator (&acc)[COUNT], Accumulator (&sums)[COUNT]) const {
    constexpr int FRAGMENTS = WARP_K / FRAGMENT_K, STEP_K = step_width(M.format), STEPS = FRAGMENT_K / STEP_K;
    constexpr bool IS_RAGGED = M.k % SLOT_K != 0;
    const int first = warp_index() * WARP_K, left = M.k - start - k - first;
    // Past the row's end, a fragment repeats the last one with an input of zeros.
    auto clamped = [&](int at, int width) { return IS_RAGGED ? min(at, left - width) : at; };
    const u32 weights = consumer.pipeline.ldmatrix_address(slot) + first * BITS / 8;
    MmaFragment a[FRAGMENTS];
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++)
      a[i] = ldmatrix_x4<M.format == Format::transposed>(weights + clamped(i * FRAGMENT_K, FRAGMENT_K) * BITS / 8);
    const int own_group = (lane() / 4 % 2 * 4 + lane() / 8) % GROUPS;  // of the column that this lane supplies
#pragma unroll
    for (int step = 0; step < FRAGMENTS * STEPS; step++) {
      const int at = GROUPS_ARE_COLUMNS ? own_group * GROUP_K + step % RUN * STEP_K : step * STEP_K;
      const int word = ((k + first) >> 1) + (clamped(at, STEP_K) >> 1), turn = step / RUN % COUNT;
      multiply_step<M.format, bool(M.zero_points), GROUPS_ARE_COLUMNS ? 8 : COLUMNS>(
          consumer, a[step / STEPS], step % STEPS, input, word, !IS_RAGGED || at < left, acc[turn], sums[turn]);
    }
    consumer.pipeline.consumer_release(slot);
  }

  // Multiplies the next slot, with a scale for each group. `load_next` may overwrite the scales. It runs after the
  // wait, or ptxas would load into other registers and then stall on a move.
  template <typename LoadNext>
  DEVICE void multiply_groups(Consumer& consumer, const InputPointers& input, int start, int k, const Scales& held,
                              Accumulator& acc, LoadNext load_next) const {
    constexpr int COUNT = Scales::COUNT;
    float scales[COUNT], zeros[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) scales[i] = held.scale(consumer, i), zeros[i] = held.zero(i);
    const int slot = consumer.pipeline.consumer_wait(consumer.timeout);
    load_next();
    Accumulator products[GROUPS], sums[GROUPS];
    multiply_slot<GROUP_K / step_width(M.format)>(consumer, slot, input, start, k, products, sums);
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      auto add = [&](float& value, int tile, int i, float scale, float zero) {
        const float product = products[group].values[tile][i];
        value += scale * (M.zero_points ? product - zero * sums[group].values[tile][i] : product);
      };
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float scale = scales[group / 4 * 2 + half], zero = zeros[group / 4 * 2 + half];
        if constexpr (GROUPS_ARE_COLUMNS) {
          if (lane() % 4 == group % 4) add(acc.values[0][2 * half], 0, 2 * half + group / 4, scale, zero);
        } else {
          auto shared = [&](float own) { return __shfl_sync(~0u, own, group % 4, 4); };
          const float row_scale = shared(scale), row_zero = M.zero_points ? shared(zero) : 0;
          acc.for_each([&](float& value, int tile, int i) {
            if (i / 2 == half) add(value, tile, i, row_scale, row_zero);
          });
        }
      }
    }
  }
};
