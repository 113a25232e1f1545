// The sums of A's rows. In the GEMM for a weight's gradient they are the bias's gradient, and A is in shared memory
// anyway. The tiles of the first column compute them, while the tensor cores work on the previous step.
#pragma once

#include "mma.cuh"
#include "params.cuh"

struct RowSums {
  bool wanted;
  float totals[4] = {};  // a thread's share of two rows in each block

  DEVICE RowSums(const TermParams& term, const WorkUnit& unit) : wanted(ROW_SUMS && term.row_sums && unit.col == 0) {}

  // Adds one K step. In each block of 64 rows, a warp takes the same 16 that its accumulators hold.
  DEVICE void add(u32 a) {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < 4 * M_BLOCKS; i++) {
      const int block = i / 4, own = warp_index() % 4, k_slice = i % 4;
      const int smem_row = 16 * (A_TRANSPOSED ? k_slice : own) + lane() % 16;
      const int chunk = 2 * (A_TRANSPOSED ? own : k_slice) + lane() / 16;
      const MmaFragment fragment =
          ldmatrix_x4<A_TRANSPOSED>(a + (64 * block + smem_row) * 128 + (chunk ^ lane() % 8) * 16);
      totals[2 * block] += pair_sum(fragment.x) + pair_sum(A_TRANSPOSED ? fragment.y : fragment.z);
      totals[2 * block + 1] += pair_sum(A_TRANSPOSED ? fragment.z : fragment.y) + pair_sum(fragment.w);
    }
  }

  DEVICE void store(const TermParams& term, int first_row) {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < 2 * M_BLOCKS; i++) {
      totals[i] = quad_sum(totals[i]);
      const int row = first_row + i / 2 * 64 + i % 2 * 8 + lane() / 4;
      if (lane() % 4 == 0 && row < term.rows) term.row_sums[row] = Half::pack(totals[i], 0);
    }
  }

  static DEVICE float pair_sum(u32 pair) { return Half::unpack(pair, 0) + Half::unpack(pair, 1); }
};
