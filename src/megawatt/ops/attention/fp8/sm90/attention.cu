// FP8 attention on Hopper: a persistent, warp-specialised kernel with one block on each SM. ../reference.py defines its
// arithmetic, and `QuantizedHeads` its operands.
//
// A thread block owns 128 queries of one head at a time. One producer thread streams blocks of 128 keys by TMA through
// a pipeline of STAGES buffers. Two consumer warpgroups own 64 queries each, and take two blocks of keys in a step.
// They ping-pong, as in FlashAttention-3: one runs its softmax while the other has the tensor cores.
//
// At 8 bits the softmax is the limit: its exponentials alone would take as long as the wgmmas. So scores are packed
// into fp16 pairs and rounded straight to e4m3 codes, and V has eight more channels of ones, which give the row sums.
// Tensor cores keep about 14 bits of a sum, so each step's PV starts from zero and is then added in fp32.
#include "numbers.cuh"
#include "pdl.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

#include "settings.cuh"

constexpr int BLOCK = 128, BLOCKS = STEP / BLOCK, SCORES = BLOCK / 2, OUTPUTS = DV / 2;  // the last two of a thread
constexpr int Q_BYTES = ROWS * D, K_BYTES = BLOCK * D, V_BYTES = DV * BLOCK, ONES_BYTES = 8 * BLOCK;
constexpr int TERM_BYTES = 4 * (BLOCK + 4), STAGE_BYTES = K_BYTES + V_BYTES + ONES_BYTES + 1024;
constexpr float LOWEST_SCORE = -65504.f * SCORE_UNIT;
static_assert(BLOCKS == 2 && ROWS == 128);

#define EACH_BLOCK(block) _Pragma("unroll") for (int block = 0; block < BLOCKS; block++)

struct AttentionParams {
  TensorMap q, k, v;
  const float *q_scales, *key_terms, *v_moments;
  const int* key_ends;
  unsigned short* out;
  long long stride_batch, stride_head, stride_row;
  int heads, group_size, seqlen_q, seqlen_k, key_blocks, head_dim_v, units_per_head, units;
};

// What a thread block does between two epilogues.
struct WorkUnit {
  int head, kv_head;  // counted across the batch
  int row, steps;

  DEVICE WorkUnit(const AttentionParams& params, int index) {
    head = index / params.units_per_head, kv_head = head / params.group_size;
    row = (params.units_per_head - 1 - index % params.units_per_head) * ROWS;  // the longest causal units go first
    int end = __ldg(params.key_ends + head / params.heads);
    if (CAUSAL) end = min(end, row + ROWS + params.seqlen_k - params.seqlen_q);
    steps = max((end + STEP - 1) / STEP, 1);
  }
};

// A thread block's shared memory: two tiles of queries, the pipeline's stages, and the barriers.
struct Storage {
  u32 base;

  DEVICE u32 q(int slot) const { return base + slot * Q_BYTES; }
  DEVICE u32 k(int slot) const { return q(2) + slot * STAGE_BYTES; }
  DEVICE u32 v(int slot) const { return k(slot) + K_BYTES; }
  DEVICE u32 ones(int slot) const { return v(slot) + V_BYTES; }
  DEVICE u32 terms(int slot) const { return ones(slot) + ONES_BYTES; }
  DEVICE Barrier ready(int slot) const { return {terms(slot) + TERM_BYTES}; }
  DEVICE Barrier empty(int slot) const { return ready(slot)[1]; }
  DEVICE Barrier q_ready(int slot) const { return ready(slot)[2]; }
  DEVICE Barrier q_empty(int slot) const { return ready(slot)[3]; }

  DEVICE void init() const {
    if (const int slot = threadIdx.x; slot < STAGES)
      ready(slot).init(1), empty(slot).init(2), q_ready(slot).init(1), q_empty(slot).init(2);
    if (threadIdx.x < ONES_BYTES / 4)
      for (int slot = 0; slot < STAGES; slot++)  // 0x38 is 1 in e4m3
        asm volatile("st.shared.b32 [%0], 0x38383838;" ::"r"(ones(slot) + 4 * threadIdx.x) : "memory");
    fence_for_tma();  // wgmma reads the ones through the same proxy
    publish_barriers<1>();
  }
};

DEVICE void producer(const AttentionParams& params, Storage storage) {
  PipelineState<STAGES> state;
  PipelineState<2> q_state;
  for (int index = blockIdx.x; index < params.units; index += gridDim.x, q_state.next()) {
    const WorkUnit unit(params, index);
    storage.q_empty(q_state.stage).wait(q_state.phase ^ 1);
    storage.q_ready(q_state.stage).expect(Q_BYTES);
    params.q.load(storage.q(q_state.stage), storage.q_ready(q_state.stage), {0, unit.row, unit.head});
    const float* terms = params.key_terms + u64(unit.head) * params.key_blocks * (TERM_BYTES / 4);
#pragma unroll 1
    for (int block = 0; block < unit.steps * BLOCKS; block++, terms += TERM_BYTES / 4, state.next()) {
      const Barrier ready = storage.ready(state.stage);
      storage.empty(state.stage).wait(state.phase ^ 1);
      ready.expect(K_BYTES + V_BYTES + TERM_BYTES);
      load_bulk(storage.terms(state.stage), ready, terms, TERM_BYTES);
      params.k.load(storage.k(state.stage), ready, {0, block * BLOCK, unit.kv_head});
      params.v.load(storage.v(state.stage), ready, {0, block * DV, unit.kv_head});
    }
  }
}

// Returns the descriptor of 32 bytes of K in a tile whose rows are as wide as their swizzle.
template <int ROW_BYTES>
DEVICE u64 descriptor(u32 address, int k_slice) {
  constexpr u64 SWIZZLE = u64(ROW_BYTES == 128 ? 1 : 2) << 62, EIGHT_ROWS = u64(8 * ROW_BYTES >> 4) << 32;
  return SWIZZLE | EIGHT_ROWS | u32(((address & 0x3ffff) >> 4) + 2 * k_slice + (1 << 16));
}

DEVICE u32 max_f16x2(u32 a, u32 b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Rounds two differences from the maximum to e4m3 codes, in bytes 0 and 2. The result is a subnormal fp16 number, whose
// bits count multiples of 2^-24, so one FMA scales, offsets, rounds to an integer and clamps at zero.
DEVICE u32 to_codes(u32 differences) {
  asm("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(differences) : "r"(8 * SCORE_UNIT * 0x10001), "r"(TOP_CODE * 0x10001));
  return differences;
}

// A thread's share of one block's scores, in SCORE_UNITs, as fp16 pairs. It has 4 neighbours in each 16 keys.
struct Scores {
  u32 pairs[BLOCK / 16][2][2];  // by group of keys, row and pair

  DEVICE void dequantize(const int (&products)[SCORES], u32 terms, const float (&q_scales)[2]) {
    const float k_scale = load_shared(terms + 4 * BLOCK);
    const float scales[2] = {q_scales[0] * k_scale, q_scales[1] * k_scale};
#pragma unroll
    for (int group = 0; group < BLOCK / 16; group++) {
      float bias[4];
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(bias[0]), "=f"(bias[1]), "=f"(bias[2]), "=f"(bias[3])
                   : "r"(terms + 64 * group + lane() % 4 * 16) : "memory");
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = i % 2, pair = i / 2, at = 8 * group + 2 * i;
        pairs[group][row][pair] = F16::pack(products[at] * scales[row] + bias[2 * pair],
                                            products[at + 1] * scales[row] + bias[2 * pair + 1]);
      }
    }
  }

  // Hides the keys from `end` on in the first row, and 8 keys later in the second. Both count from the block's start.
  DEVICE void hide_from(int end) {
#pragma unroll
    for (int i = 0; i < SCORES / 2; i++) {
      const int visible = end + i / 2 % 2 * 8 - (i / 4 * 16 + lane() % 4 * 4 + i % 2 * 2);
      u32& pair = pairs[i / 4][i / 2 % 2][i % 2];
      pair = visible > 1 ? pair : __byte_perm(pair, 0xfc00, visible == 1 ? 0x5410 : 0x5454);
    }
  }

  // Writes the probabilities relative to `maxima`, in the order of a wgmma's A operand.
  DEVICE void to_probabilities(u32 maxima, u32 (&probs)[SCORES / 4]) const {
#pragma unroll
    for (int i = 0; i < SCORES / 4; i++) {
      const u32 max_twice = __byte_perm(maxima, 0, i % 2 ? 0x3232 : 0x1010), *own = pairs[i / 2][i % 2];
      probs[i] = __byte_perm(to_codes(F16::sub(own[0], max_twice)), to_codes(F16::sub(own[1], max_twice)), 0x6420);
    }
  }
};

// Returns the maxima of a thread's two rows over one step. They are finite even if all keys are hidden.
DEVICE u32 row_max(const Scores (&scores)[BLOCKS]) {
  u32 best[2] = {0xfbfffbff, 0xfbfffbff};  // LOWEST_SCORE
#pragma unroll
  for (int i = 0; i < STEP / 8; i++) {
    const u32* own = scores[i / 16].pairs[i / 2 % 8][i % 2];
    best[i % 2] = max_f16x2(max_f16x2(best[i % 2], own[0]), own[1]);
  }
  u32 both = max_f16x2(__byte_perm(best[0], best[1], 0x5410), __byte_perm(best[0], best[1], 0x7632));
  both = max_f16x2(both, __shfl_xor_sync(~0u, both, 1));
  return max_f16x2(both, __shfl_xor_sync(~0u, both, 2));
}

// The online softmax of a thread's two rows, in fp32. As in FlashAttention-4, `reference` follows the running maximum
// only once it is far behind, so that the totals are seldom rescaled.
struct Totals {
  float out[OUTPUTS] = {}, sums[2] = {}, reference[2] = {LOWEST_SCORE, LOWEST_SCORE};

  DEVICE void rebase(u32 maxima) {
    const float step_max[2] = {F16::unpack(maxima, 0) * SCORE_UNIT, F16::unpack(maxima, 1) * SCORE_UNIT};
    if (!__any_sync(~0u, fmaxf(step_max[0] - reference[0], step_max[1] - reference[1]) > 16)) return;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float raised = fmaxf(reference[row], step_max[row]), factor = fast_exp2(reference[row] - raised);
      reference[row] = raised, sums[row] *= factor;
#pragma unroll
      for (int i = 2 * row; i < OUTPUTS; i += 4) out[i] *= factor, out[i + 1] *= factor;
    }
  }

  DEVICE void add(const float (&partial)[OUTPUTS + 4], u32 maxima, float v_scale) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float weight = fast_exp2(F16::unpack(maxima, row) * SCORE_UNIT - reference[row]), scaled = weight * v_scale;
      sums[row] += partial[OUTPUTS + 2 * row] * weight;
#pragma unroll
      for (int i = 2 * row; i < OUTPUTS; i += 4) out[i] += partial[i] * scaled, out[i + 1] += partial[i + 1] * scaled;
    }
  }

  // A thread has 8 neighbouring channels in each 32.
  DEVICE void store(const AttentionParams& params, const WorkUnit& unit, int first_row) const {
    const float* means = params.v_moments + u64(unit.kv_head) * 2 * DV;
    unsigned short* head = params.out + unit.head / params.heads * params.stride_batch +
                           unit.head % params.heads * params.stride_head;
#pragma unroll
    for (int group = 0; group < DV / 32; group++) {
      const int col = 32 * group + lane() % 4 * 8;
      const float4 low = __ldg((const float4*)(means + col)), high = __ldg((const float4*)(means + col + 4));
      const float mean[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const float inverse = reciprocal(sums[row]), *own = out + 16 * group + 2 * row;
        const auto pair = [&](int i) {
          const u32 both = Half::pack(own[4 * i] * inverse + mean[2 * i], own[4 * i + 1] * inverse + mean[2 * i + 1]);
          return sums[row] == 0 ? 0 : both;
        };
        if (first_row + 8 * row < params.seqlen_q && col < params.head_dim_v)
          *(uint4*)(head + (first_row + 8 * row) * params.stride_row + col) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }
};

DEVICE void issue_qk(int (&products)[SCORES], u32 q, u32 k) {
  wgmma_fence();
#pragma unroll
  for (int k_slice = 0; k_slice < D / 32; k_slice++)  // [64, 32] @ [32, BLOCK] -> [64, BLOCK]
    wgmma_qk(products, descriptor<D>(q, k_slice), descriptor<D>(k, k_slice), k_slice > 0);
  wgmma_commit();
}

DEVICE void issue_pv(float (&partial)[OUTPUTS + 4], u32 (&probs)[SCORES / 4], u32 v, bool add) {
  fence_registers(probs);
  wgmma_fence();
#pragma unroll
  for (int k_slice = 0; k_slice < BLOCK / 32; k_slice++)  // [64, 32] @ [32, DV + 8] -> [64, DV + 8]
    wgmma_pv(partial, probs + 4 * k_slice, descriptor<BLOCK>(v, k_slice), add || k_slice > 0);
  wgmma_commit();
}

DEVICE void consumer(const AttentionParams& params, Storage storage) {
  const int warpgroup = warp() / 4, own_row = warp() * 16 + lane() / 4;
  const bool signals = threadIdx.x % 128 == 0;  // a finished wgmma has passed all four warps
  PipelineState<STAGES> state;
  PipelineState<2> q_state;
  if (warpgroup == 1) pingpong_arrive(warpgroup);
  for (int index = blockIdx.x; index < params.units; index += gridDim.x, q_state.next()) {
    const WorkUnit unit(params, index);
    const u32 q = storage.q(q_state.stage) + warpgroup * 64 * D;
    const int row = unit.row + own_row, last_row = params.seqlen_q - 1;
    const float* own_scales = params.q_scales + u64(unit.head) * params.seqlen_q;
    const float q_scales[2] = {own_scales[min(row, last_row)], own_scales[min(row + 8, last_row)]};
    Totals totals;
    storage.q_ready(q_state.stage).wait(q_state.phase);
#pragma unroll 1
    for (int step = 0; step < unit.steps; step++) {
      int slots[BLOCKS], products[BLOCKS][SCORES];
      EACH_BLOCK(block) {
        storage.ready(slots[block] = state.stage).wait(state.phase);
        state.next();
      }
      EACH_BLOCK(block) issue_qk(products[block], q, storage.k(slots[block]));

      pingpong_wait(warpgroup);
      Scores scores[BLOCKS];
      EACH_BLOCK(block) {
        block == 0 ? wgmma_wait<1>() : wgmma_wait<0>();
        fence_registers(products[block]);
        scores[block].dequantize(products[block], storage.terms(slots[block]), q_scales);
      }
      const float v_scale = load_shared(storage.terms(slots[0]) + 4 * BLOCK + 4);
      if (const int end = params.seqlen_k - params.seqlen_q + 1 - step * STEP; CAUSAL && unit.row + end < STEP)
        EACH_BLOCK(block) scores[block].hide_from(row + end - block * BLOCK);
      const u32 maxima = row_max(scores);
      totals.rebase(maxima);

      u32 probs[BLOCKS][SCORES / 4];
      float partial[OUTPUTS + 4];
      EACH_BLOCK(block) {
        scores[block].to_probabilities(maxima, probs[block]);
        if (block == 0) pingpong_arrive(warpgroup);  // on an H200, 4% faster here than after the first wgmmas
        issue_pv(partial, probs[block], storage.v(slots[block]), block > 0);
      }
      wgmma_wait<0>();
      fence_registers(partial);
      if (signals) EACH_BLOCK(block) storage.empty(slots[block]).arrive();
      totals.add(partial, maxima, v_scale);
    }
    if (signals) storage.q_empty(q_state.stage).arrive();
    totals.store(params, unit, row);
  }
  if (warpgroup == 0) pingpong_wait(warpgroup);  // takes the other's last arrival
}

extern "C" __global__ void __launch_bounds__(384, 1)
fp8_attention_sm90_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(1024) char memory[];
  const Storage storage = {shared_address(memory)};
  storage.init();
  pdl_wait();
  if (warp() < 8) {
    grow_registers<240>();
    consumer(params, storage);
  } else {
    shrink_registers<24>();
    if (warp() == 8 && elect_one()) producer(params, storage);
  }
}
