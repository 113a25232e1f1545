// Picks a token for each row of logits, as sampling.py does, without a sort. A cluster holds a row in its registers.
//
// A token's key is its distance below the best score, then its index, so that keys fall in the order of a descending
// sort. Top-k, top-p and the draw all ask at which key a running sum of weights reaches a target. Histograms answer
// that a digit at a time. They hold integers, so the order of their atomics changes nothing.
#include "numbers.cuh"
#include "settings.cuh"

constexpr int THREADS = 1024, CLUSTER = 8, OWN = (VOCABULARY - 1) / (THREADS * CLUSTER) + 1;
constexpr int DIGIT_BITS = 10, DIGITS = 4, INDEX_BITS = 18, LEVELS = 1 << (DIGITS * DIGIT_BITS - INDEX_BITS);
constexpr u32 LAST_INDEX = (1 << INDEX_BITS) - 1;
constexpr float WHOLE = 2147483648.f;  // the sum of a row's weights
constexpr float REACH = 23;            // a score this far below the best has a weight of zero

struct Draw {
  const float* logits;
  long long* tokens;
  int* running;
  bool* seen;  // [rows, VOCABULARY], or null
  const long long* ends;
  const float* uniforms;  // or null, for the best token
  long long pad;
  int end_count, may_end, top_k;
  float penalty, temperature, top_p, min_p;
};

DEVICE int token_of(int i) { return (i * CLUSTER + blockIdx.x % CLUSTER) * THREADS + threadIdx.x; }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE u32 read_twin(const u32& own, int block) {
  u32 value;
  asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %1, %2; ld.shared::cluster.u32 %0, [twin]; }"
               : "=r"(value) : "r"(shared_address(&own)), "r"(block) : "memory");
  return value;
}

// Bits that are ordered as the numbers are.
DEVICE u32 ordered(float x) { return __float_as_uint(x + 0.f) ^ (x < 0 ? ~0u : 1u << 31); }
DEVICE float unordered(u32 bits) { return __uint_as_float(bits ^ (bits >> 31 ? 1u << 31 : ~0u)); }

struct Shared {
  u32 bins[2][THREADS], parts[2][2][32];
  u32 before_warp[32], choice[2];
};

// Rounds take turns at two sets of buffers. A block leaves a round only when all have left the one before.
struct Cluster {
  Shared& shared;
  int round = 0;

  template <typename Join>
  DEVICE uint2 reduce(uint2 own, Join join) {
    auto& parts = shared.parts[round++ % 2];
    own = join(own);
    parts[0][own_warp()] = own.x, parts[1][own_warp()] = own.y;
    __syncthreads();
    own = join(uint2{parts[0][lane()], parts[1][lane()]});
    __syncthreads();
    if (threadIdx.x == 0) parts[0][0] = own.x, parts[1][0] = own.y;
    sync_cluster();
    return join(lane() < CLUSTER ? uint2{read_twin(parts[0][0], lane()), read_twin(parts[1][0], lane())} : uint2{});
  }

  DEVICE uint2 greatest(uint2 own) {
    return reduce(own, [](uint2 x) { return uint2{__reduce_max_sync(~0u, x.x), __reduce_max_sync(~0u, x.y)}; });
  }

  DEVICE u32 sum(u32 own) {
    return reduce({own, 0}, [](uint2 x) { return uint2{__reduce_add_sync(~0u, x.x), 0}; }).x;
  }

  // The first bin at which the running sum reaches `target`, and the sum before it. Past the end, the last bin.
  template <typename Fill>
  DEVICE uint2 search(u32 target, Fill fill) {
    u32* bins = shared.bins[round++ % 2];
    bins[threadIdx.x] = 0;
    __syncthreads();
    fill(bins);
    sync_cluster();
    u32 own = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; block++) own += read_twin(bins[threadIdx.x], block);
    u32 through = own;
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2)
      if (const u32 earlier = __shfl_up_sync(~0u, through, apart); lane() >= apart) through += earlier;
    if (lane() == 31) shared.before_warp[own_warp()] = through;
    __syncthreads();
    through += __reduce_add_sync(~0u, lane() < own_warp() ? shared.before_warp[lane()] : 0);
    if (through - own < target && (target <= through || threadIdx.x == THREADS - 1))
      shared.choice[0] = threadIdx.x, shared.choice[1] = through - own;
    __syncthreads();
    return {shared.choice[0], shared.choice[1]};
  }
};

// A thread's tokens agree in the last 8 bits of their keys, which leaves 32 to hold.
struct Row {
  u32 highs[OWN], weights[OWN];

  static DEVICE u32 low() { return ~threadIdx.x & 255; }

  // The key at which the weights, or the count of tokens that have any, reach `target`.
  DEVICE u64 select(Cluster& cluster, u32 target, bool counts) const {
    u64 prefix = 0;
#pragma unroll 1
    for (int shift = (DIGITS - 1) * DIGIT_BITS; shift >= (counts ? DIGIT_BITS : 0); shift -= DIGIT_BITS) {
      const uint2 found = cluster.search(target, [&](u32* bins) {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
          const u32 rest = highs[i] ^ u32(prefix >> 8), digit = shift ? rest >> (shift - 8) : min(rest, 4) << 8 | low();
          if (weights[i] && digit < THREADS) atomicAdd(bins + digit, counts ? 1 : weights[i]);
        }
      });
      prefix |= u64(found.x) << shift, target -= found.y;
    }
    return counts ? prefix | LAST_INDEX : prefix;  // top-k keeps all that tie with its last
  }

  DEVICE void keep_through(u64 last) {
#pragma unroll
    for (int i = 0; i < OWN; i++) weights[i] = (u64(highs[i]) << 8 | low()) <= last ? weights[i] : 0;
  }

  DEVICE u32 share_of_total(Cluster& cluster, float share) const {
    u32 total = 0;
    for (u32 weight : weights) total += weight;
    total = cluster.sum(total);
    return min(u32(double(share) * total) + 1, total);
  }
};

DEVICE int draw_token(const Draw& draw, Cluster& cluster, const float (&scores)[OWN], float best, float worst) {
  float total = 0;
  for (float score : scores) total += quick_exp2((score - best) * LOG2_E);
  constexpr float UNIT = WHOLE / VOCABULARY;  // so that even equal scores cannot overflow the sum
  const float factor = WHOLE * UNIT / cluster.sum(ceilf(total * UNIT));
  const float per_level = (LEVELS - 1) / fminf(fmaxf(best - worst, 1e-30f), REACH), floor = __logf(draw.min_p);
  Row row;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const u32 level = fminf((best - scores[i]) * per_level, LEVELS - 1);
    row.highs[i] = level << (INDEX_BITS - 8) | (LAST_INDEX - token_of(i)) >> 8;
    row.weights[i] = rintf(quick_exp2((scores[i] - best) * LOG2_E) * factor);
  }
  if (draw.top_k) row.keep_through(row.select(cluster, draw.top_k, true));
  if (draw.top_p < 1) row.keep_through(row.select(cluster, row.share_of_total(cluster, draw.top_p), false));
  if (draw.min_p > 0) row.keep_through(u64(fminf(-floor * per_level, LEVELS - 1)) << INDEX_BITS | LAST_INDEX);
  const u64 key = row.select(cluster, row.share_of_total(cluster, draw.uniforms[blockIdx.x / CLUSTER]), false);
  return LAST_INDEX - (key & LAST_INDEX);
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
sample_tokens_kernel(const __grid_constant__ Draw draw) {
  __shared__ Shared shared;
  Cluster cluster = {shared};
  const long long row = blockIdx.x / CLUSTER;
  float scores[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const bool real = token_of(i) < VOCABULARY;
    scores[i] = real ? draw.logits[row * VOCABULARY + token_of(i)] : -infinity();
    if (draw.seen && real && draw.seen[row * VOCABULARY + token_of(i)])
      scores[i] = scores[i] < 0 ? scores[i] * draw.penalty : scores[i] / draw.penalty;
  }
  for (int end = 0; end < (draw.may_end ? 0 : draw.end_count); end++)
#pragma unroll
    for (int i = 0; i < OWN; i++) scores[i] = token_of(i) == draw.ends[end] ? -infinity() : scores[i];
  uint2 ends = {};
  for (float& score : scores) {
    score *= 1 / draw.temperature;
    ends = {max(ends.x, ordered(score)), max(ends.y, score > -infinity() ? ordered(-score) : 0)};
  }
  ends = cluster.greatest(ends);
  const float best = unordered(ends.x);
  long long token;
  if (draw.uniforms && fabsf(best) < infinity()) {
    token = draw_token(draw, cluster, scores, best, -unordered(ends.y));
  } else {
    u32 first = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) first = max(first, ordered(scores[i]) == ends.x ? LAST_INDEX - token_of(i) : 0);
    token = LAST_INDEX - cluster.greatest({first, 0}).x;
  }
  if (blockIdx.x % CLUSTER == 0 && threadIdx.x == 0) {
    token = min(token, VOCABULARY - 1ll);  // only NaN among the scores can lead beyond
    if (draw.seen) draw.seen[row * VOCABULARY + token] = true;
    draw.tokens[row] = draw.running[row] ? token : draw.pad;
    for (int end = 0; end < draw.end_count; end++) draw.running[row] &= token != draw.ends[end];
  }
  sync_cluster();  // a block's memory must outlive the others' reads of it
}
