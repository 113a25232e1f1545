// A matrix's description, and the scales and zero points of a quantised one, which do not go through the ring.
#pragma once

#include "stages/formats.cuh"

struct MatrixConfig {
  Format format;
  int k, rows_each = 0;  // the rows of one expert's whole matrix, where addresses need them
  int row_step = 1;
  int up_shift = 0;  // with an up projection, how far its parameters lie after the gate's
  Param values, first_row, bias;
  int block = 0, block_rows = 1, scale_pitch = 0;
  Param scales, zero_points, scale_codes, scale_offset;
  int rank = 0;
  Param lora_b, low_rank;
};

// The scale and the zero point of one row's group.
template <MatrixConfig M>
struct GroupScale {
  int index;
  ElementCursor<M.scales> scale;
  ElementCursor<M.scale_codes> code;
  ElementCursor<M.zero_points> zero;

  static DEVICE int index_of(int row, int k) {
    return row / M.block_rows * M.scale_pitch + u32(min(k, M.k - 1)) / const_max(M.block, 1);
  }
  static DEVICE int outer(int index) { return M.scale_codes ? u32(index) / 256 : index; }

  static DEVICE void prefetch(Params params, int index) {
    Element<M.scales>::prefetch(params, outer(index));
    Element<M.scale_codes>::prefetch(params, index);
    Element<M.zero_points>::prefetch(params, index);
  }

  DEVICE void load(Params params, int first) {
    index = first;
    scale.load(params, outer(index)), code.load(params, index), zero.load(params, index);
  }

  DEVICE void move_to(int next) {
    scale.move_by(outer(next) - outer(index)), code.move_by(next - index), zero.move_by(next - index);
    index = next;
  }
};

// The scales of a warp's part of one slot. The four lanes of a row hold its groups between them.
template <MatrixConfig M, int WARP_K, int GROUPS>
struct SlotScales {
  static constexpr int COUNT = 2 * ceil_div(GROUPS, 4);
  GroupScale<M> groups[COUNT];  // the lane's two rows alternate
  Element<M.scale_offset> offset;

  static DEVICE int index_of(int i, int2 rows, int k) {
    const int group = warp_index() * GROUPS + (i / 2 * 4 + lane() % 4) % GROUPS;
    return GroupScale<M>::index_of(i % 2 ? rows.y : rows.x, k + group * (WARP_K / GROUPS));
  }

  // Loads those of the rows' first slot.
  DEVICE SlotScales(Params params, int2 rows) : offset(Element<M.scale_offset>::load(params, 0)) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) groups[i].load(params, index_of(i, rows, 0));
  }

  DEVICE void move_to(int2 rows, int k) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) groups[i].move_to(index_of(i, rows, k));
  }

  DEVICE float zero(int i) const { return groups[i].zero.element.value(); }

  DEVICE float scale(const Block& block, int i) const {
    const float outer = groups[i].scale.element.value();
    return M.scale_codes ? outer * block.smem.scale_table[groups[i].code.element.bits] + offset.value() : outer;
  }
};
