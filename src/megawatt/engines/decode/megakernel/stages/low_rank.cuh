// An adapter's first factor, `scale * a @ dropout(x)`. A tile is one row of a, on CUDA cores, since a may be in fp32.
#pragma once

#include "stages/base.cuh"

struct LowRankConfig {
  Param first_block, out;  // fp32 [COLUMNS, rank]
  InputConfig input;
  int rank;
  Param a, scale, dropout;
};

template <LowRankConfig C>
struct LowRank {
  using A = Element<C.a>;
  static constexpr int K = C.input.width, VECTORS = A::BYTES / 2;  // of a, for each of x
  using Fragment = InputFragment<const_min(K, INPUT_WIDTH)>;
  Params params;

  DEVICE void load(Producer&) const {
    for (int row = first_tile(params.integer(C.first_block)); row < C.rank; row += BLOCKS) {
      prefetch_norm<C.input.norm>(params, K);
      prefetch_range(A::address(params, row * K), K * A::BYTES);
    }
  }

  DEVICE void compute(Consumer& consumer) const {
#pragma unroll 1
    for (int row = first_tile(params.integer(C.first_block)); row < C.rank; row += BLOCKS) {
      float sums[COLUMNS] = {};
#pragma unroll 1
      for (int start = 0; start < K; start += INPUT_WIDTH) accumulate(consumer, row, start, sums);
      auto& partials = consumer.smem.partial_sums[consumer.batches_done++ % 2];
#pragma unroll
      for (int column = 0; column < COLUMNS; column++)
        if (const float sum = warp_reduce_sum(sums[column]); lane() == 0) partials[warp_index()][column][0] = sum;
      sync_consumers();
      if (threadIdx.x < COLUMNS) {
        float sum = 0;
        for (const auto& partial : partials) sum += partial[threadIdx.x][0];
        u32* out = consumer.buffer(params.integer(C.out)) + threadIdx.x * C.rank;
        store_relaxed(out + row, __float_as_uint(sum * params.real(C.scale)));
      }
    }
  }

  DEVICE void accumulate(Consumer& consumer, int row, int start, float (&sums)[COLUMNS]) const {
    uint4 a[Fragment::ITERS][VECTORS];
#pragma unroll
    for (int i = 0; i < Fragment::ITERS; i++) {
      const char* src = A::address(params, row * K + min(start + 8 * Fragment::vector(i), K - 8));
#pragma unroll
      for (int j = 0; j < VECTORS; j++) a[i][j] = load_vector(src + 16 * j);
    }
    load_input<C.input>(consumer, params, start);
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      // The buffer's offset tells this adapter's mask from the others'.
      const int mask_row = params.integer(C.out) + column;
      const Dropout dropout =
          C.dropout ? Dropout::of(*consumer.args.seed, mask_row, params.real(C.dropout)) : Dropout{};
#pragma unroll
      for (int i = 0; i < Fragment::ITERS; i++) {
        const int first = 8 * Fragment::vector(i);
        if (first >= min(K - start, INPUT_WIDTH)) continue;
        uint4 x = Fragment::in_shared(consumer, column * Fragment::ITERS + i);
#pragma unroll
        for (int j = 0; j < 8; j++) {
          const A weight = {VECTORS == 2 ? word_of(a[i][j / 4 % VECTORS], j % 4)
                                         : word_of(a[i][0], j / 2) >> j % 2 * 16};
          const float keep = C.dropout ? dropout.factor(dropout.col_key(start + first + j)) : 1;
          sums[column] += weight.value() * keep * Half::unpack(word_of(x, j / 2), j % 2);
        }
      }
    }
  }
};
