// A batched GEMV on tensor cores: weights [N, K] @ x^T [K, BATCH]. The consumer warps split each tile's K and reduce
// through shared memory. The batch is the 8 columns of an m16n8k16 MMA, so eight sequences cost the same as one.
#pragma once

#include "consumer.cuh"

// An epilogue thread holds two adjacent rows of a tile, for one sequence.
DEVICE bool is_epilogue_thread() { return threadIdx.x < BATCH * TILE_ROWS / 2; }
DEVICE int epilogue_seq() { return threadIdx.x / (TILE_ROWS / 2); }
DEVICE int epilogue_pair() { return threadIdx.x % (TILE_ROWS / 2); }

// Polls for a chunk of the input and stores it in shared memory, after an RMSNorm if RMS_NORM.
template <bool RMS_NORM, int PAIRS>
DEVICE void load_input(DecodeConsumer& consumer, const u32 (&input)[BATCH][PAIRS], int start, const u16* norm) {
  constexpr int ITERS = ceil_div(const_min(2 * PAIRS, CHUNK_K), 8 * CONSUMER_THREADS);
  const int num_vecs = min(2 * PAIRS - start, CHUNK_K) / 8;  // of 16 bytes
  auto vec = [](int i) { return i % ITERS * CONSUMER_THREADS + threadIdx.x; };
  uint4 weights[ITERS], values[BATCH * ITERS];
#pragma unroll
  for (int i = 0; i < ITERS; i++)
    if (RMS_NORM && vec(i) < num_vecs) weights[i] = __ldg(reinterpret_cast<const uint4*>(norm) + vec(i));
  poll(values, consumer.timeout, [&](int i) {
    return vec(i) < num_vecs ? input[i / ITERS] + start / 2 + 4 * vec(i) : nullptr;
  });
  if constexpr (RMS_NORM) {
    static_assert(2 * PAIRS <= CHUNK_K);
#pragma unroll
    for (int seq = 0; seq < BATCH; seq++) {
      float sum_squares = 0;
#pragma unroll
      for (int i = 0; i < 4 * ITERS; i++) {
        const float2 x = unpack((&values[seq * ITERS + i / 4].x)[i % 4]);
        sum_squares += x.x * x.x + x.y * x.y;
      }
      sum_squares = warp_reduce_sum(sum_squares);
      if (lane() == 0) consumer.smem.sum_squares[seq][warp_index()] = sum_squares;
    }
  }
  sync_consumers();  // after which no warp still reads what `smem.input` held
#pragma unroll
  for (int seq = 0; seq < BATCH; seq++) {
    if constexpr (RMS_NORM) {
      float sum_squares = 0;
      for (float partial : consumer.smem.sum_squares[seq]) sum_squares += partial;
      const float rstd = rsqrtf(sum_squares * (1.f / HIDDEN) + consumer.args.eps);
#pragma unroll
      for (int i = 0; i < 4 * ITERS; i++) {
        u32& pair = (&values[seq * ITERS + i / 4].x)[i % 4];
        const float2 x = unpack(pair), weight = unpack((&weights[i / 4].x)[i % 4]);
        pair = Half::pack(x.x * rstd * weight.x, x.y * rstd * weight.y);
      }
    }
#pragma unroll
    for (int i = 0; i < ITERS; i++)
      if (vec(i) < num_vecs) reinterpret_cast<uint4*>(consumer.smem.input.pairs[seq])[vec(i)] = values[seq * ITERS + i];
  }
  sync_consumers();
}

// Returns `bits & mask | MAGIC_BIAS` in one instruction, where the compiler would use two.
DEVICE u32 insert_mantissa(u32 bits, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(Half::MAGIC_BIAS));
  return bits;
}

// Converts every other int8 to a 16-bit float, with no conversion instruction. The low seven bits fill the mantissa of
// a power of two, from which that power plus the sign bit's weight is then subtracted.
DEVICE MmaFragment int8_to_half(MmaFragment bytes, int shift) {
  auto convert = [&](u32 four) {
    return Half::sub(insert_mantissa(four >> shift, 0x007f007f), insert_mantissa(four >> shift, 0x00800080));
  };
  return {convert(bytes.x), convert(bytes.y), convert(bytes.z), convert(bytes.w)};
}

// Accumulates this warp's part of one stage. `input` is this lane's sequence, at the stage's first column. The rows of
// a RAGGED stage may end early, after `bytes`.
template <bool RAGGED>
DEVICE void mma_stage(DecodeConsumer& consumer, const u32* input, int bytes, float (&acc)[2][4]) {
  constexpr int K_STEPS = ROW_BYTES / 32 / CONSUMER_WARPS;
  auto unclamped = [](int i) { return 32 * (i * CONSUMER_WARPS + warp_index()); };
  auto offset = [&](int i) { return RAGGED ? min(unclamped(i), bytes - 32) : unclamped(i); };
  uint4 b[K_STEPS];
#pragma unroll
  for (int i = 0; i < K_STEPS; i++) {
    if constexpr (INT8) {
      // A register of weights holds four columns. The even ones go to one MMA, and the odd ones to another.
      const uint2* quads = reinterpret_cast<const uint2*>(input + offset(i) / 2) + lane() % 4;
      const uint2 low = quads[0], high = quads[4];
      b[i] = {__byte_perm(low.x, low.y, 0x5410), __byte_perm(high.x, high.y, 0x5410),
              __byte_perm(low.x, low.y, 0x7632), __byte_perm(high.x, high.y, 0x7632)};
    } else {
      b[i] = {input[offset(i) / 4 + lane() % 4], input[offset(i) / 4 + lane() % 4 + 4]};
    }
    if (RAGGED && unclamped(i) >= bytes) b[i] = {};
  }
  const int stage = consumer.pipeline.consumer_wait(consumer.timeout);
  MmaFragment a[K_STEPS];
#pragma unroll
  for (int i = 0; i < K_STEPS; i++) a[i] = ldmatrix_x4(consumer.pipeline.ldmatrix_address(stage) + offset(i));
#pragma unroll
  for (int i = 0; i < K_STEPS; i++) {
    // Each is [16 rows, 16] @ [16, 8 sequences] -> [16 rows, 8 sequences].
    if constexpr (INT8) {
      mma<Half>(acc[0], int8_to_half(a[i], 0), b[i].x, b[i].y);
      mma<Half>(acc[1], int8_to_half(a[i], 8), b[i].z, b[i].w);
    } else {
      mma<Half>(acc[i % 2], a[i], b[i].x, b[i].y);
    }
  }
  consumer.pipeline.consumer_release(stage);
}

// The int8 scales and the biases of an epilogue thread's two rows. They are prefetched one tile ahead.
struct GemvScaleBias {
  float scales[2] = {1, 1};
  u16 biases[2] = {};

  template <typename Gemv>
  DEVICE GemvScaleBias(Gemv op, int tile) {
    if (!(INT8 || HAS_BIAS) || !is_epilogue_thread() || tile >= Gemv::TILES) return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const WeightRow row = op.weight_row(tile, 2 * epilogue_pair() + i);
      if (INT8) scales[i] = __ldg(row.matrix.scales + row.index);
      if (HAS_BIAS && row.matrix.bias) biases[i] = __ldg(row.matrix.bias + row.index);
    }
  }

  DEVICE float operator()(int i, float sum) const { return sum * scales[i] + Half::unpack(biases[i], 0); }
};

// Computes this block's tiles, and calls `epilogue(tile, y)` for each in the epilogue threads.
template <bool RMS_NORM, typename Gemv, typename Epilogue>
DEVICE void gemv(
    DecodeConsumer& consumer, Gemv op, const u32 (&input)[BATCH][Gemv::K / 2], const u16* norm, Epilogue epilogue) {
  constexpr int K = Gemv::K, STAGE_K = ROW_BYTES / WEIGHT_BYTES;
  static_assert(K <= CHUNK_K || CHUNK_K % STAGE_K == 0);
  const u32* input_smem = consumer.smem.input.pairs[min(lane() / 4, BATCH - 1)];
  GemvScaleBias next(op, blockIdx.x);
#pragma unroll 1
  for (int tile = blockIdx.x; tile < Gemv::TILES; tile += BLOCKS) {
    const GemvScaleBias scale_bias = next;
    next = GemvScaleBias(op, tile + BLOCKS);
    float acc[2][4] = {};
#pragma unroll 1
    for (int start = 0; start < K; start += CHUNK_K) {
      if (K > CHUNK_K || tile == blockIdx.x) load_input<RMS_NORM>(consumer, input, start, norm);
#pragma unroll 1
      for (int k = 0; k < min(K - start, CHUNK_K); k += STAGE_K)
        mma_stage<K % STAGE_K != 0>(consumer, input_smem + k / 2, (K - start - k) * WEIGHT_BYTES, acc);
    }
    auto& partials = consumer.smem.partial_sums[consumer.tiles_done++ % 2];
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (const int seq = lane() % 4 * 2 + i % 2; seq < BATCH)
        partials[warp_index()][seq][lane() / 4 + i / 2 * 8] = acc[0][i] + acc[1][i];
    sync_consumers();
    if (is_epilogue_thread()) {
      float2 y = {};
      for (const auto& partial : partials)
        y.x += partial[epilogue_seq()][2 * epilogue_pair()], y.y += partial[epilogue_seq()][2 * epilogue_pair() + 1];
      epilogue(tile, float2{scale_bias(0, y.x), scale_bias(1, y.y)});
    }
  }
}
