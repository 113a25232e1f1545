// How an epilogue reads and writes. Each warp moves slabs of 16 rows through buffers of its own, and so waits for no
// other warp.
#pragma once

#include "problem.cuh"

constexpr int SLAB_BYTES = 16 * 64, SLAB_COLS = 32;
constexpr int SLABS_ACROSS = TILE_COLS / SLAB_COLS, SLABS = BLOCKS * SLABS_ACROSS;

// A thread's 16 elements of a slab lie as wgmma leaves them.
DEVICE int row_of(int element) { return lane() / 4 + element / 2 % 2 * 8; }
DEVICE int col_of(int element) { return element / 4 * 8 + lane() % 4 * 2 + element % 2; }

struct Slab {
  u32 pairs[8];

  DEVICE float operator[](int element) const { return Half::unpack(pairs[element / 2], element % 2); }

  static DEVICE Slab of(const float* values) {
    Slab slab;
#pragma unroll
    for (int i = 0; i < 8; i++) slab.pairs[i] = Half::pack(values[2 * i], values[2 * i + 1]);
    return slab;
  }
};

// Of the 16-byte chunk of a row, under TMA's 64-byte swizzle.
DEVICE u32 swizzled(int row, int chunk) { return row * 64 + (chunk ^ (row / 2 % 4)) * 16; }

class Slabs {
  static constexpr int FETCHES = INPUTS ? READ_SLABS / INPUTS : 1;
  const Problem& problem;
  u32 buffers;  // WRITE_SLABS, then READ_SLABS
  Barrier ready;
  Turn<FETCHES> fetching, reading;
  Turn<WRITE_SLABS> writing;

 public:
  static constexpr int BYTES = (WRITE_SLABS + READ_SLABS) * SLAB_BYTES, BARRIERS = FETCHES;
  int output, batch, row, col;  // of this warp's first slab

  DEVICE Slabs(const Problem& problem, u32 buffers, Barrier ready) : problem(problem), buffers(buffers), ready(ready) {}

  DEVICE Place place(int slab) const {
    return {col + slab % SLABS_ACROSS * SLAB_COLS, row + slab / SLABS_ACROSS * 64, batch};
  }

  // Asks for the first inputs. Each later one is asked for by `refill`.
  DEVICE void open() {
#pragma unroll
    for (int slab = 0; slab < FETCHES; slab++) fetch(slab);
  }

  DEVICE void read(Slab* inputs) {
    if constexpr (INPUTS > 0) {
      ready[reading.slot].wait(reading.phase);
#pragma unroll
      for (int i = 0; i < 2 * INPUTS; i++) {
        u32* to = inputs[i / 2].pairs + i % 2 * 4;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(input_buffer(reading.slot, i / 2) + fragment(i % 2)) : "memory");
      }
      reading.next();
    }
  }

  // After a slab's last write, by which time every lane has used its inputs.
  DEVICE void refill(int slab) { fetch(slab + FETCHES); }

  DEVICE void write(int index, int slab, const Slab& values) {
    u32 buffer = claim();
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32* from = values.pairs + 4 * half;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(buffer + fragment(half)) : "memory");
    }
    if (LOOSE && index == 0) scatter(buffer, place(slab));
    else send(index, buffer, place(slab));
  }

  // In fp32 a buffer holds half a slab.
  DEVICE void write_wide(int slab, const float* values) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 buffer = claim();
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        u32 address = buffer + swizzled(row_of(i), col_of(i) / 4) + col_of(i) % 4 * 4;
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
                     ::"r"(address), "f"(values[8 * half + i]), "f"(values[8 * half + i + 1]) : "memory");
      }
      Place at = place(slab);
      send(0, buffer, {at.inner + 16 * half, at.outer, at.batch});
    }
  }

  DEVICE void close() {
    if (elected()) wait_for_stores<0>();
  }

 private:
  static DEVICE u32 fragment(int half) { return swizzled(lane() % 16, 2 * half + lane() / 16); }
  DEVICE u32 input_buffer(int slot, int index) { return buffers + (WRITE_SLABS + slot * INPUTS + index) * SLAB_BYTES; }

  DEVICE void fetch(int slab) {
    if (INPUTS == 0 || slab >= SLABS) return;
    if (elected()) {
      ready[fetching.slot].expect(INPUTS * SLAB_BYTES);
#pragma unroll
      for (int i = 0; i < INPUTS; i++)
        problem.inputs[i].load(input_buffer(fetching.slot, i), ready[fetching.slot], place(slab));
    }
    fetching.next();
  }

  DEVICE u32 claim() {
    if (elected()) wait_for_stores<LOOSE ? 0 : WRITE_SLABS - 1>();
    __syncwarp();
    u32 buffer = buffers + writing.slot * SLAB_BYTES;
    writing.next();
    return buffer;
  }

  DEVICE void send(int index, u32 buffer, Place at) {
    fence_for_tma();
    __syncwarp();
    if (elected()) {
      if constexpr (ACCUMULATE) problem.outputs[output + index].add(buffer, at);
      else problem.outputs[output + index].store(buffer, at);
    }
  }

  // For rows that are not 16-byte aligned. A lane takes a column, so that each store is one run of memory.
  DEVICE void scatter(u32 buffer, Place at) {
    const Term& term = problem.terms[output];
    char* to = term.loose + at.batch * term.stride_batch + at.outer * term.stride_row + 2ll * (at.inner + lane());
    int rows = at.inner + lane() < term.cols ? term.rows - at.outer : 0;
    unsigned short bits[16];
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 16; r++)
      asm volatile("ld.shared.u16 %0, [%1];" : "=h"(bits[r]) : "r"(buffer + swizzled(r, lane() / 8) + lane() % 8 * 2));
#pragma unroll
    for (int r = 0; r < 16; r++, to += term.stride_row)
      asm volatile("{ .reg .pred inside; setp.lt.s32 inside, %2, %3; @inside st.global.u16 [%0], %1; }"
                   ::"l"(to), "h"(bits[r]), "r"(r), "r"(rows));
  }
};
