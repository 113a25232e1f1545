// GQA decode attention for one KV split, as in Flash-Decoding. The cached keys and values are in the pipeline before
// the queries exist. Each warp runs its own online softmax over 16 keys of a stage at a time, one from each row. The
// warps' results are merged in shared memory, and the splits' by their log-sum-exp, through the activation buffers.
#pragma once

#include "consumer.cuh"

constexpr float LOWEST = -3e38f;

// One head's vector across a warp. A lane holds two adjacent elements of each half, which are those that RoPE mixes.
struct HeadFragment {
  float2 low, high;

  static DEVICE bool lane_active() { return lane() < HEAD_DIM / 4; }
  static DEVICE int word(int half) { return half * HEAD_DIM / 4 + lane(); }
  static DEVICE HeadFragment from_words(const u32* words) { return {unpack(words[0]), unpack(words[1])}; }

  static DEVICE HeadFragment load(const u16* head) {
    const u32* words = reinterpret_cast<const u32*>(head);
    return lane_active() ? HeadFragment{unpack(__ldg(words + word(0))), unpack(__ldg(words + word(1)))}
                         : HeadFragment{};
  }

  DEVICE void store(void* head) const {
    if (!lane_active()) return;
    static_cast<u32*>(head)[word(0)] = Half::pack(low.x, low.y);
    static_cast<u32*>(head)[word(1)] = Half::pack(high.x, high.y);
  }

  DEVICE float dot(HeadFragment other) const {
    return warp_reduce_sum(low.x * other.low.x + low.y * other.low.y + high.x * other.high.x + high.y * other.high.y);
  }

  DEVICE HeadFragment rms_norm(HeadFragment weight, float eps) const {
    const float rstd = rsqrtf(dot(*this) * (1.f / HEAD_DIM) + eps);
    return {{low.x * rstd * weight.low.x, low.y * rstd * weight.low.y},
            {high.x * rstd * weight.high.x, high.y * rstd * weight.high.y}};
  }

  DEVICE HeadFragment rope(HeadFragment cos, HeadFragment sin) const {
    return {{low.x * cos.low.x - high.x * sin.low.x, low.y * cos.low.y - high.y * sin.low.y},
            {high.x * cos.high.x + low.x * sin.high.x, high.y * cos.high.y + low.y * sin.high.y}};
  }
};

// A warp prepares one head's query. Only the first split attends to the new token, and appends it to the KV cache.
DEVICE void attend_to_new_token(
    DecodeConsumer& consumer, const LayerParams& layer, const LayerActivations& acts, const DecodeSplit& split) {
  const DecodeArgs& args = consumer.args;
  const long long position = args.length - consumer.smem.starts[split.seq];
  const HeadFragment cos = HeadFragment::load(args.cos + position * HEAD_DIM);
  const HeadFragment sin = HeadFragment::load(args.sin + position * HEAD_DIM);
  HeadFragment q_weight, k_weight;
  if constexpr (QK_NORM) q_weight = HeadFragment::load(layer.q_norm), k_weight = HeadFragment::load(layer.k_norm);
  const int heads[] = {split.kv_head * GQA_GROUP + warp_index(), HEADS + split.kv_head,
                       HEADS + KV_HEADS + split.kv_head};
  u32 words[6];
  poll(words, consumer.timeout, [&](int i) {
    return HeadFragment::lane_active() ? &acts.qkv[split.seq][heads[i / 2] * HEAD_DIM / 2 + HeadFragment::word(i % 2)]
                                       : nullptr;
  });
  HeadFragment q = HeadFragment::from_words(words), k = HeadFragment::from_words(words + 2);
  const HeadFragment v = HeadFragment::from_words(words + 4);
  if constexpr (QK_NORM) q = q.rms_norm(q_weight, args.eps), k = k.rms_norm(k_weight, args.eps);
  q = q.rope(cos, sin), k = k.rope(cos, sin);

  AttentionStorage& smem = consumer.smem.attention;
  q.store(smem.q[warp_index()]);
  const float score = q.dot(k) * args.scale_log2;
  smem.row_max[CONSUMER_WARPS][warp_index()] = split.index == 0 ? score : LOWEST;
  smem.row_sum[CONSUMER_WARPS][warp_index()] = split.index == 0;
  if (float2* acc = reinterpret_cast<float2*>(smem.acc[CONSUMER_WARPS][warp_index()]); HeadFragment::lane_active()) {
    acc[HeadFragment::word(0)] = split.index ? float2{} : v.low;
    acc[HeadFragment::word(1)] = split.index ? float2{} : v.high;
  }
  if (split.index == 0 && warp_index() == 0) {
    k.store(layer.k_cache + split.cache_offset(args, args.length));
    v.store(layer.v_cache + split.cache_offset(args, args.length));
  }
}

// One warp's online softmax. The first eight rows of each MMA are the query heads, and the other eight are unused.
struct WarpSoftmax {
  u32 queries[HEAD_DIM / 8];
  float acc[HEAD_DIM / 8][4] = {}, row_max = LOWEST, row_sum = 0;

  // The key in row i of the stage is valid if i * KEYS_PER_ROW < `keys_left`. The others may hold anything.
  DEVICE void update(u32 k_smem, u32 v_smem, int keys_left, float scale_log2) {
    float scores[2][4] = {}, probs[4], new_max = row_max;
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) {
      const MmaFragment k = ldmatrix_x4(k_smem + 32 * i), q = {queries[2 * i], 0, queries[2 * i + 1], 0};
      // Each is [16 heads, 16 dims] @ [16 dims, 8 keys] -> [16 heads, 8 keys].
      mma<Half>(scores[0], q, k.x, k.z), mma<Half>(scores[1], q, k.y, k.w);
    }
    u32 masks[2] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool valid = (i / 2 * 8 + lane() % 4 * 2 + i % 2) * KEYS_PER_ROW < keys_left;
      masks[i / 2] |= valid ? 0xffffu << 16 * (i % 2) : 0;
      probs[i] = valid ? scores[i / 2][i % 2] * scale_log2 : -infinity(), new_max = fmaxf(new_max, probs[i]);
    }
    for (int offset = 1; offset <= 2; offset++) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, offset));
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max, row_sum *= rescale;
    for (float& prob : probs) row_sum += prob = fast_exp2(prob - row_max);
    const MmaFragment p = {Half::pack(probs[0], probs[1]), 0, Half::pack(probs[2], probs[3]), 0};
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) {
      const MmaFragment v = ldmatrix_x4<true>(v_smem + 32 * i);
#pragma unroll
      for (int j = 0; j < 4; j++) acc[2 * i + j / 2][j % 2] *= rescale;
      // Each is [16 heads, 16 keys] @ [16 keys, 8 dims] -> [16 heads, 8 dims].
      mma<Half>(acc[2 * i], p, v.x & masks[0], v.y & masks[1]);
      mma<Half>(acc[2 * i + 1], p, v.z & masks[0], v.w & masks[1]);
    }
  }
};

DEVICE void attend_to_cache(DecodeConsumer& consumer, const DecodeSplit& split) {
  AttentionStorage& smem = consumer.smem.attention;
  const int head = lane() / 4;
  WarpSoftmax softmax;
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 8; i++) softmax.queries[i] = smem.q[min(head, GQA_GROUP - 1)][4 * i + lane() % 4];
#pragma unroll 1
  for (int start = split.first_key; start < split.end_key; start += KEYS_PER_STAGE) {
    LoadPipeline& pipeline = consumer.pipeline;
    const int k_stage = pipeline.consumer_wait(consumer.timeout), v_stage = pipeline.consumer_wait(consumer.timeout);
#pragma unroll 1
    for (int key = warp_index(); key < min(KEYS_PER_ROW, split.end_key - start); key += CONSUMER_WARPS) {
      const int offset = key * 2 * HEAD_DIM, keys_left = split.end_key - start - key;
      softmax.update(pipeline.ldmatrix_address(k_stage) + offset, pipeline.ldmatrix_address(v_stage) + offset,
                     keys_left, consumer.args.scale_log2);
    }
    pipeline.consumer_release(k_stage), pipeline.consumer_release(v_stage);
  }
  const float row_sum = warp_reduce_sum<4>(softmax.row_sum);
  if (head >= GQA_GROUP) return;
  smem.row_max[warp_index()][head] = softmax.row_max, smem.row_sum[warp_index()][head] = row_sum;
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 8; i++)
    reinterpret_cast<float2*>(smem.acc[warp_index()][head])[4 * i + lane() % 4] =
        {softmax.acc[i][0], softmax.acc[i][1]};
}

// The online softmax state of four elements of a head, over some of the keys.
struct PartialAttention {
  float4 acc;
  float row_max, row_sum;

  static DEVICE PartialAttention from_packed(uint4 packed) {
    const float2 low = unpack(packed.x), high = unpack(packed.y);
    return {{low.x, low.y, high.x, high.y}, __uint_as_float(packed.z), 1};
  }

  // Returns the merged, normalised output in x and y, and its base-2 log-sum-exp in z.
  template <int COUNT, typename Source>
  static DEVICE uint4 merge(Source partial) {
    float row_max = LOWEST, row_sum = 0;
    float4 acc = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) row_max = fmaxf(row_max, partial(i).row_max);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const PartialAttention part = partial(i);
      const float rescale = fast_exp2(part.row_max - row_max);
      row_sum += rescale * part.row_sum;
      acc.x += rescale * part.acc.x, acc.y += rescale * part.acc.y;
      acc.z += rescale * part.acc.z, acc.w += rescale * part.acc.w;
    }
    const float inv_sum = reciprocal(row_sum);
    const u32 lse = __float_as_uint(row_max + __log2f(row_sum));
    return {Half::pack(acc.x * inv_sum, acc.y * inv_sum), Half::pack(acc.z * inv_sum, acc.w * inv_sum), lse, 0};
  }
};

// Merges the warps' results, and then the splits'. The splits of a GQA group divide its heads for the second merge.
DEVICE void merge_partials(DecodeConsumer& consumer, LayerActivations& acts, const DecodeSplit& split) {
  const AttentionStorage& smem = consumer.smem.attention;
  const int head = threadIdx.x / (HEAD_DIM / 4), quad = threadIdx.x % (HEAD_DIM / 4);
  uint4 result = PartialAttention::merge<CONSUMER_WARPS + 1>([&](int i) {
    return PartialAttention{
        reinterpret_cast<const float4*>(smem.acc[i][head])[quad], smem.row_max[i][head], smem.row_sum[i][head]};
  });
  if (MAX_SPLITS > 1 && split.num_splits > 1) {
    store_relaxed(&acts.split_out[split.index * GROUPS + split.group][head][quad], result);
    if (head % split.num_splits != split.index) return;
    uint4 packed[MAX_SPLITS];
    poll(packed, consumer.timeout, [&](int i) {
      return i < split.num_splits ? &acts.split_out[i * GROUPS + split.group][head][quad] : nullptr;
    });
    result = PartialAttention::merge<MAX_SPLITS>([&](int i) {
      return i < split.num_splits ? PartialAttention::from_packed(packed[i]) : PartialAttention{{}, LOWEST, 0};
    });
  }
  u32* dst = &acts.attention_out[split.seq][(split.kv_head * GQA_GROUP + head) * HEAD_DIM / 2 + 2 * quad];
  store_relaxed(dst, result.x), store_relaxed(dst + 1, result.y);
}

DEVICE void attend(
    DecodeConsumer& consumer, const LayerParams& layer, LayerActivations& acts, const DecodeSplit& split) {
  if (warp_index() < GQA_GROUP) attend_to_new_token(consumer, layer, acts, split);
  sync_consumers();
  attend_to_cache(consumer, split);
  sync_consumers();
  if (threadIdx.x < GQA_GROUP * HEAD_DIM / 4) merge_partials(consumer, acts, split);
  if constexpr (TOTAL_SPLITS > BLOCKS) sync_consumers();  // another split may follow, and reuse the shared storage
}
