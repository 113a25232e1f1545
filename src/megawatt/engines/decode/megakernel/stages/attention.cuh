// GQA decode attention over the paged KV cache, split as in Flash-Decoding. The cached keys and values are in the ring
// before the queries exist. A team of warps takes 16 keys of a slot at a time, one from each row, and each of its warps
// a slice of the values. The teams' results are merged in shared memory, and the splits' through a buffer.
#pragma once

#include "stages/head.cuh"
#include "stages/softmax.cuh"

struct AttentionConfig {
  Param first_block, out, split_out;
  HeadsConfig q, k, v, gate;
  NormConfig q_norm, k_norm, v_norm;
  RopeConfig rope;
  int heads, kv_heads, group, max_splits, max_unsplit_keys, window = 0;  // `group` query heads go together
  float scale, softcap = 0;
  bool appends;
  Param sinks, keys, values, page_table, table_pitch;
};

template <AttentionConfig C>
struct Attention {
  static constexpr int D = C.q.width, GROUPS = C.heads / C.group, TASKS = ROWS * GROUPS;
  // A row of a slot holds consecutive keys of one page, or their values.
  static constexpr int KEYS_PER_ROW = ROW_BYTES / ceil_power_of_two(2 * D), KEYS_PER_SLOT = TILE_ROWS * KEYS_PER_ROW;
  static constexpr int TEAM_WARPS = ceil_power_of_two(ceil_div(D, 128)), TEAMS = CONSUMER_WARPS / TEAM_WARPS;
  static constexpr int SLICE = D / TEAM_WARPS, PART = COLUMNS / ROWS * C.group * D / 4;  // vectors of a split's result
  static_assert(PAGE_TOKENS % KEYS_PER_ROW == 0 && (C.max_splits == 1 || TASKS * C.max_splits <= BLOCKS));
  using Head = HeadFragment<D, C.rope>;
  using Words = typename Head::Words;
  using Softmax = WarpSoftmax<D, SLICE, C.scale, C.softcap>;
  Params params;

  // attention.py bounds its size.
  struct Scratch {
    alignas(16) float acc[TEAMS][C.group][D + 4];
    alignas(16) u32 q[C.group][D / 2 + 4], new_key[D / 2], new_value[D / 2];
    float row_max[TEAMS][8], row_sum[TEAMS][8];
  };

  // One block's part: a group of query heads of one column, and a range of its cached keys.
  struct Split {
    int task, index, count, column, first_head, kv_head, row, length;
    int oldest, first_key, end_key;  // `first_key` begins a row of a slot, and so may lie before `oldest`

    DEVICE Split(const DecodeArgs& args, int work) : task(work % TASKS), index(work / TASKS) {
      column = task / GROUPS, first_head = task % GROUPS * C.group, kv_head = first_head / (C.heads / C.kv_heads);
      row = args.rows[column], length = args.lengths[column];
      oldest = C.window ? max(length + 1 - C.window, 0) : 0;
      first_key = oldest / KEYS_PER_ROW * KEYS_PER_ROW, end_key = length, count = 1;
      if (const int keys = length - first_key; C.max_splits > 1 && length - oldest > C.max_unsplit_keys) {
        const int each = round_up(ceil_div(keys, min(ceil_div(keys, KEYS_PER_SLOT), C.max_splits)), KEYS_PER_ROW);
        count = ceil_div(keys, each), first_key += index * each, end_key = min(first_key + each, length);
      }
    }
  };

  template <typename Visit>
  DEVICE void for_each_split(const Block& block, Visit visit) const {
#pragma unroll 1
    for (int work = first_tile(params.integer(C.first_block)); work < TASKS * C.max_splits; work += BLOCKS)
      if (const Split split(block.args, work); split.index < split.count && block.is_active(split.column)) visit(split);
  }

  DEVICE int page_of(const Split& split, int key) const {
    return load_bits(params.pointer<const int>(C.page_table) + split.row * params.integer(C.table_pitch) +
                     key / PAGE_TOKENS);
  }

  DEVICE u32* cached(Param pages, const Split& split, int page, int key) const {
    return params.pointer<u32>(pages) +
           (((long long)page * C.kv_heads + split.kv_head) * PAGE_TOKENS + key % PAGE_TOKENS) * (D / 2);
  }

  DEVICE void load(Producer& producer) const {
    for_each_split(producer, [&](const Split& split) { load_split(producer, split); });
  }

  DEVICE void load_split(Producer& producer, const Split& split) const {
    prefetch_norm<C.q_norm>(params, D), prefetch_norm<C.k_norm>(params, D), prefetch_norm<C.v_norm>(params, D);
    const int own = producer.row * KEYS_PER_ROW;
    int next_page = page_of(split, min(split.first_key + own, split.length));
#pragma unroll 1
    for (int start = split.first_key; start < split.end_key; start += KEYS_PER_SLOT) {
      const int key = start + own, page = next_page, bytes = max(min(split.end_key - key, KEYS_PER_ROW), 0) * 2 * D;
      next_page = page_of(split, min(key + KEYS_PER_SLOT, split.length));
      producer.load_rows<KEYS_PER_ROW * 2 * D>(cached(C.keys, split, page, key), bytes);
      producer.load_rows<KEYS_PER_ROW * 2 * D>(cached(C.values, split, page, key), bytes);
    }
  }

  DEVICE void compute(Consumer& consumer) const {
    for_each_split(consumer, [&](const Split& split) {
      Scratch& smem = consumer.scratch<Scratch>();
      prepare_heads(consumer, split, smem);
      sync_consumers();
      attend(consumer, split, smem);
      sync_consumers();
#pragma unroll 1
      for (int i = threadIdx.x; i < C.group * D / 4; i += CONSUMER_THREADS)
        merge(consumer, split, smem, i / (D / 4), i % (D / 4));
      sync_consumers();
    });
  }

  // The first warps prepare a query each. In the first split, the last two prepare the new key and value.
  DEVICE void prepare_heads(Consumer& consumer, const Split& split, Scratch& smem) const {
    const bool has_q = warp_index() < C.group;
    const bool has_k = split.index == 0 && warp_index() == 7, has_v = split.index == 0 && warp_index() == 6;
    if (!(has_q || has_k || has_v)) return;
    const int page = page_of(split, split.length);
    const Words cos = Words::template of_angles<C.rope.cos>(params, consumer.args.positions[split.column]);
    const Words sin = Words::template of_angles<C.rope.sin>(params, consumer.args.positions[split.column]);
    const Words q_weights = weights<C.q_norm.weight>(), q_biases = weights<C.q_norm.bias>();
    const Words kv_weights = has_k ? weights<C.k_norm.weight>() : weights<C.v_norm.weight>();
    const Words kv_biases = has_k ? weights<C.k_norm.bias>() : weights<C.v_norm.bias>();
    const u32* q = head_words<C.q>(consumer, params, split.column, split.first_head + warp_index());
    const u32* kv = has_k ? head_words<C.k>(consumer, params, split.column, split.kv_head)
                          : head_words<C.v>(consumer, params, split.column, split.kv_head);
    u32 words[2 * Head::WORDS];
    poll(words, consumer.timeout, [&](int i) {
      const bool is_q = i < Head::WORDS, is_wanted = (is_q ? has_q : has_k || has_v) && Head::has(i % Head::WORDS);
      return is_wanted ? (is_q ? q : kv) + Head::word(i % Head::WORDS) : nullptr;
    });
    if (has_q) {
      Head head(words);
      head.template normalize<C.q_norm>(q_weights, q_biases), head.rotate(cos, sin), head.store(smem.q[warp_index()]);
    }
    if (has_k || has_v) {
      Head head(words + Head::WORDS);
      if (has_k) head.template normalize<C.k_norm>(kv_weights, kv_biases), head.rotate(cos, sin);
      else head.template normalize<C.v_norm>(kv_weights, kv_biases);
      head.store(has_k ? smem.new_key : smem.new_value);
      if (C.appends && split.first_head % (C.heads / C.kv_heads) == 0)
        head.store(has_k ? cached(C.keys, split, page, split.length) : cached(C.values, split, page, split.length));
    }
  }

  template <Param P>
  DEVICE Words weights() const { return Words::template of_weights<P>(params); }

  DEVICE void attend(Consumer& consumer, const Split& split, Scratch& smem) const {
    const int team = warp_index() / TEAM_WARPS, first_dim = warp_index() % TEAM_WARPS * SLICE;
    const u32* q = smem.q[min(lane() / 4, C.group - 1)];
    Softmax softmax;
    if (split.index == 0 && team == TEAMS - 1) {  // the new token, as 16 rows that are all the same
      const int half = lane() / 16 * 16;
      softmax.update(q, shared_address(smem.new_key) + half, shared_address(smem.new_value) + half + 2 * first_dim, 0,
                     1);
    }
    attend_to_cache(consumer, split, softmax, q, first_dim, team, TEAMS, [](int) { return true; });
    store_team<C.group>(smem, softmax, team, first_dim);
  }

  // This warp takes one in `turns` of the sets of 16 keys, from set `next` on. Its lane's query gets the keys it `sees`.
  template <typename Sees>
  static DEVICE void attend_to_cache(Consumer& consumer, const Split& split, Softmax& softmax, const u32* q,
                                     int first_dim, int next, int turns, Sees sees) {
    LoadPipeline& pipeline = consumer.pipeline;
#pragma unroll 1
    for (int start = split.first_key; start < split.end_key; start += KEYS_PER_SLOT, next -= KEYS_PER_ROW) {
      const int k_slot = pipeline.consumer_wait(consumer.timeout), v_slot = pipeline.consumer_wait(consumer.timeout);
#pragma unroll 1
      for (; next < KEYS_PER_ROW; next += turns) {
        const int key = start + next, offset = next * 2 * D;
        if (key < split.end_key)
          softmax.update(q, pipeline.ldmatrix_address(k_slot) + offset,
                         pipeline.ldmatrix_address(v_slot) + offset + 2 * first_dim, key < split.oldest,
                         ceil_div(split.end_key - key, KEYS_PER_ROW),
                         [&](int row) { return sees(key + row * KEYS_PER_ROW); });
      }
      pipeline.consumer_release(k_slot), pipeline.consumer_release(v_slot);
    }
  }

  template <int QUERIES, typename Shared>
  static DEVICE void store_team(Shared& smem, const Softmax& softmax, int team, int first_dim) {
    const float row_sum = warp_reduce_sum<4>(softmax.row_sum);
    if (first_dim == 0 && lane() % 4 == 0)
      smem.row_max[team][lane() / 4] = softmax.row_max, smem.row_sum[team][lane() / 4] = row_sum;
#pragma unroll
    for (int i = 0; i < SLICE / 4; i++)
      if (const int query = lane() % 4 * 2 + i % 2; query < QUERIES)
        smem.acc[team][query][first_dim + i / 2 * 8 + lane() / 4] = softmax.acc[i / 4][i % 4];
  }

  // Merges the teams' results for four elements, and then the splits', which divide the heads between them for that.
  DEVICE void merge(Consumer& consumer, const Split& split, const Scratch& smem, int head, int quad) const {
    const auto sink = Element<C.sinks>::load(params, split.first_head + head);
    Gates gates = start_gates(consumer, split.column, split.first_head + head, quad);
    PartialAttention result = PartialAttention::merge<TEAMS + bool(C.sinks)>([&](int i) -> PartialAttention {
      if (i < TEAMS)
        return {reinterpret_cast<const float4*>(smem.acc[i][head])[quad], smem.row_max[i][head], smem.row_sum[i][head]};
      return split.index ? PartialAttention{} : PartialAttention{{}, sink.value() * LOG2_E, 1};
    });
    if (C.max_splits > 1 && split.count > 1) {
      store_relaxed(part(consumer, split, split.index, head, quad), result.packed());
      if (head % split.count != split.index) return;
      result = merge_splits(consumer, split, head, quad);
    }
    store_output(consumer, split.column, split.first_head + head, quad, result, gates);
  }

  // Returns where a split puts its result for one of its queries.
  DEVICE uint4* part(const Block& block, const Split& split, int index, int query, int quad) const {
    uint4* parts = reinterpret_cast<uint4*>(block.buffer(params.integer(C.split_out)));
    return parts + (index * TASKS + split.task) * PART + query * (D / 4) + quad;
  }

  // A part has this one reader, which resets it for a later step. So a step pays only for the parts that it uses.
  DEVICE PartialAttention merge_splits(Consumer& consumer, const Split& split, int query, int quad) const {
    uint4 packed[C.max_splits];
    uint4* first = part(consumer, split, 0, query, quad);
    __builtin_assume(first != nullptr);
    poll<false>(packed, consumer.timeout, [&](int i) { return i < split.count ? first + i * TASKS * PART : nullptr; });
#pragma unroll
    for (int i = 0; i < C.max_splits; i++)
      if (i < split.count) store_relaxed(first + i * TASKS * PART, {SENTINEL, SENTINEL, SENTINEL, SENTINEL});
    return PartialAttention::merge<C.max_splits>([&](int i) {
      return i < split.count ? PartialAttention::from_packed(packed[i]) : PartialAttention{};
    });
  }

  struct Gates {
    EarlyWord low, high;
  };

  DEVICE Gates start_gates(const Block& block, int column, int head, int quad) const {
    Gates gates = {};
    if constexpr (C.gate.buffer) {
      const u32* words = head_words<C.gate>(block, params, column, head) + 2 * quad;
      gates = {{words}, {words + 1}}, gates.low.start(), gates.high.start();
    }
    return gates;
  }

  DEVICE void store_output(
      Consumer& consumer, int column, int head, int quad, PartialAttention result, Gates& gates) const {
    if constexpr (C.gate.buffer) {
      const float2 low = unpack(gates.low.wait(consumer.timeout)), high = unpack(gates.high.wait(consumer.timeout));
      float4& y = result.acc;
      y = {y.x * sigmoid(low.x), y.y * sigmoid(low.y), y.z * sigmoid(high.x), y.w * sigmoid(high.y)};
    }
    u32* dst = consumer.buffer(params.integer(C.out)) + (column * C.heads + head) * (D / 2) + 2 * quad;
    store_relaxed(dst, result.packed().x), store_relaxed(dst + 1, result.packed().y);
  }
};
