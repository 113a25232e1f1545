// The kernel's arguments, and each stage's. build.py writes "settings.cuh", with the sizes, for each build.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"

using u8 = unsigned char;
using u16 = unsigned short;

constexpr int CONSUMER_WARPS = 8, CONSUMER_THREADS = 32 * CONSUMER_WARPS, MAX_COLUMNS = 16;
// A build that verifies a draft has consecutive tokens of one row in its columns.
constexpr int ROWS = IS_DRAFT ? 1 : COLUMNS;
// Other GPUs copy with cp.async. Later ones have TMA too, but this is the path that has run in their shared memory.
constexpr bool USES_TMA = __CUDA_ARCH__ == 900;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr __device__ int const_min(int a, int b) { return a < b ? a : b; }
constexpr __device__ int const_max(int a, int b) { return a < b ? b : a; }
constexpr __device__ int ceil_power_of_two(int a) { return a <= 1 ? 1 : 2 * ceil_power_of_two(ceil_div(a, 2)); }

// engine.py packs this as `_DECODE_ARGS`.
struct DecodeArgs {
  u16* logits;
  const uint4* table;        // each stage's kind and parameters
  const long long* tokens;   // of each column
  const int* running;        // of each column, or null
  const float* codebook;     // the 16 values of the 4-bit weights
  const float* scale_table;  // the 256 values of nested scales
  const u64* seed;           // of the adapters' dropout
  char* activations;
  uint4* stale;         // the step before's activations, which the next step will use
  volatile int* fault;  // in pinned host memory
  int stale_count, columns;
  int rows[MAX_COLUMNS];
  int lengths[MAX_COLUMNS];    // of each column's row, before its token
  int positions[MAX_COLUMNS];  // for ropes and tables of positions
};

enum class Type { bf16, f16, f32, i8, u8, e8m0 };

// Where a run-time parameter lies in its stage's entry of the table, and the type that it points to.
struct Param {
  int index = 0;  // 0 if the stage has none, since that word holds its kind
  Type type = Type::f32;

  constexpr explicit __device__ operator bool() const { return index; }
};

struct Params {
  const u32* words;

  DEVICE int integer(Param param) const { return words[param.index]; }
  DEVICE float real(Param param) const { return __uint_as_float(words[param.index]); }

  template <typename T>
  DEVICE T* pointer(Param param) const {
    T* result = reinterpret_cast<T*>(u64(words[param.index + 1]) << 32 | words[param.index]);
    __builtin_assume(__isGlobal(result));
    return result;
  }
};

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMER_THREADS) : "memory"); }
DEVICE float2 unpack(u32 pair) { return {Half::unpack(pair, 0), Half::unpack(pair, 1)}; }
DEVICE u32& word_of(uint4& vector, int index) { return (&vector.x)[index]; }

// The static schedule, which producers and consumers both follow: tile t of a stage belongs to block `first_block` + t.
DEVICE int first_tile(int first_block) {
  return blockIdx.x - first_block + (int(blockIdx.x) < first_block ? BLOCKS : 0);
}
