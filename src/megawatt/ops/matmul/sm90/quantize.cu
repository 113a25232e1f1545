// From 16 bits to FP8 in both layouts, after an epilogue. A block owns a square of 128, which waits in shared memory.
//
// The epilogue's results replace its sources there. Each layout then reads them so that eight lanes hold 128 values
// of the product's depth: three shuffles find their scale, and they are stored as one line of memory.
#include "numbers.cuh"
#include "settings.cuh"

constexpr int SIDE = 128, THREADS = 256;

// For each layout, the rows that share a scale, or 0 if it is not wanted.
struct Want {
  int straight, turned, sums;
};

struct Operand {
  char* values;
  long long stride;
  float* scales;
  long long stride_scales;
};

struct Job {
  struct {
    const unsigned short* values;
    long long stride;
  } sources[3];
  struct {
    Operand straight, turned;
    float* sums;
  } targets[3];
  const u64* seed;
  float dropout;
  int height, width;
};

struct alignas(16) Chunk {
  u32 pairs[4];

  DEVICE float operator[](int element) const { return Half::unpack(pairs[element / 2], element % 2); }
};

// The swizzle puts one column of rows 16 apart in different banks.
struct Square {
  Chunk chunks[SIDE][SIDE / 8];

  DEVICE Chunk& at(int row, int chunk) { return chunks[row][chunk ^ row / 16]; }
};

DEVICE float size_of(u32 pair, int half) { return fabsf(Half::unpack(pair, half)); }
DEVICE float size_of(u32 pair) { return fmaxf(size_of(pair, 0), size_of(pair, 1)); }

template <int COUNT>
DEVICE u32 largest_in_eight_lanes(const u32 (&pairs)[COUNT]) {
  u32 largest = pairs[0];
#pragma unroll
  for (int i = 1; i < COUNT; i++) largest = Half::larger(largest, pairs[i]);
  for (int apart = 1; apart < 8; apart *= 2) largest = Half::larger(largest, __shfl_xor_sync(~0u, largest, apart));
  return largest;
}

DEVICE u32 to_fp8(const float* four, float factor) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bytes) : "f"(four[0] * factor), "f"(four[1] * factor), "f"(four[2] * factor), "f"(four[3] * factor));
  return bytes;
}

// This lane's 16 values of row `outer`, of an operand of `rows` by `depth`. The line begins at `start`.
DEVICE void store_line(
    const Operand& to, int sharing, const float* values, float largest, int outer, int start, int rows, int depth) {
  const float scale = fmaxf(largest * (1.f / 448), 1e-30f), factor = reciprocal(scale);
  const int own = start + lane() % 8 * 16;
  if (lane() % 8 == 0 && outer % sharing == 0) to.scales[start / SIDE * to.stride_scales + outer / sharing] = scale;
  const uint4 bytes = {
      to_fp8(values, factor), to_fp8(values + 4, factor), to_fp8(values + 8, factor), to_fp8(values + 12, factor)};
  if (outer < rows && own < depth) *reinterpret_cast<uint4*>(to.values + outer * to.stride + own) = bytes;
}

// In place. kernel/epilogues.py says what each kind computes.
DEVICE void finish(Chunk* chunks, Dropout dropout, const u32* col_keys) {
  float results[3][8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const auto [value, slope] = activate<ACTIVATION>(chunks[BACKWARD][i]);
    const float other = GATED ? chunks[BACKWARD + 1][i] : DROPOUT ? dropout.factor(col_keys[i]) : 1;
    results[BACKWARD ? 1 + GATED : 0][i] = value * other;
    if (BACKWARD) results[0][i] = chunks[0][i] * other * slope;
    if (BACKWARD && GATED) results[1][i] = chunks[0][i] * value;
  }
#pragma unroll
  for (int i = 0; i < 4 * RESULTS; i++)
    chunks[i / 4].pairs[i % 4] = Half::pack(results[i / 4][i % 4 * 2], results[i / 4][i % 4 * 2 + 1]);
}

// Leaves the results in `squares`, and each warp's greatest size of each in `peaks`.
DEVICE void fill(const Job& job, int top, int left, Square* squares, float (*peaks)[THREADS / 32]) {
  const int chunk = threadIdx.x % 16, col = left + 8 * chunk;
#pragma unroll
  for (int lap = 0; lap < 8; lap++) {
    const int row = 16 * lap + threadIdx.x / 16;
    const bool inside = top + row < job.height && col < job.width;
#pragma unroll
    for (int i = 0; i < SOURCES; i++)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(shared_address(&squares[i].at(row, chunk))),
                     "l"(job.sources[i].values + (inside ? (top + row) * job.sources[i].stride + col : 0)),
                     "r"(inside ? 16 : 0) : "memory");
  }
  const u64 seed = DROPOUT ? *job.seed : 0;
  u32 col_keys[8], largest[RESULTS] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) col_keys[i] = Dropout::of(seed, 0, job.dropout).col_key(col + i);
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread goes on with the chunks that it asked for
#pragma unroll 2
  for (int row = threadIdx.x / 16; row < SIDE; row += 16) {
    Chunk chunks[3];
#pragma unroll
    for (int i = 0; i < SOURCES; i++) chunks[i] = squares[i].at(row, chunk);
    if constexpr (!PLAIN) finish(chunks, Dropout::of(seed, top + row, job.dropout), col_keys);
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      if constexpr (!PLAIN) squares[i].at(row, chunk) = chunks[i];
      for (u32 pair : chunks[i].pairs) largest[i] = Half::larger(largest[i], pair);
    }
  }
  constexpr Want wants[] = {WANTS};
#pragma unroll
  for (int i = 0; i < RESULTS; i++)
    if (wants[i].straight > 1 || wants[i].turned > 1)  // sizes are ordered as their bits are
      peaks[i][threadIdx.x / 32] = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(size_of(largest[i]))));
}

DEVICE void store_straight(
    const Job& job, const Operand& to, int sharing, Square& from, float peak, int top, int left) {
#pragma unroll 2
  for (int row = threadIdx.x / 8; row < SIDE; row += THREADS / 8) {
    const Chunk chunks[] = {from.at(row, lane() % 8 * 2), from.at(row, lane() % 8 * 2 + 1)};
    u32 pairs[8];
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) pairs[i / 2] = chunks[i / 8].pairs[i / 2 % 4], values[i] = chunks[i / 8][i % 8];
    const float largest = sharing > 1 ? peak : size_of(largest_in_eight_lanes(pairs));
    store_line(to, sharing, values, largest, top + row, left, job.height, job.width);
  }
}

// A lane takes 16 rows of two columns. It also sums them.
DEVICE void store_turned(const Job& job, int result, Want want, Square& from, float peak, int top, int left) {
#pragma unroll
  for (int lap = 0; lap < 2; lap++) {
    const int pair = lap * THREADS / 8 + threadIdx.x / 8;
    u32 pairs[16];
#pragma unroll
    for (int i = 0; i < 16; i++) pairs[i] = from.at(lane() % 8 * 16 + i, pair / 4).pairs[pair % 4];
    const u32 largest = want.turned == 1 ? largest_in_eight_lanes(pairs) : 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int col = left + 2 * pair + half;
      float values[16], sum = 0;
#pragma unroll
      for (int i = 0; i < 16; i++) sum += values[i] = Half::unpack(pairs[i], half);
      const float size = want.turned > 1 ? peak : size_of(largest, half);
      if (want.turned)
        store_line(job.targets[result].turned, want.turned, values, size, col, top, job.width, job.height);
      if (want.sums) {
        for (int apart = 1; apart < 8; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
        if (lane() % 8 == 0 && col < job.width)
          job.targets[result].sums[(long long)(top / SIDE) * job.width + col] = sum;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
fp8_quantize_sm90_kernel(const __grid_constant__ Job job) {
  extern __shared__ Square squares[];
  __shared__ float peaks[RESULTS][THREADS / 32];
  const u32 across = (job.width + SIDE - 1) / SIDE;
  const int top = blockIdx.x / across * SIDE, left = blockIdx.x % across * SIDE;
  fill(job, top, left, squares, peaks);
  __syncthreads();
  constexpr Want wants[] = {WANTS};
#pragma unroll
  for (int i = 0; i < RESULTS; i++) {
    float peak = 0;
    for (float each : peaks[i]) peak = fmaxf(peak, each);
    if (wants[i].straight) store_straight(job, job.targets[i].straight, wants[i].straight, squares[i], peak, top, left);
    if (wants[i].turned || wants[i].sums) store_turned(job, i, wants[i], squares[i], peak, top, left);
  }
}
