// The matrix product on Hopper: one persistent block to a multiprocessor.
//
// One thread streams a and b through a ring of stages. The blocks of a cluster work on the same columns, and each
// fetches half of b for both. Two warpgroups keep the sums in registers. They either share a tile, or play ping-pong:
// each has a tile of its own, and runs its epilogue while the other has the tensor cores.
#include "epilogues.cuh"
#include "pdl.cuh"
#include "row_sums.cuh"
#include "wgmma.cuh"

constexpr int A_BYTES = TILE_ROWS * 128, SCALE_BYTES = FP8 ? 4 * TILE_ROWS + 16 : 0;
using Sums = float[BLOCKS][COLS / 2];

struct Ring {
  u32 stages, scales;
  Barrier ready, empty;

  DEVICE u32 a(int slot) const { return stages + slot * STAGE_BYTES; }
  DEVICE u32 b(int slot) const { return a(slot) + A_BYTES; }
  DEVICE u32 a_scales(int slot) const { return scales + slot * SCALE_BYTES; }
  DEVICE u32 b_scales(int slot) const { return a_scales(slot) + 4 * TILE_ROWS; }

  // A finished wgmma has been through all four warps, so one thread speaks for them, to each block that fills the slot.
  DEVICE void release(int slot) const {
    if (threadIdx.x % 128 < CLUSTER) CLUSTER == 1 ? empty[slot].arrive() : empty[slot].arrive_in(threadIdx.x % 128);
  }
};

DEVICE void load_step(const Problem& problem, const Unit& unit, Cursor at, const Ring& ring, int slot) {
  const Term& term = problem.terms[at.term];
  const Barrier ready = ring.ready[slot];
  const int depth = at.step * STEP_DEPTH, a_batch = unit.batch * term.a_batched;
  ready.expect(STAGE_BYTES + SCALE_BYTES);
  if constexpr (FP8) {
    const long long step = at.step;
    load_run(ring.a_scales(slot), ready, term.a_scales + step * term.stride_a_scales + unit.row, 4 * TILE_ROWS);
    load_run(ring.b_scales(slot), ready, term.b_scales + step * term.stride_b_scales + unit.col / 512 * 4, 16);
  }
#pragma unroll
  for (int row = 0; row < TILE_ROWS; row += A_TRANSPOSED ? 64 : TILE_ROWS) {
    Place place = A_TRANSPOSED ? Place{unit.row + row, depth, a_batch} : Place{depth, unit.row, a_batch};
    problem.a[at.term].load(ring.a(slot) + row * 128, ready, place);
  }
#pragma unroll
  for (int piece = 0; piece < 2 / CLUSTER; piece++) {
    // Halves of the columns, or of the depth where the columns run along memory.
    const int half = CLUSTER == 1 ? piece : blockIdx.x % 2, source = PAIRED ? half : at.term;
    const int batch = unit.batch * problem.terms[source].b_batched;
#pragma unroll
    for (int col = 0; col < COLS; col += B_TRANSPOSED ? 64 : COLS) {
      Place place = B_TRANSPOSED ? Place{unit.col + col, depth + 32 * half, batch}
                                 : Place{depth, unit.col + (PAIRED ? 0 : half * COLS / 2), batch};
      u32 buffer = ring.b(slot) + (B_TRANSPOSED ? col + 32 * half : half * COLS / 2) * 128;
      if constexpr (CLUSTER == 1) problem.b[source].load(buffer, ready, place);
      else problem.b[source].multicast<CLUSTER>(buffer, ready, place);
    }
  }
}

DEVICE void load(const Problem& problem, const Ring& ring) {
  Turn<STAGES> turn;
  for (int index = blockIdx.x / CLUSTER; index < problem.units; index += gridDim.x / CLUSTER) {
    const Unit unit = locate(problem, index);
    Cursor at(problem, unit);
    for (int step = 0; step < unit.steps; step++, at.next(problem), turn.next()) {
      ring.empty[turn.slot].wait(turn.phase ^ 1);
      load_step(problem, unit, at, ring, turn.slot);
    }
  }
  // The block must outlive the other's last arrivals at its barriers.
  if constexpr (CLUSTER > 1)
    for (int slot = 0; slot < STAGES; slot++, turn.next()) ring.empty[turn.slot].wait(turn.phase ^ 1);
}

// The sums start from the bias, which so costs the epilogue nothing.
DEVICE void start_sums(const Problem& problem, const Unit& unit, Sums& sums) {
#pragma unroll
  for (int first = 0; first < COLS; first += 32) {
    const Term& term = problem.terms[PAIRED ? first / TILE_COLS : unit.output];
    const int col = unit.col + first % TILE_COLS + lane();
    const float own = BIASED && term.bias && unit.split == 0 && col < term.cols ? Half::unpack(term.bias[col], 0) : 0;
    EACH_ELEMENT(i) {
      float bias = !BIASED ? 0 : i & 2 ? sums[0][first / 2 + i - 2] : __shfl_sync(~0u, own, col_of(i));
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) sums[block][first / 2 + i] = bias;
    }
  }
}

// `after_last` runs once the last product has been issued.
template <typename Callback>
DEVICE void multiply(const Unit& unit, const Ring& ring, Turn<STAGES>& turn, int row, Sums& sums, RowSums& row_sums,
                     Callback after_last) {
  int previous;
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) pin(sums[block]);
#pragma unroll 1
  for (int step = 0; step < unit.steps; step++, previous = turn.slot, turn.next()) {
    const Operand<A_TRANSPOSED> a = {ring.a(turn.slot) + row * 128};
    const Operand<B_TRANSPOSED> b = {ring.b(turn.slot)};
    ring.ready[turn.slot].wait(turn.phase);
    row_sums.add(a.address);  // before the product, whose end frees the slot
    open_products();
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++)
#pragma unroll
      for (int block = 0; block < BLOCKS; block++)
        wgmma(sums[block], a.descriptor(64 * block, quarter), b.descriptor(0, quarter), true);
    commit_products();
    wait_for_products<1>();
    if (step > 0) ring.release(previous);
  }
  after_last();
  wait_for_products<0>();
  ring.release(previous);
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) pin(sums[block]);
}

// In FP8 each step has scales of its own, and the tensor cores keep too few bits of a long sum. So a step's product
// is made apart, 64 by 128 at a time, and added here while the other warpgroup's runs.
DEVICE void multiply_scaled(const Unit& unit, const Ring& ring, Turn<STAGES>& turn, int row, Sums& sums) {
  static_assert(!FP8 || (COLS % 128 == 0 && !PINGPONG && !PAIRED));
  constexpr int PIECES = (COLS + 127) / 128;
  const int own_row = row + warp() % 4 * 16 + row_of(0);
#pragma unroll 1
  for (int step = 0; step < unit.steps; step++, turn.next()) {
    const Operand<false> a = {ring.a(turn.slot) + row * 128}, b = {ring.b(turn.slot)};
    ring.ready[turn.slot].wait(turn.phase);
    float scales[BLOCKS * PIECES][2];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS * PIECES; i++)
      scales[i / 2][i % 2] = load_shared(ring.a_scales(turn.slot) + 4 * (own_row + i / 2 / PIECES * 64 + i % 2 * 8)) *
                             load_shared(ring.b_scales(turn.slot) + 4 * (unit.col / 128 % 4 + i / 2 % PIECES));
#pragma unroll
    for (int part = 0; part < BLOCKS * PIECES; part++) {
      const int block = part / PIECES, piece = part % PIECES;
      float product[64];
      open_products();
#pragma unroll
      for (int quarter = 0; quarter < 4; quarter++)
        wgmma(product, a.descriptor(64 * block, quarter), b.descriptor(128 * piece, quarter), quarter > 0);
      commit_products();
      wait_for_products<0>();
      pin(product);
      if (part == BLOCKS * PIECES - 1) ring.release(turn.slot);
#pragma unroll
      for (int i = 0; i < 64; i++) sums[block][64 * piece + i] += product[i] * scales[part][i / 2 % 2];
    }
  }
}

// Each share of a split tile leaves its sums in memory. The warp that arrives last adds them up, in a fixed order,
// and alone goes on to the epilogue. So nobody waits, and the result repeats bit for bit.
DEVICE bool join_splits(const Problem& problem, const Unit& unit, int row, Sums& sums, RowSums& row_sums) {
  constexpr int QUADS = BLOCKS * COLS / 8 + ROW_SUMS, WARPS = TILE_ROWS / ROWS * 4;
  const int own = (unit.split_tile * CLUSTER + blockIdx.x % CLUSTER) * WARPS + row / ROWS * 4 + warp() % 4;
  float4* partials = problem.partials + own * problem.splits * QUADS * 32 + lane();
  const auto quad = [&](int i) { return i < QUADS - ROW_SUMS ? sums[0] + 4 * i : row_sums.totals; };
#pragma unroll
  for (int i = 0; i < QUADS; i++)
    __stcg(partials + (unit.split * QUADS + i) * 32, {quad(i)[0], quad(i)[1], quad(i)[2], quad(i)[3]});
  __syncwarp();
  int earlier = 0;
  if (lane() == 0)  // publishes this warp's sums, and acquires the others'
    asm volatile("atom.add.acq_rel.gpu.s32 %0, [%1], 1;" : "=r"(earlier) : "l"(problem.arrivals + own) : "memory");
  __syncwarp();
  if (__shfl_sync(~0u, earlier, 0) < problem.splits - 1) return false;
  // The first two terms of a sum commute, so a warp that holds one of them keeps it.
  const int held = unit.split < 2 ? unit.split : -1;
#pragma unroll
  for (int i = 0; i < 4 * QUADS; i++) quad(i / 4)[i % 4] = held < 0 ? 0 : quad(i / 4)[i % 4];
#pragma unroll 1
  for (int split = 0; split < problem.splits; split++, partials += QUADS * 32) {
    if (split == held) continue;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const float4 other = __ldcg(partials + i * 32);
      quad(i)[0] += other.x, quad(i)[1] += other.y, quad(i)[2] += other.z, quad(i)[3] += other.w;
    }
  }
  return true;
}

DEVICE void finish(const Problem& problem, Slabs& slabs, Sums& sums) {
#pragma unroll
  for (int block = 0; block < BLOCKS; block++) {
    EPILOGUE epilogue(problem, slabs.place(block * SLABS_ACROSS));
#pragma unroll
    for (int across = 0; across < SLABS_ACROSS; across++) {
      Slab inputs[2];
      slabs.read(inputs);
      epilogue(slabs, block * SLABS_ACROSS + across, sums[block] + 16 * across, inputs);
      slabs.refill(block * SLABS_ACROSS + across);
    }
    epilogue.close();
  }
}

DEVICE void compute(const Problem& problem, const Ring& ring, Slabs slabs) {
  const int group = warp() / 4, row = PINGPONG ? 0 : group * ROWS, stride = gridDim.x / CLUSTER;
  Turn<STAGES> turn;
  for (int index = blockIdx.x / CLUSTER, lap = 0; index < problem.units; index += stride, lap++) {
    const Unit unit = locate(problem, index);
    if (PINGPONG && lap % 2 != group) {
      turn.skip(unit.steps);
      continue;
    }
    slabs.output = unit.output, slabs.batch = unit.batch;
    slabs.row = unit.row + row + warp() % 4 * 16, slabs.col = unit.col;
    if (unit.split_tile < 0) slabs.open();
    Sums sums;
    start_sums(problem, unit, sums);
    RowSums row_sums(problem.terms[unit.output], unit);
    if (PINGPONG && lap > 0) take_turn(group);  // also keeps this warpgroup from mistaking an earlier phase for its own
    if constexpr (FP8) multiply_scaled(unit, ring, turn, row, sums);
    else multiply(unit, ring, turn, row, sums, row_sums, [&] {
      if (PINGPONG && index + stride < problem.units) pass_turn(group);
    });
    if (unit.split_tile >= 0) {
      if (!join_splits(problem, unit, row, sums, row_sums)) continue;
      slabs.open();
    }
    finish(problem, slabs, sums);
    row_sums.store(problem.terms[unit.output], slabs.row);
  }
  slabs.close();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
gemm_sm90_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char memory[];
  if (problem.only_if && !*problem.only_if) return;
  const u32 stages = shared_address(memory), slabs = stages + STAGES * STAGE_BYTES;
  const u32 scales = slabs + 8 * Slabs::BYTES;
  const Barrier barriers = {scales + STAGES * SCALE_BYTES};
  const Ring ring = {stages, scales, barriers, barriers[STAGES]};
  if (threadIdx.x < 2 * STAGES + 8 * Slabs::BARRIERS)
    barriers[threadIdx.x].init(threadIdx.x / STAGES == 1 ? CLUSTER * TILE_ROWS / ROWS : 1);
  publish_barriers<CLUSTER>();
  release_next_kernel();
  if (warp() < 8) {
    grow_registers<240>();
    const Barrier own = barriers[2 * STAGES + warp() * Slabs::BARRIERS];
    compute(problem, ring, Slabs(problem, slabs + warp() * Slabs::BYTES, own));
  } else {
    shrink_registers<24>();
    if (warp() == 8 && elected()) load(problem, ring);
  }
}
