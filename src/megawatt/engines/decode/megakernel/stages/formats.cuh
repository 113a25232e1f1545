// Turns 16 rows by 32 bytes of weights, as ldmatrix gives them, into MMAs. Quantised weights are widened in registers.
#pragma once

#include "consumer.cuh"

enum class Format { dense, transposed, int8, fp8, codebook };

constexpr __device__ int bits_of(Format format) {
  return format == Format::codebook ? 4 : format == Format::int8 || format == Format::fp8 ? 8 : 16;
}

// The columns are the N of an m16n8k16 MMA, so eight cost the same as one.
constexpr int COLUMN_TILES = ceil_div(COLUMNS, 8);

// Lane l holds rows l / 4 and l / 4 + 8, of columns 2 * (l % 4) and the next in each tile of 8.
struct Accumulator {
  float values[COLUMN_TILES][4] = {};

  static DEVICE int column(int tile, int i) { return 8 * tile + lane() % 4 * 2 + i % 2; }

  // Calls `visit(value, tile, i)`. Its row is the lane's second if i / 2.
  template <typename Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * COLUMN_TILES; i++) visit(values[i / 4][i % 4], i / 4, i % 4);
  }
};

// For each tile of 8 columns, where this lane reads its column's input.
struct InputPointers {
  const u32* words[COLUMN_TILES];

  static DEVICE int column(int tile) { return min(8 * tile + lane() / 4, COLUMNS - 1); }

  // `offset(column)` is in elements.
  template <typename Offset>
  DEVICE InputPointers(const Block& block, Offset offset) {
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; tile++)
      words[tile] = block.smem.input[column(tile)] + offset(column(tile)) / 2;
  }
};

// Returns `bits & mask | other` in one instruction, where the compiler would use two.
DEVICE u32 and_or(u32 bits, u32 mask, u32 other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(other));
  return bits;
}

// Converts bytes 0 and 2, or with `odd` bytes 1 and 3, with no conversion instruction.
template <Format F>
DEVICE u32 widen_bytes(u32 four, bool odd) {
  if constexpr (F == Format::int8) {
    // The low seven bits fill the mantissa of a power of two, from which that power plus the sign's weight is taken.
    four >>= 8 * odd;
    return Half::sub(and_or(four, 0x007f007f, Half::MAGIC_BIAS), and_or(four, 0x00800080, Half::MAGIC_BIAS));
  } else {
    // e4m3's fields go to their places, and a product with a power of two corrects the exponent's bias.
    constexpr bool IS_BF16 = Half::MAGIC_BIAS == BF16::MAGIC_BIAS;
    four <<= 8 * !odd;
    const u32 moved = and_or(four, 0x80008000, (four & 0x7f007f00) >> (IS_BF16 ? 4 : 1));
    return Half::mul(moved, IS_BF16 ? 0x7b807b80 : 0x5c005c00);
  }
}

// A dot product of bytes picks the index, scales it and adds the base, in one instruction.
DEVICE u32 look_up(const Block& block, u32 four, int byte) {
  u32 pair;
  asm("{ .reg .b32 address; dp4a.u32.u32 address, %1, %2, %3; ld.shared.u32 %0, [address]; }"
      : "=r"(pair) : "r"(four), "r"(4u * LOOKUP_COPIES << 8 * byte),
        "r"(shared_address(block.smem.lookup + lane() % LOOKUP_COPIES)));
  return pair;
}

// A step is the weights that certainly share a scale: 16 of a row in 16 bits, and else 32.
constexpr __device__ int step_width(Format format) { return bits_of(format) == 16 ? 16 : 32; }

// Multiplies step `half` of the fragment by the input from `word` on. `sums`, if WITH_SUMS, gets the input's plain sum.
template <Format F, bool WITH_SUMS, int USED_COLUMNS>
DEVICE void multiply_step(const Block& block, MmaFragment a, int half, const InputPointers& input, int word,
                          bool is_valid, Accumulator& acc, Accumulator& sums) {
  constexpr int MMAS = step_width(F) / 16;
  MmaFragment wide[MMAS];
#pragma unroll
  for (int i = 0; i < MMAS; i++) {
    if constexpr (F == Format::codebook) {
      const u32 upper = half ? a.z : a.x, lower = half ? a.w : a.y;
      wide[i] = {look_up(block, upper, 2 * i), look_up(block, lower, 2 * i),
                 look_up(block, upper, 2 * i + 1), look_up(block, lower, 2 * i + 1)};
    } else if constexpr (bits_of(F) == 8) {
      wide[i] = {widen_bytes<F>(a.x, i), widen_bytes<F>(a.y, i), widen_bytes<F>(a.z, i), widen_bytes<F>(a.w, i)};
    } else {
      wide[i] = F == Format::transposed ? MmaFragment{a.x, a.z, a.y, a.w} : a;
    }
  }
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; tile++) {
    // The input is read in whatever order the lane holds the weights.
    const u32* x = input.words[tile] + word;
    uint4 b = {};
    if constexpr (F == Format::codebook) {
      // Each quarter of a warp that reads 16 bytes takes a cycle from the lookups, even if it reads what the others do.
      if (USED_COLUMNS >= 8 || lane() < 4 * USED_COLUMNS) b = reinterpret_cast<const uint4*>(x)[lane() % 4];
    } else if constexpr (bits_of(F) == 8) {
      const uint2* quads = reinterpret_cast<const uint2*>(x) + lane() % 4;
      const uint2 low = quads[0], high = quads[4];
      b = {__byte_perm(low.x, low.y, 0x5410), __byte_perm(high.x, high.y, 0x5410),
           __byte_perm(low.x, low.y, 0x7632), __byte_perm(high.x, high.y, 0x7632)};
    } else {
      b = {x[lane() % 4], x[lane() % 4 + 4]};
    }
    if (!is_valid) b = {};
#pragma unroll
    for (int i = 0; i < MMAS; i++) {
      // [16 rows, 16] @ [16, 8 columns] -> [16 rows, 8 columns]
      mma<Half>(acc.values[tile], wide[i], word_of(b, 2 * i), word_of(b, 2 * i + 1));
      const u32 ones = Half::pack(1, 1);
      if (WITH_SUMS) mma<Half>(sums.values[tile], {ones, ones, ones, ones}, word_of(b, 2 * i), word_of(b, 2 * i + 1));
    }
  }
}
