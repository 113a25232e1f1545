// The sums of a's rows. Beside a weight's gradient they are the bias's, and a is in shared memory anyway. The tiles of
// the first column make them, while the tensor cores work on the step before.
#pragma once

#include "mma.cuh"
#include "problem.cuh"

struct RowSums {
  bool wanted;
  float totals[4] = {};  // a thread's share of two rows in each block

  DEVICE RowSums(const Term& term, const Unit& unit) : wanted(ROW_SUMS && term.row_sums && unit.col == 0) {}

  // One step of the warpgroup's rows, of which a warp takes the 16 in each block that its products have.
  DEVICE void add(u32 a) {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; i++) {
      const int block = i / 4, own = own_warp() % 4, quarter = i % 4;
      const int line = 16 * (A_TRANSPOSED ? quarter : own) + lane() % 16;
      const int chunk = 2 * (A_TRANSPOSED ? own : quarter) + lane() / 16;
      const Square square = load_square<A_TRANSPOSED>(a + (64 * block + line) * 128 + (chunk ^ lane() % 8) * 16);
      totals[2 * block] += both(square.x) + both(A_TRANSPOSED ? square.y : square.z);
      totals[2 * block + 1] += both(A_TRANSPOSED ? square.z : square.y) + both(square.w);
    }
  }

  DEVICE void store(const Term& term, int first_row) {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; i++) {
      for (int apart = 1; apart <= 2; apart++) totals[i] += __shfl_xor_sync(~0u, totals[i], apart);
      const int row = first_row + i / 2 * 64 + i % 2 * 8 + lane() / 4;
      if (lane() % 4 == 0 && row < term.rows) term.row_sums[row] = Half::pack(totals[i], 0);
    }
  }

  static DEVICE float both(u32 pair) { return Half::unpack(pair, 0) + Half::unpack(pair, 1); }
};
