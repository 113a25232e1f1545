// Attention for consecutive tokens of one row. The eight queries of an MMA are one head's columns, so the cached keys
// and values are read once for all of them, and the teams divide both the heads and the keys between them.
//
// No block reads what another appends. Each prepares all of the new keys itself, and attends to them causally in shared
// memory. A long row is split by its keys, and a short one by its heads, which needs no merge between blocks.
#pragma once

#include "stages/attention.cuh"

using DraftAttentionConfig = AttentionConfig;

template <AttentionConfig C>
struct DraftAttention : Attention<C> {
  using Base = Attention<C>;
  using Base::D, Base::GROUPS, Base::SLICE, Base::TEAMS, Base::params;
  using Head = typename Base::Head;
  using Words = typename Base::Words;
  static constexpr int QUADS = D / 4, PITCH = D / 2 + 4;
  static_assert(COLUMNS <= CONSUMER_WARPS && C.group <= TEAMS);

  // attention.py bounds its size.
  struct Scratch {
    alignas(16) float acc[TEAMS][COLUMNS][D + 4];
    alignas(16) u32 q[C.group][COLUMNS][PITCH], new_keys[COLUMNS][PITCH], new_values[COLUMNS][PITCH];
    float row_max[TEAMS][8], row_sum[TEAMS][8];
  };

  // The part of the first column, whose window reaches back the furthest.
  struct Split : Base::Split {
    int heads = C.group;

    // Team t has head t % heads. Those of one head take turns at its sets of 16 keys.
    DEVICE int teams_per_head() const { return heads == 1 ? TEAMS : TEAMS / C.group; }
  };

  template <typename Visit>
  DEVICE void for_each_split(const Block& block, Visit visit) const {
    constexpr int PARTS = const_max(C.max_splits, C.group);
#pragma unroll 1
    for (int work = first_tile(params.integer(C.first_block)); work < GROUPS * PARTS; work += BLOCKS) {
      Split split = {{block.args, work}};
      if (split.length - split.oldest <= C.max_unsplit_keys && split.index < C.group)
        split.first_head += split.index, split.heads = 1, split.index = 0;
      if (split.index < split.count) visit(split);
    }
  }

  DEVICE void load(Producer& producer) const {
    for_each_split(producer, [&](const Split& split) { this->load_split(producer, split); });
  }

  DEVICE void compute(Consumer& consumer) const {
    for_each_split(consumer, [&](const Split& split) {
      Scratch& smem = consumer.scratch<Scratch>();
      if (warp_index() < COLUMNS) prepare_heads(consumer, split, smem);
      sync_consumers();
      attend(consumer, split, smem);
      sync_consumers();
      merge(consumer, split, smem);
      sync_consumers();
    });
  }

  // A warp prepares one column's queries, and in the first split its key and value. An unused column's are finite.
  DEVICE void prepare_heads(Consumer& consumer, const Split& split, Scratch& smem) const {
    constexpr int WORDS = Head::WORDS, K = C.group, V = C.group + 1;
    const int column = warp_index(), own = min(column, consumer.args.columns - 1), key = split.length + own;
    const int page = this->page_of(split, key);
    const Words cos = Words::template of_angles<C.rope.cos>(params, consumer.args.positions[own]);
    const Words sin = Words::template of_angles<C.rope.sin>(params, consumer.args.positions[own]);
    const NormWords<C.q_norm> q_norm(params);
    const NormWords<C.k_norm> k_norm(params);
    const NormWords<C.v_norm> v_norm(params);
    u32 words[(C.group + 2) * WORDS];
    poll(words, consumer.timeout, [&](int i) -> const u32* {
      const int part = i / WORDS, word = Head::word(i % WORDS);
      if (column != own || !Head::has(i % WORDS) || (part < K ? part >= split.heads : split.index > 0)) return nullptr;
      return word + (part < K    ? head_words<C.q>(consumer, params, column, split.first_head + part)
                     : part == K ? head_words<C.k>(consumer, params, column, split.kv_head)
                                 : head_words<C.v>(consumer, params, column, split.kv_head));
    });
#pragma unroll
    for (int i = 0; i < C.group; i++)
      if (i < split.heads) {
        Head q = q_norm.applied_to(words + i * WORDS);
        q.rotate(cos, sin), q.store(smem.q[i][column]);
      }
    if (split.index > 0) return;
    Head k = k_norm.applied_to(words + K * WORDS), v = v_norm.applied_to(words + V * WORDS);
    k.rotate(cos, sin), k.store(smem.new_keys[column]), v.store(smem.new_values[column]);
    if (C.appends && column == own && split.first_head % (C.heads / C.kv_heads) == 0)
      k.store(this->cached(C.keys, split, page, key)), v.store(this->cached(C.values, split, page, key));
  }

  template <NormConfig N>
  struct NormWords {
    Words weights, biases;

    DEVICE NormWords(Params params)
        : weights(Words::template of_weights<N.weight>(params)), biases(Words::template of_weights<N.bias>(params)) {}

    DEVICE Head applied_to(const u32* words) const {
      Head head(words);
      head.template normalize<N>(weights, biases);
      return head;
    }
  };

  DEVICE void attend(Consumer& consumer, const Split& split, Scratch& smem) const {
    const int team = warp_index() / Base::TEAM_WARPS, first_dim = warp_index() % Base::TEAM_WARPS * SLICE;
    const int head = split.heads == 1 ? 0 : team % C.group, turn = split.heads == 1 ? team : team / C.group;
    const int column = min(lane() / 4, COLUMNS - 1), turns = split.teams_per_head();
    const int oldest = C.window ? split.length + column + 1 - C.window : 0;  // of the keys that this lane's query sees
    const u32* q = smem.q[head][column];
    typename Base::Softmax softmax;
    if (split.index == 0 && turn == turns - 1) {
      const int row = lane() % COLUMNS, half = lane() / 16 * 16;
      softmax.update(q, shared_address(smem.new_keys[row]) + half,
                     shared_address(smem.new_values[row]) + half + 2 * first_dim, 0, consumer.args.columns,
                     [&](int key) { return key <= column && split.length + key >= oldest; });
    }
    Base::attend_to_cache(consumer, split, softmax, q, first_dim, turn < turns ? turn : 1 << 30, turns,
                          [&](int key) { return !C.window || key >= oldest; });
    Base::template store_team<COLUMNS>(smem, softmax, team, first_dim);
  }

  // Query i is head i / COLUMNS of column i % COLUMNS. A block stores all its parts before it waits for another's.
  DEVICE void merge(Consumer& consumer, const Split& split, const Scratch& smem) const {
    const bool is_split = C.max_splits > 1 && split.count > 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < split.heads * COLUMNS * QUADS; i += CONSUMER_THREADS) {
      const int query = i / QUADS, quad = i % QUADS, head = query / COLUMNS, column = query % COLUMNS;
      if (column >= consumer.args.columns) continue;
      const auto sink = Element<C.sinks>::load(params, split.first_head + head);
      auto gates = this->start_gates(consumer, column, split.first_head + head, quad);
      const PartialAttention result = PartialAttention::merge<TEAMS + bool(C.sinks)>([&](int turn) -> PartialAttention {
        if (turn == TEAMS) return split.index ? PartialAttention{} : PartialAttention{{}, sink.value() * LOG2_E, 1};
        if (turn >= split.teams_per_head()) return {};
        const int team = turn * split.heads + head;
        return {reinterpret_cast<const float4*>(smem.acc[team][column])[quad], smem.row_max[team][column],
                smem.row_sum[team][column]};
      });
      if (is_split) store_relaxed(this->part(consumer, split, split.index, query, quad), result.packed());
      else this->store_output(consumer, column, split.first_head + head, quad, result, gates);
    }
    if (!is_split) return;
#pragma unroll 1
    for (int i = threadIdx.x;; i += CONSUMER_THREADS) {
      const int query = i / QUADS * split.count + split.index, quad = i % QUADS;
      const int head = split.first_head + query / COLUMNS, column = query % COLUMNS;
      if (query >= C.group * COLUMNS) break;
      if (column >= consumer.args.columns) continue;
      auto gates = this->start_gates(consumer, column, head, quad);
      this->store_output(consumer, column, head, quad, this->merge_splits(consumer, split, query, quad), gates);
    }
  }
};
