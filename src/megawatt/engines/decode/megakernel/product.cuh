// A stage that multiplies weights by the batch's vectors. The warps share out the depth of each tile, and the tensor
// cores take up to eight vectors for the price of one.
#pragma once

#include "worker.cuh"

// A thread that finishes a tile has two neighbouring rows of it, for one vector.
DEVICE bool finishes() { return threadIdx.x < BATCH * LINES / 2; }
DEVICE int own_vector() { return threadIdx.x / (LINES / 2); }
DEVICE int own_pair() { return threadIdx.x % (LINES / 2); }

// Waits for a chunk of the vectors, and leaves it on the desk: RMS-normalised, if a weight is given.
template <bool NORMED, int WIDTH>
DEVICE void gather(Worker& worker, const u32 (&vectors)[BATCH][WIDTH], int start, const u16* norm) {
  constexpr int LAPS = ceil_div(least(2 * WIDTH, CHUNK), 8 * WORKERS);
  const int letters = min(2 * WIDTH - start, CHUNK) / 8;
  auto place = [](int i) { return i % LAPS * WORKERS + threadIdx.x; };
  uint4 weights[LAPS], values[BATCH * LAPS];
#pragma unroll
  for (int i = 0; i < LAPS; i++)
    if (NORMED && place(i) < letters) weights[i] = __ldg(reinterpret_cast<const uint4*>(norm) + place(i));
  receive(values, worker.patience, [&](int i) {
    return place(i) < letters ? vectors[i / LAPS] + start / 2 + 4 * place(i) : nullptr;
  });
  if constexpr (NORMED) {
    static_assert(2 * WIDTH <= CHUNK);
#pragma unroll
    for (int vector = 0; vector < BATCH; vector++) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4 * LAPS; i++) {
        const float2 x = unpack((&values[vector * LAPS + i / 4].x)[i % 4]);
        squares += x.x * x.x + x.y * x.y;
      }
      squares = sum_of_lanes(squares);
      if (lane() == 0) worker.desk.squares[vector][own_warp()] = squares;
    }
  }
  sync_workers();  // and the desk is free
#pragma unroll
  for (int vector = 0; vector < BATCH; vector++) {
    if constexpr (NORMED) {
      float squares = 0;
      for (float part : worker.desk.squares[vector]) squares += part;
      const float factor = rsqrtf(squares * (1.f / HIDDEN) + worker.step.eps);
#pragma unroll
      for (int i = 0; i < 4 * LAPS; i++) {
        u32& pair = (&values[vector * LAPS + i / 4].x)[i % 4];
        const float2 x = unpack(pair), weight = unpack((&weights[i / 4].x)[i % 4]);
        pair = Half::pack(x.x * factor * weight.x, x.y * factor * weight.y);
      }
    }
#pragma unroll
    for (int i = 0; i < LAPS; i++)
      if (place(i) < letters)
        reinterpret_cast<uint4*>(worker.desk.input.pairs[vector])[place(i)] = values[vector * LAPS + i];
  }
  sync_workers();
}

// bits & mask | UNIT_STEPS, which the compiler would make two instructions.
DEVICE u32 on_unit_steps(u32 bits, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(Half::UNIT_STEPS));
  return bits;
}

// Every other int8. Seven bits fill the mantissa of a power of two, from which the sign bit's weight is then taken.
DEVICE Square widened(Square bytes, int shift) {
  auto widen = [&](u32 four) {
    return Half::difference(on_unit_steps(four >> shift, 0x007f007f), on_unit_steps(four >> shift, 0x00800080));
  };
  return {widen(bytes.x), widen(bytes.y), widen(bytes.z), widen(bytes.w)};
}

// `input` is this lane's vector at the page's first column. The lines of a RAGGED page may end early, after `bytes`.
template <bool RAGGED>
DEVICE void multiply_page(Worker& worker, const u32* input, int bytes, float (&sums)[2][4]) {
  constexpr int STEPS = LINE_BYTES / 32 / WARPS;
  auto wanted = [](int i) { return 32 * (i * WARPS + own_warp()); };
  auto offset = [&](int i) { return RAGGED ? min(wanted(i), bytes - 32) : wanted(i); };
  uint4 b[STEPS];
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    if constexpr (INT8) {
      // A register of weights holds four columns. The even ones make one product, and the odd ones another.
      const uint2* quads = reinterpret_cast<const uint2*>(input + offset(i) / 2) + lane() % 4;
      const uint2 low = quads[0], high = quads[4];
      b[i] = {__byte_perm(low.x, low.y, 0x5410), __byte_perm(high.x, high.y, 0x5410),
              __byte_perm(low.x, low.y, 0x7632), __byte_perm(high.x, high.y, 0x7632)};
    } else {
      b[i] = {input[offset(i) / 4 + lane() % 4], input[offset(i) / 4 + lane() % 4 + 4]};
    }
    if (RAGGED && wanted(i) >= bytes) b[i] = {};
  }
  const int slot = worker.ring.take(worker.patience);
  Square a[STEPS];
#pragma unroll
  for (int i = 0; i < STEPS; i++) a[i] = load_square(worker.ring.corner(slot) + offset(i));
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    if constexpr (INT8) {
      mma<Half>(sums[0], widened(a[i], 0), b[i].x, b[i].y);
      mma<Half>(sums[1], widened(a[i], 8), b[i].z, b[i].w);
    } else {
      mma<Half>(sums[i % 2], a[i], b[i].x, b[i].y);
    }
  }
  worker.ring.give_back(slot);
}

// What a finishing thread applies to its two sums. It is fetched a tile ahead.
struct Affine {
  float scales[2] = {1, 1};
  u16 biases[2] = {};

  template <typename Stage>
  DEVICE Affine(Stage stage, int tile) {
    if (!(INT8 || BIASED) || !finishes() || tile >= Stage::TILES) return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const Row row = stage.row(tile, 2 * own_pair() + i);
      if (INT8) scales[i] = __ldg(row.matrix.scales + row.index);
      if (BIASED && row.matrix.bias) biases[i] = __ldg(row.matrix.bias + row.index);
    }
  }

  DEVICE float operator()(int i, float sum) const { return sum * scales[i] + Half::unpack(biases[i], 0); }
};

// `finish(tile, sums)` runs in the threads that finish.
template <bool NORMED, typename Stage, typename Finish>
DEVICE void multiply(
    Worker& worker, Stage stage, const u32 (&vectors)[BATCH][Stage::DEPTH / 2], const u16* norm, Finish finish) {
  constexpr int DEPTH = Stage::DEPTH, PAGE_DEPTH = LINE_BYTES / WEIGHT_BYTES;
  static_assert(DEPTH <= CHUNK || CHUNK % PAGE_DEPTH == 0);
  const u32* input = worker.desk.input.pairs[min(lane() / 4, BATCH - 1)];
  Affine next(stage, blockIdx.x);
#pragma unroll 1
  for (int tile = blockIdx.x; tile < Stage::TILES; tile += BLOCKS) {
    const Affine affine = next;
    next = Affine(stage, tile + BLOCKS);
    float sums[2][4] = {};
#pragma unroll 1
    for (int start = 0; start < DEPTH; start += CHUNK) {
      if (DEPTH > CHUNK || tile == blockIdx.x) gather<NORMED>(worker, vectors, start, norm);
#pragma unroll 1
      for (int done = 0; done < min(DEPTH - start, CHUNK); done += PAGE_DEPTH)
        multiply_page<DEPTH % PAGE_DEPTH != 0>(worker, input + done / 2, (DEPTH - start - done) * WEIGHT_BYTES, sums);
    }
    auto& shared = worker.desk.sums[worker.tiles_done++ % 2];
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (const int vector = lane() % 4 * 2 + i % 2; vector < BATCH)
        shared[own_warp()][vector][lane() / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
    sync_workers();
    if (finishes()) {
      float2 total = {};
      for (const auto& part : shared)
        total.x += part[own_vector()][2 * own_pair()], total.y += part[own_vector()][2 * own_pair() + 1];
      finish(tile, float2{affine(0, total.x), affine(1, total.y)});
    }
  }
}
