// One tile of a batched GEMV on tensor cores: weights [16, K] @ x^T [K, COLUMNS]. The consumer warps split each slot's
// K, and reduce through shared memory. Scales multiply the fp32 sums of their groups, and not the weights.
#pragma once

#include "stages/formats.cuh"

struct MatrixConfig {
  Format format;
  int k, rows_each = 0;  // the rows of one expert's whole matrix, where addresses need them
  int row_step = 1;
  int up_shift = 0;  // with an up projection, how far its parameters lie after the gate's
  Param values, first_row, bias;
  int block = 0, block_rows = 1, scale_pitch = 0;
  Param scales, zero_points, scale_codes, scale_table, scale_offset;
  int rank = 0;
  Param lora_b, low_rank;
};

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
  static constexpr int SCALE_WORDS = 2 + const_max(const_max(M.scales.index, M.zero_points.index),
                                                   const_max(M.scale_codes.index, M.scale_offset.index));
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

  // The scale and the zero point of one row's group.
  struct Scale {
    Element<M.scales> scale;
    Element<M.scale_codes> code;
    Element<M.zero_points> zero;
    Element<M.scale_offset> offset;

    static DEVICE int index(Row row, int k) {
      return row.index / M.block_rows * M.scale_pitch + min(k, M.k - 1) / M.block;
    }
    static DEVICE int outer(int index) { return M.scale_codes ? u32(index) / 256 : index; }

    static DEVICE Scale load(Row row, int k) {
      const int at = index(row, k);
      return {Element<M.scales>::load(row.params, outer(at)), Element<M.scale_codes>::load(row.params, at),
              Element<M.zero_points>::load(row.params, at), Element<M.scale_offset>::load(row.params, 0)};
    }

    static DEVICE void prefetch(Row row, int k) {
      Element<M.scales>::prefetch(row.params, outer(index(row, k)));
      Element<M.scale_codes>::prefetch(row.params, index(row, k));
      Element<M.zero_points>::prefetch(row.params, index(row, k));
    }

    // Reading the table's address from shared memory keeps the wait for the code behind the slot's release.
    DEVICE float value(const MatrixTile& tile) const {
      const auto factor = Element<M.scale_table>::load(tile.row(lane() / 4).params, code.bits);
      return scale.value() * factor.value(1) + offset.value();
    }
  };

  DEVICE void load(Producer& producer) const {
    const Row own = row(producer.row);
    const int part = lane() / Producer::ROWS_PER_WARP;  // the lanes of a row spread their prefetches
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
        if (HAS_GROUPS || k == 0) Scale::prefetch(own, k + part * (SLOT_K - 1) / LAST_PART);
    }
  }

  // Returns this warp's part of the product. `load_input(start)` is called for each part of the input.
  template <typename LoadInput>
  DEVICE Accumulator multiply(Consumer& consumer, const InputPointers& input, LoadInput load_input) const {
    const ParamsCopy<SCALE_WORDS> own = row(lane() / 4).params;  // or each slot would begin by waiting for them
    const Row rows[2] = {{{own.words}, row(lane() / 4).index}, {{own.words}, row(lane() / 4 + 8).index}};
    Scale scales[2];
    if constexpr (IS_QUANTIZED && !HAS_GROUPS) scales[0] = Scale::load(rows[0], 0), scales[1] = Scale::load(rows[1], 0);
    Accumulator acc[2], sums[2];  // two, for independent MMAs
#pragma unroll 1
    for (int start = 0; start < M.k; start += INPUT_WIDTH) {
      load_input(start);
#pragma unroll 1
      for (int k = 0; k < min(M.k - start, INPUT_WIDTH); k += SLOT_K)
        if constexpr (HAS_GROUPS) multiply_groups(consumer, rows, input, start, k, acc[0]);
        else multiply_slot<1>(consumer, input, start, k, acc, sums);
    }
    acc[0].for_each([&](float& value, int tile, int i) {
      if constexpr (!HAS_GROUPS) value += acc[1].values[tile][i];
      if constexpr (M.zero_points && !HAS_GROUPS)
        value -= scales[i / 2].zero.value() * (sums[0].values[tile][i] + sums[1].values[tile][i]);
      if constexpr (IS_QUANTIZED && !HAS_GROUPS) value *= scales[i / 2].value(*this);
    });
    return acc[0];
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
  // Multiplies this warp's part of the next slot, which begins `k` after the input's `start`. The accumulators take
  // turns, of RUN steps each.
  template <int RUN, int COUNT>
  DEVICE void multiply_slot(Consumer& consumer, const InputPointers& input, int start, int k, Accumulator (&acc)[COUNT],
                            Accumulator (&sums)[COUNT]) const {
    constexpr int FRAGMENTS = WARP_K / FRAGMENT_K, STEPS = FRAGMENT_K / step_width(M.format);
    constexpr bool IS_RAGGED = M.k % SLOT_K != 0;
    const int left = M.k - start - k;
    // Past the row's end, a fragment repeats the last one with an input of zeros.
    auto unclamped = [](int i) { return warp_index() * WARP_K + i * FRAGMENT_K; };
    auto offset = [&](int i) { return IS_RAGGED ? min(unclamped(i), left - FRAGMENT_K) : unclamped(i); };
    const int slot = consumer.pipeline.consumer_wait(consumer.timeout);
    MmaFragment a[FRAGMENTS];
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++)
      a[i] =
          ldmatrix_x4<M.format == Format::transposed>(consumer.pipeline.ldmatrix_address(slot) + offset(i) * BITS / 8);
#pragma unroll
    for (int step = 0; step < FRAGMENTS * STEPS; step++) {
      const int i = step / STEPS, at = k / 2 + offset(i) / 2 + step % STEPS * step_width(M.format) / 2;
      const int turn = step / RUN % COUNT;
      multiply_step<M.format, bool(M.zero_points)>(
          consumer, a[i], step % STEPS, input, at, !IS_RAGGED || unclamped(i) < left, acc[turn], sums[turn]);
    }
    consumer.pipeline.consumer_release(slot);
  }

  // The same, with a scale for each group. The four lanes of a row load its scales between them, during the MMAs.
  DEVICE void multiply_groups(
      Consumer& consumer, const Row (&rows)[2], const InputPointers& input, int start, int k, Accumulator& acc) const {
    constexpr int GROUP_K = const_min(M.block, WARP_K), GROUPS = WARP_K / GROUP_K, EACH = ceil_div(GROUPS, 4);
    constexpr int STEPS = GROUP_K / step_width(M.format);
    Scale scales[2 * EACH];
#pragma unroll
    for (int i = 0; i < 2 * EACH; i++) {
      const int group = (i / 2 * 4 + lane() % 4) % GROUPS;
      scales[i] = Scale::load(rows[i % 2], start + k + warp_index() * WARP_K + group * GROUP_K);
    }
    Accumulator products[GROUPS], sums[GROUPS];
    multiply_slot<STEPS>(consumer, input, start, k, products, sums);
    // A scale is converted after its shuffle. ptxas would put an earlier conversion first, to wait there for the load.
    using Shuffled = Element<M.scale_codes ? Param{1, Type::f32} : M.scales>;
    u32 bits[2 * EACH];
#pragma unroll
    for (int i = 0; i < 2 * EACH; i++)
      bits[i] = M.scale_codes ? __float_as_uint(scales[i].value(*this)) : scales[i].scale.bits;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      auto shared = [&](u32 own) { return __shfl_sync(~0u, own, group % 4, 4); };
      float scale[2], zero[2] = {};
#pragma unroll
      for (int i = 0; i < 2; i++) {
        scale[i] = Shuffled{shared(bits[group / 4 * 2 + i])}.value();
        if constexpr (M.zero_points)
          zero[i] = Element<M.zero_points>{shared(scales[group / 4 * 2 + i].zero.bits)}.value();
      }
      acc.for_each([&](float& value, int tile, int i) {
        float product = products[group].values[tile][i];
        if constexpr (M.zero_points) product -= zero[i / 2] * sums[group].values[tile][i];
        value += scale[i / 2] * product;
      });
    }
  }
};
