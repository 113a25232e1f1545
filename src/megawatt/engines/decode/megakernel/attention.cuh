// Attention for one share. Its old keys and values are in the ring before its queries exist. Each warp keeps a softmax
// of its own, over 16 keys of each page at a time: one from each line.
#pragma once

#include "worker.cuh"

constexpr float LOWEST = -3e38f;

// A lane has two neighbours from each half of a head, which are what the rotation mixes.
struct Halves {
  float2 low, high;

  static DEVICE bool in_head() { return lane() < HEAD / 4; }
  static DEVICE int word(int half) { return half * HEAD / 4 + lane(); }
  static DEVICE Halves of(const u32* words) { return {unpack(words[0]), unpack(words[1])}; }

  static DEVICE Halves load(const u16* head) {
    const u32* words = reinterpret_cast<const u32*>(head);
    return in_head() ? Halves{unpack(__ldg(words + word(0))), unpack(__ldg(words + word(1)))} : Halves{};
  }

  DEVICE void store(void* head) const {
    if (!in_head()) return;
    static_cast<u32*>(head)[word(0)] = Half::pack(low.x, low.y);
    static_cast<u32*>(head)[word(1)] = Half::pack(high.x, high.y);
  }

  DEVICE float dot(Halves other) const {
    return sum_of_lanes(low.x * other.low.x + low.y * other.low.y + high.x * other.high.x + high.y * other.high.y);
  }

  DEVICE Halves normed(Halves weight, float eps) const {
    const float factor = rsqrtf(dot(*this) * (1.f / HEAD) + eps);
    return {{low.x * factor * weight.low.x, low.y * factor * weight.low.y},
            {high.x * factor * weight.high.x, high.y * factor * weight.high.y}};
  }

  DEVICE Halves rotated(Halves cos, Halves sin) const {
    return {{low.x * cos.low.x - high.x * sin.low.x, low.y * cos.low.y - high.y * sin.low.y},
            {high.x * cos.high.x + low.x * sin.high.x, high.y * cos.high.y + low.y * sin.high.y}};
  }
};

// A warp makes one head's query, and its score against the latest key. The first split also appends to the cache.
DEVICE void open_head(Worker& worker, const Layer& layer, const Mail& mail, const Share& share) {
  const Step& step = worker.step;
  const long long position = step.length - worker.desk.starts[share.row];
  const Halves cos = Halves::load(step.cos + position * HEAD), sin = Halves::load(step.sin + position * HEAD);
  Halves q_weight, k_weight;
  if constexpr (HEAD_NORMS) q_weight = Halves::load(layer.q_norm), k_weight = Halves::load(layer.k_norm);
  const int heads[] = {share.kv_head * GROUP + own_warp(), HEADS + share.kv_head, HEADS + KV_HEADS + share.kv_head};
  u32 words[6];
  receive(words, worker.patience, [&](int i) {
    return Halves::in_head() ? &mail.qkv[share.row][heads[i / 2] * HEAD / 2 + Halves::word(i % 2)] : nullptr;
  });
  Halves q = Halves::of(words), k = Halves::of(words + 2);
  const Halves v = Halves::of(words + 4);
  if constexpr (HEAD_NORMS) q = q.normed(q_weight, step.eps), k = k.normed(k_weight, step.eps);
  q = q.rotated(cos, sin), k = k.rotated(cos, sin);

  Heads& desk = worker.desk.heads;
  q.store(desk.queries[own_warp()]);
  const float score = q.dot(k) * step.scale;
  desk.tops[WARPS][own_warp()] = share.split == 0 ? score : LOWEST, desk.totals[WARPS][own_warp()] = share.split == 0;
  if (float2* sums = reinterpret_cast<float2*>(desk.sums[WARPS][own_warp()]); Halves::in_head())
    sums[Halves::word(0)] = share.split ? float2{} : v.low, sums[Halves::word(1)] = share.split ? float2{} : v.high;
  if (share.split == 0 && own_warp() == 0)
    k.store(layer.keys + share.offset(step, step.length)), v.store(layer.values + share.offset(step, step.length));
}

// The first eight rows of a product are the heads, and the rest are not used.
struct Softmax {
  u32 queries[HEAD / 8];
  float sums[HEAD / 8][4] = {}, top = LOWEST, total = 0;

  // The key of line i is real if i * LINE_KEYS < `left`. The others may hold anything.
  DEVICE void absorb(u32 keys, u32 values, int left, float scale) {
    float scores[2][4] = {}, weights[4], peak = top;
#pragma unroll
    for (int i = 0; i < HEAD / 16; i++) {
      const Square k = load_square(keys + 32 * i), q = {queries[2 * i], 0, queries[2 * i + 1], 0};
      mma<Half>(scores[0], q, k.x, k.z), mma<Half>(scores[1], q, k.y, k.w);
    }
    u32 masks[2] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool real = (i / 2 * 8 + lane() % 4 * 2 + i % 2) * LINE_KEYS < left;
      masks[i / 2] |= real ? 0xffffu << 16 * (i % 2) : 0;
      weights[i] = real ? scores[i / 2][i % 2] * scale : -infinity(), peak = fmaxf(peak, weights[i]);
    }
    for (int apart = 1; apart <= 2; apart++) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
    const float decay = quick_exp2(top - peak);
    top = peak, total *= decay;
    for (float& weight : weights) total += weight = quick_exp2(weight - top);
    const Square p = {Half::pack(weights[0], weights[1]), 0, Half::pack(weights[2], weights[3]), 0};
#pragma unroll
    for (int i = 0; i < HEAD / 16; i++) {
      const Square v = load_square<true>(values + 32 * i);
#pragma unroll
      for (int j = 0; j < 4; j++) sums[2 * i + j / 2][j % 2] *= decay;
      mma<Half>(sums[2 * i], p, v.x & masks[0], v.y & masks[1]);
      mma<Half>(sums[2 * i + 1], p, v.z & masks[0], v.w & masks[1]);
    }
  }
};

DEVICE void attend_to_cache(Worker& worker, const Share& share) {
  Heads& desk = worker.desk.heads;
  const int head = lane() / 4;
  Softmax softmax;
#pragma unroll
  for (int i = 0; i < HEAD / 8; i++) softmax.queries[i] = desk.queries[min(head, GROUP - 1)][4 * i + lane() % 4];
#pragma unroll 1
  for (int start = share.first; start < share.end; start += PAGE_KEYS) {
    Ring& ring = worker.ring;
    const int keys = ring.take(worker.patience), values = ring.take(worker.patience);
#pragma unroll 1
    for (int key = own_warp(); key < min(LINE_KEYS, share.end - start); key += WARPS) {
      const int offset = key * 2 * HEAD, left = share.end - start - key;
      softmax.absorb(ring.corner(keys) + offset, ring.corner(values) + offset, left, worker.step.scale);
    }
    ring.give_back(keys), ring.give_back(values);
  }
  const float total = sum_of_lanes<4>(softmax.total);
  if (head >= GROUP) return;
  desk.tops[own_warp()][head] = softmax.top, desk.totals[own_warp()][head] = total;
#pragma unroll
  for (int i = 0; i < HEAD / 8; i++)
    reinterpret_cast<float2*>(desk.sums[own_warp()][head])[4 * i + lane() % 4] =
        {softmax.sums[i][0], softmax.sums[i][1]};
}

// Four values of a head, as their weighted mean over some keys.
struct Part {
  float4 sums;
  float top, total;

  static DEVICE Part of(uint4 letter) {
    const float2 low = unpack(letter.x), high = unpack(letter.y);
    return {{low.x, low.y, high.x, high.y}, __uint_as_float(letter.z), 1};
  }

  template <int COUNT, typename Source>
  static DEVICE uint4 merged(Source part) {
    float top = LOWEST, total = 0;
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) top = fmaxf(top, part(i).top);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const Part own = part(i);
      const float factor = quick_exp2(own.top - top);
      total += factor * own.total;
      sums.x += factor * own.sums.x, sums.y += factor * own.sums.y;
      sums.z += factor * own.sums.z, sums.w += factor * own.sums.w;
    }
    const float factor = reciprocal(total);
    const u32 lse = __float_as_uint(top + __log2f(total));
    return {Half::pack(sums.x * factor, sums.y * factor), Half::pack(sums.z * factor, sums.w * factor), lse, 0};
  }
};

// The splits of a group share out its heads, to merge them.
DEVICE void close_heads(Worker& worker, Mail& mail, const Share& share) {
  const Heads& desk = worker.desk.heads;
  const int head = threadIdx.x / (HEAD / 4), quad = threadIdx.x % (HEAD / 4);
  uint4 result = Part::merged<WARPS + 1>([&](int i) {
    return Part{reinterpret_cast<const float4*>(desk.sums[i][head])[quad], desk.tops[i][head], desk.totals[i][head]};
  });
  if (SPLITS > 1 && share.splits > 1) {
    send(&mail.shares[share.split * GROUPS + share.group][head][quad], result);
    if (head % share.splits != share.split) return;
    uint4 letters[SPLITS];
    receive(letters, worker.patience, [&](int i) {
      return i < share.splits ? &mail.shares[i * GROUPS + share.group][head][quad] : nullptr;
    });
    result = Part::merged<SPLITS>([&](int i) { return i < share.splits ? Part::of(letters[i]) : Part{{}, LOWEST, 0}; });
  }
  u32* to = &mail.attended[share.row][(share.kv_head * GROUP + head) * HEAD / 2 + 2 * quad];
  send(to, result.x), send(to + 1, result.y);
}

DEVICE void attend(Worker& worker, const Layer& layer, Mail& mail, const Share& share) {
  if (own_warp() < GROUP) open_head(worker, layer, mail, share);
  sync_workers();
  attend_to_cache(worker, share);
  sync_workers();
  if (threadIdx.x < GROUP * HEAD / 4) close_heads(worker, mail, share);
  if constexpr (SHARES > BLOCKS) sync_workers();  // another share may follow
}
