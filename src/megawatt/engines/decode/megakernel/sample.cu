// Samples a token from each row of logits, as sampling.py does, by radix select instead of a sort. A cluster of eight
// blocks owns a row and holds it in registers. The blocks combine their histograms through cluster.cuh.
//
// A token's key is its quantised distance below the maximum score, then its reversed index, so that keys ascend in the
// order of a descending sort. Top-k, top-p and the sample all ask at which key a prefix sum of weights reaches a
// target, and histograms answer that one digit at a time. They hold integers, so the atomics are deterministic.
#include "sample_row.cuh"

constexpr int ITEMS = (VOCAB_SIZE - 1) / (THREADS * CLUSTER) + 1;
constexpr int DIGIT_BITS = 10, DIGITS = 4, INDEX_BITS = 18, LEVELS = 1 << (DIGITS * DIGIT_BITS - INDEX_BITS);
constexpr u32 MAX_INDEX = (1 << INDEX_BITS) - 1;
constexpr float TOTAL_WEIGHT = 2147483648.f;  // the sum of a row's weights
constexpr float MAX_GAP = 23;                 // a score this far below the maximum has a weight of zero

struct SamplerStorage {
  u32 bins[2][THREADS], partials[2][2][32];
  u32 warp_sums[32], found[2];
};

// Reductions and scans across a cluster. Rounds are double-buffered: a block leaves a round only when all have left the
// one before.
struct ClusterReducer : Cluster {
  SamplerStorage& smem;
  int round = 0;

  template <typename WarpReduce>
  DEVICE uint2 reduce(uint2 value, WarpReduce warp_reduce) {
    auto& partials = smem.partials[round++ % 2];
    value = warp_reduce(value);
    partials[0][warp_index()] = value.x, partials[1][warp_index()] = value.y;
    __syncthreads();
    value = warp_reduce(uint2{partials[0][lane()], partials[1][lane()]});
    __syncthreads();
    if (threadIdx.x == 0) partials[0][0] = value.x, partials[0][1] = value.y;
    publish(partials[0], 2);
    return warp_reduce(lane() < CLUSTER ? uint2{load(partials[0], 0, lane()), load(partials[0], 1, lane())} : uint2{});
  }

  DEVICE uint2 reduce_max(uint2 value) {
    return reduce(value, [](uint2 x) { return uint2{__reduce_max_sync(~0u, x.x), __reduce_max_sync(~0u, x.y)}; });
  }

  DEVICE u32 reduce_sum(u32 value) {
    return reduce({value, 0}, [](uint2 x) { return uint2{__reduce_add_sync(~0u, x.x), 0}; }).x;
  }

  // Returns the first bin at which the prefix sum reaches `target`, or else the last bin, and the sum before that bin.
  template <typename Fill>
  DEVICE uint2 find_bin(u32 target, Fill fill) {
    u32* bins = smem.bins[round++ % 2];
    bins[threadIdx.x] = 0;
    __syncthreads();
    fill(bins);
    publish(bins, THREADS);
    u32 value = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; block++) value += load(bins, threadIdx.x, block);
    u32 inclusive = value;
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2)
      if (const u32 lower = __shfl_up_sync(~0u, inclusive, offset); lane() >= offset) inclusive += lower;
    if (lane() == 31) smem.warp_sums[warp_index()] = inclusive;
    __syncthreads();
    inclusive += __reduce_add_sync(~0u, lane() < warp_index() ? smem.warp_sums[lane()] : 0);
    if (inclusive - value < target && (target <= inclusive || threadIdx.x == THREADS - 1))
      smem.found[0] = threadIdx.x, smem.found[1] = inclusive - value;
    __syncthreads();
    return {smem.found[0], smem.found[1]};
  }
};

// One thread's tokens. Their 40-bit keys all have the same low 8 bits, which leaves 32 to store.
struct TokenFragment {
  u32 key_high[ITEMS], weights[ITEMS];

  static DEVICE u32 key_low() { return ~threadIdx.x & 255; }

  // Returns the key at which the sum of weights, or the count of tokens with nonzero weight, reaches `target`.
  DEVICE u64 radix_select(ClusterReducer& cluster, u32 target, bool by_count) const {
    u64 prefix = 0;
#pragma unroll 1
    for (int shift = (DIGITS - 1) * DIGIT_BITS; shift >= (by_count ? DIGIT_BITS : 0); shift -= DIGIT_BITS) {
      const uint2 bin = cluster.find_bin(target, [&](u32* bins) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
          const u32 rest = key_high[i] ^ u32(prefix >> 8);
          const u32 digit = shift ? rest >> (shift - 8) : min(rest, 4) << 8 | key_low();
          if (weights[i] && digit < THREADS) atomicAdd(bins + digit, by_count ? 1 : weights[i]);
        }
      });
      prefix |= u64(bin.x) << shift, target -= bin.y;
    }
    return by_count ? prefix | MAX_INDEX : prefix;  // top-k keeps all ties with its last token
  }

  DEVICE void keep_up_to(u64 last) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) weights[i] = (u64(key_high[i]) << 8 | key_low()) <= last ? weights[i] : 0;
  }

  DEVICE u32 fraction_of_total(ClusterReducer& cluster, float fraction) const {
    u32 total = 0;
    for (u32 weight : weights) total += weight;
    total = cluster.reduce_sum(total);
    return min(u32(double(fraction) * total) + 1, total);
  }
};

DEVICE int sample_token(
    const SampleArgs& args, ClusterReducer& cluster, const float (&scores)[ITEMS], float max_score, float min_score) {
  float total = 0;
  for (float score : scores) total += fast_exp2((score - max_score) * LOG2_E);
  constexpr float UNIT = TOTAL_WEIGHT / VOCAB_SIZE;  // so that even equal scores cannot overflow the sum
  const float factor = TOTAL_WEIGHT * UNIT / cluster.reduce_sum(ceilf(total * UNIT));
  const float levels_per_unit = (LEVELS - 1) / fminf(fmaxf(max_score - min_score, 1e-30f), MAX_GAP);
  const float log_min_p = __logf(args.min_p);
  TokenFragment row;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 level = fminf((max_score - scores[i]) * levels_per_unit, LEVELS - 1);
    row.key_high[i] = level << (INDEX_BITS - 8) | (MAX_INDEX - token_id(i)) >> 8;
    row.weights[i] = rintf(fast_exp2((scores[i] - max_score) * LOG2_E) * factor);
  }
  if (args.top_k) row.keep_up_to(row.radix_select(cluster, args.top_k, true));
  if (args.top_p < 1) row.keep_up_to(row.radix_select(cluster, row.fraction_of_total(cluster, args.top_p), false));
  if (args.min_p > 0) row.keep_up_to(u64(fminf(-log_min_p * levels_per_unit, LEVELS - 1)) << INDEX_BITS | MAX_INDEX);
  const u64 key = row.radix_select(cluster, row.fraction_of_total(cluster, args.uniforms[own_row(args)]), false);
  return MAX_INDEX - (key & MAX_INDEX);
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS, 1)
sample_tokens_kernel(const __grid_constant__ SampleArgs args) {
  __shared__ SamplerStorage smem;
  ClusterReducer cluster = {args.workspace, smem};
  if (pad_if_ended(args)) return;
  float scores[ITEMS];
  load_scores(args, 0, scores);
  uint2 extremes = {};  // the maximum score and the negated minimum, as ordered bits
  for (float& score : scores) {
    score *= 1 / args.temperature;
    extremes = {max(extremes.x, to_ordered_bits(score)),
                max(extremes.y, score > -infinity() ? to_ordered_bits(-score) : 0)};
  }
  extremes = cluster.reduce_max(extremes);
  const float max_score = from_ordered_bits(extremes.x);
  long long token;
  if (fabsf(max_score) < infinity()) {
    token = sample_token(args, cluster, scores, max_score, -from_ordered_bits(extremes.y));
  } else {
    u32 first = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      first = max(first, to_ordered_bits(scores[i]) == extremes.x ? MAX_INDEX - token_id(i) : 0);
    token = MAX_INDEX - cluster.reduce_max({first, 0}).x;
  }
  if (is_first_thread()) store_token(args, token);
  cluster.finish();
}
