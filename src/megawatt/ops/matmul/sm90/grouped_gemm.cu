// The Hopper grouped GEMM, after SonicMoE. It has the dense kernel's consumers, and its own scheduler and producer.
//
// The groups are consecutive ranges of rows, whose ends are read on the GPU. If M_GROUPED, each group's rows of A meet
// its own B. If K_GROUPED, the rows are K, and each group has its own output, as a weight's gradient does.
//
// TMA cannot gather, so a whole producer warpgroup copies gathered rows with cp.async, into TMA's swizzled layout. It
// also copies the last K step of a group, whose rows past the end must be zeros. An adapter's term is further K steps,
// from a[1] and b[2]. Blocks form no clusters, which would double the rows that a group's last tile wastes.
//
// An M-grouped GEMM may be in FP8, except for its adapter. The producer's threads then copy the scales too.
#include "main_loop.cuh"

static_assert(CLUSTER == 1 && (!K_GROUPED || (A_TRANSPOSED && B_TRANSPOSED && !FP8)));
constexpr bool COPIES = K_GROUPED || GATHERS_A || FP8;
// A copying producer keeps indices and addresses in registers, as many as the accumulators leave.
constexpr int PRODUCER_REGISTERS = M_BLOCKS * COLS > 256 || FP8 ? 40 : 56;

struct RowSource {
  const char* values;
  u32 stride;  // in bytes, as is the width
  int width;
};

struct GroupedParams {
  GemmParams gemm;
  RowSource a, b;
  const int *ends, *order, *index;
  int groups, rows, stride_bias, adapter_steps;
  int zeroes_rest;  // the rows past the last group are one more, with no K steps
};

// A tile, whose `batch` is its group, and that group's rows.
struct GroupedUnit : WorkUnit {
  int begin, end;
};

// Blocks take tiles round-robin. A K-grouped GEMM goes from the largest group down, which evens out their loads.
class GroupedScheduler {
  const GroupedParams& params;
  int group = -1, begin = 0, end = 0, tile = blockIdx.x - gridDim.x, tiles = 0;

 public:
  DEVICE GroupedScheduler(const GroupedParams& params) : params(params) {}

  DEVICE bool next(GroupedUnit& unit) {
    const TermParams& term = params.gemm.terms[0];
    const u32 tiles_n = (term.cols - 1) / TILE_COLS + 1;
    unit = {}, tile += gridDim.x;
    if constexpr (K_GROUPED) {
      if (tile >= params.gemm.units) return false;
      unit.batch = __ldg(params.order + u32(tile) / term.tiles);
      unit.begin = unit.batch ? __ldg(params.ends + unit.batch - 1) : 0, unit.end = __ldg(params.ends + unit.batch);
      unit.steps = u32(unit.end - unit.begin + BLOCK_K - 1) / BLOCK_K;
      rasterise(unit, u32(tile) % term.tiles, term.tiles / tiles_n, tiles_n, params.gemm.group_m);
    } else {
      while (tile >= tiles) {  // `tile` counts from the group's first
        if (++group >= params.groups + params.zeroes_rest) return false;
        begin = end, end = group < params.groups ? __ldg(params.ends + group) : params.rows;
        tile -= tiles, tiles = u32(end - begin + TILE_ROWS - 1) / TILE_ROWS * tiles_n;
      }
      rasterise(unit, tile, u32(end - begin + TILE_ROWS - 1) / TILE_ROWS, tiles_n, params.gemm.group_m);
      unit.batch = group, unit.row += begin, unit.end = end, unit.bias_offset = group * params.stride_bias;
      unit.steps = group < params.groups ? term.steps + params.adapter_steps : 0;
    }
    return true;
  }
};

// Eight threads copy one line of 128 bytes, so the warpgroup copies 16 lines at a time.
DEVICE int own_line() { return threadIdx.x % 128 / 8; }
DEVICE int own_byte() { return threadIdx.x % 8 * 16; }

// Copies this thread's 16 bytes of line `own_line() + 16 * pass`, or writes zeros. As in CUTLASS's cp.async main loop,
// the stage's barrier alone orders the copy before the wgmma.
DEVICE void copy_async(u32 buffer, int pass, const char* source, bool is_inside) {
  const u32 target = buffer + (own_line() + 16 * pass) * 128 + (threadIdx.x % 8 ^ own_line() % 8) * 16;
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "r"(is_inside ? 16 : 0) : "memory");
}

// Loads [64, WIDTH] of an operand that is contiguous along M or N, in blocks of 64 columns.
template <int WIDTH>
DEVICE void load_transposed(const TensorMap& map, u32 buffer, Barrier ready, TmaCoord at) {
#pragma unroll
  for (int col = 0; col < WIDTH; col += 64) map.load(buffer + col * 128, ready, {at.inner + col, at.outer, at.batch});
}

// Copies the same, from the rows that `rows` names. All but the first `count` lines are zeros.
template <int WIDTH>
DEVICE void copy_transposed(const RowSource& source, u32 buffer, int first_col, const int* rows, int count) {
#pragma unroll
  for (int pass = 0; pass < 4; pass++) {
    const char* row = source.values + u64(u32(rows[pass])) * source.stride + (2 * first_col + own_byte());
    const int bytes_left = own_line() + 16 * pass < count ? source.width - 2 * first_col - own_byte() : 0;
#pragma unroll
    for (int col = 0; col < WIDTH; col += 64) copy_async(buffer + col * 128, pass, row + 2 * col, 2 * col < bytes_left);
  }
}

// Reads the indices of this thread's lines. A line past the group's end repeats its last row.
template <int PASSES>
DEVICE void load_indices(const int* index, int first, int end, int (&rows)[PASSES]) {
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) rows[pass] = __ldg(index + min(first + own_line() + 16 * pass, end - 1));
}

// Each thread copies the scale of one row of A, and the first two those of B's two blocks of 128 columns.
DEVICE void copy_scales(
    const GroupedParams& params, const GroupedUnit& unit, const GemmPipeline& pipeline, int slot, int row, u32 step) {
  const auto copy = [](u32 target, const float* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
  };
  const int own = threadIdx.x % 128;
  const TermParams& term = params.gemm.terms[0];
  copy(pipeline.a_scales(slot) + 4 * own, term.a_scales + u64(step) * u32(term.stride_a_scales) + row);
  if (own < 2) {
    // A block past the last column has no scale, and a NaN there would reach the sums over a row.
    const float* first = GATED ? params.gemm.terms[own].b_scales : term.b_scales + (own && unit.col + 128 < term.cols);
    copy(pipeline.b_scales(slot) + 4 * own,
         first + (unit.batch * term.steps + step) * term.stride_b_scales + unit.col / 128);
  }
}

DEVICE void produce_m_grouped(
    const GroupedParams& params, const GroupedUnit& unit, const GemmPipeline& pipeline, PipelineState<STAGES>& state) {
  const int own_k = unit.steps ? (unit.steps - params.adapter_steps) * BLOCK_K : 0;
  int rows[TILE_ROWS / 16], scaled_row = min(unit.row + int(threadIdx.x % 128), unit.end - 1);
  if constexpr (GATHERS_A) load_indices(params.index, unit.row, unit.end, rows);
  if constexpr (GATHERS_A && FP8) scaled_row = __ldg(params.index + scaled_row);
#pragma unroll 1
  for (int k = 0; k < own_k; k += BLOCK_K, state.next()) {
    const Barrier ready = pipeline.ready[state.stage];
    const u32 a = pipeline.a(state.stage), b = pipeline.b(state.stage);
    pipeline.empty[state.stage].wait(state.phase ^ 1);
    if (warp() == 8 && elect_one()) {
      ready.expect(STAGE_BYTES - GATHERS_A * A_BYTES);
      if constexpr (!GATHERS_A) params.gemm.a[0].load(a, ready, {k, unit.row, 0});
      if constexpr (B_TRANSPOSED) load_transposed<COLS>(params.gemm.b[0], b, ready, {unit.col, k, unit.batch});
      else params.gemm.b[0].load(b, ready, {k, unit.col, unit.batch});
      if constexpr (GATED) params.gemm.b[1].load(b + TILE_COLS * 128, ready, {k, unit.col, unit.batch});
    }
    if constexpr (GATHERS_A) {
      const int byte = k * (128 / BLOCK_K) + own_byte();
#pragma unroll
      for (int pass = 0; pass < TILE_ROWS / 16; pass++)
        copy_async(a, pass, params.a.values + byte + u64(u32(rows[pass])) * params.a.stride, byte < params.a.width);
    }
    if constexpr (FP8) copy_scales(params, unit, pipeline, state.stage, scaled_row, k / BLOCK_K);
    if constexpr (COPIES) ready.arrive_after_copies();
  }
#pragma unroll 1
  for (int k = 0; unit.steps && k < params.adapter_steps * 64; k += 64, state.next()) {
    const Barrier ready = pipeline.ready[state.stage];
    const u32 b = pipeline.b(state.stage);
    const TensorMap& factor = params.gemm.b[2];
    pipeline.empty[state.stage].wait(state.phase ^ 1);
    if (warp() == 8 && elect_one()) {
      ready.expect(STAGE_BYTES);
      params.gemm.a[1].load(pipeline.a(state.stage), ready, {k, unit.row, 0});
      if constexpr (B_TRANSPOSED) load_transposed<COLS>(factor, b, ready, {unit.col, k, unit.batch});
      else factor.load(b, ready, {k, unit.col, unit.batch});
      const int up_col = params.gemm.terms[0].cols + unit.col;
      if constexpr (GATED) factor.load(b + TILE_COLS * 128, ready, {k, up_col, unit.batch});
    }
    if constexpr (COPIES) ready.arrive_after_copies();
  }
}

DEVICE void produce_k_grouped(
    const GroupedParams& params, const GroupedUnit& unit, const GemmPipeline& pipeline, PipelineState<STAGES>& state) {
  constexpr int TMA_BYTES = !GATHERS_A * A_BYTES + !GATHERS_B * (STAGE_BYTES - A_BYTES);
  int gathered[4];
  if ((GATHERS_A || GATHERS_B) && unit.steps > 0) load_indices(params.index, unit.begin, unit.end, gathered);
#pragma unroll 1
  for (int k = unit.begin; k < unit.end; k += BLOCK_K, state.next()) {
    const Barrier ready = pipeline.ready[state.stage];
    const u32 a = pipeline.a(state.stage), b = pipeline.b(state.stage);
    const int count = unit.end - k;
    pipeline.empty[state.stage].wait(state.phase ^ 1);
    if (warp() == 8 && elect_one()) {
      ready.expect(count < BLOCK_K ? 0 : TMA_BYTES);
      if (!GATHERS_A && count >= BLOCK_K) load_transposed<TILE_ROWS>(params.gemm.a[0], a, ready, {unit.row, k, 0});
      if (!GATHERS_B && count >= BLOCK_K) load_transposed<COLS>(params.gemm.b[0], b, ready, {unit.col, k, 0});
    }
    if constexpr (GATHERS_A) copy_transposed<TILE_ROWS>(params.a, a, unit.row, gathered, count);
    if constexpr (GATHERS_B) copy_transposed<COLS>(params.b, b, unit.col, gathered, count);
    if (count < BLOCK_K) {
      const int line = k + own_line(), rows[4] = {line, line + 16, line + 32, line + 48};
      if constexpr (!GATHERS_A) copy_transposed<TILE_ROWS>(params.a, a, unit.row, rows, count);
      if constexpr (!GATHERS_B) copy_transposed<COLS>(params.b, b, unit.col, rows, count);
    }
    ready.arrive_after_copies();
    if constexpr (GATHERS_A || GATHERS_B) load_indices(params.index, k + BLOCK_K, unit.end, gathered);
  }
}

DEVICE void producer(const GroupedParams& params, const GemmPipeline& pipeline) {
  PipelineState<STAGES> state;
  GroupedScheduler scheduler(params);
  for (GroupedUnit unit; scheduler.next(unit);) {
    if constexpr (K_GROUPED) produce_k_grouped(params, unit, pipeline, state);
    else produce_m_grouped(params, unit, pipeline, state);
  }
  if constexpr (COPIES) asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its arrivals
}

DEVICE void consumer(const GroupedParams& params, const GemmPipeline& pipeline, SubtileIO io) {
  const int warpgroup = warp() / 4, row = PINGPONG ? 0 : warpgroup * ROWS;
  PipelineState<STAGES> state;
  GroupedScheduler scheduler(params);
  int iteration = 0;
  for (GroupedUnit unit; scheduler.next(unit); iteration++) {
    if (PINGPONG && iteration % 2 != warpgroup) {
      state.skip(unit.steps);
      continue;
    }
    io.output = 0, io.batch = K_GROUPED ? unit.batch : 0, io.end = unit.end;
    io.row = unit.row + row + warp() % 4 * 16, io.col = unit.col;
    io.prefetch_first();
    Accumulator acc;
    init_accumulator(params.gemm, unit, acc);
    RowSums none(params.gemm.terms[0], unit);
    const auto pass_turn = [&] { if (PINGPONG) pingpong_arrive(warpgroup); };
    if (PINGPONG && iteration > 0) pingpong_wait(warpgroup);
    if constexpr (FP8) {
      unit.steps -= params.adapter_steps;
      main_loop_fp8(unit, pipeline, state, row, acc);
      unit.steps = params.adapter_steps;
    }
    if (unit.steps > 0) main_loop(unit, pipeline, state, row, acc, none, pass_turn);
    else pass_turn();
    run_epilogue(params.gemm, io, acc);
  }
  if (PINGPONG && iteration > 0 && iteration % 2 == warpgroup) pingpong_wait(warpgroup);  // takes the last turn passed
  io.wait_for_writes();
}

extern "C" __global__ void __launch_bounds__(384, 1)
grouped_gemm_sm90_kernel(const __grid_constant__ GroupedParams params) {
  extern __shared__ __align__(1024) char memory[];
  const GemmStorage storage(memory, COPIES ? 129 : 1);
  if (warp() < 8) {
    grow_registers<(504 - PRODUCER_REGISTERS) / 2>();
    consumer(params, storage.pipeline, storage.io_of_this_warp(params.gemm));
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    if (COPIES || warp() == 8) producer(params, storage.pipeline);
  }
}
