// A router's choice of experts. Every block makes it for itself, with a warp for each column.
#pragma once

#include "consumer.cuh"

struct RouterConfig {
  Param logits;
  int experts, top_k;
  bool normalizes, sigmoid;
  float scale;
  Param choice_bias, expert_scales;
};

// Both roles of a block meet here, after which the producers know which weights to load.
DEVICE void sync_on_routes() {
  asm volatile("bar.sync 2, %0;" ::"n"(CONSUMER_THREADS + 32 * PRODUCER_WARPS) : "memory");
}

template <RouterConfig R>
DEVICE void route_column(Consumer& consumer, Params params, int column) {
  constexpr int WORDS = ceil_div(R.experts, 64), INDEX_MASK = 511;
  static_assert(R.experts <= INDEX_MASK + 1);
  auto expert = [](int i) { return i / 2 * 64 + 2 * lane() + i % 2; };
  Routes& routes = consumer.smem.routes;
  Element<R.choice_bias> biases[2 * WORDS];
#pragma unroll
  for (int i = 0; i < 2 * WORDS; i++) {
    biases[i] = Element<R.choice_bias>::load(params, min(expert(i), R.experts - 1));
    if (expert(i) < R.experts) routes.ranks[column][expert(i)] = -1;
  }
  if (!consumer.is_active(column)) return;
  const u32* logits = consumer.buffer(params.integer(R.logits)) + column * buffer_pitch(R.experts);
  u32 words[WORDS], keys[2 * WORDS];
  poll(words, consumer.timeout, [&](int i) { return expert(2 * i) < R.experts ? logits + 32 * i + lane() : nullptr; });
  auto logit = [&](int i) { return expert(i) < R.experts ? Half::unpack(words[i / 2], i % 2) : -infinity(); };

  float scores[2 * WORDS], largest = -infinity(), total = 0;
#pragma unroll
  for (int i = 0; i < 2 * WORDS; i++) largest = fmaxf(largest, logit(i));
  largest = from_ordered_bits(__reduce_max_sync(~0u, to_ordered_bits(largest)));
#pragma unroll
  for (int i = 0; i < 2 * WORDS; i++)
    total += scores[i] = R.sigmoid ? sigmoid(logit(i)) : fast_exp2((logit(i) - largest) * LOG2_E);
  // Where the chosen scores are normalised, the softmax's own divisor cancels.
  const float inverse = R.sigmoid || (R.normalizes && !R.choice_bias) ? 1 : reciprocal(warp_reduce_sum(total));
  // A key orders as its score does, and then by its index, so all differ. None is 0, even for a NaN.
#pragma unroll
  for (int i = 0; i < 2 * WORDS; i++) {
    const u32 order = to_ordered_bits(R.choice_bias ? scores[i] * inverse + biases[i].value() : logit(i));
    keys[i] = expert(i) < R.experts ? max(order & ~INDEX_MASK, INDEX_MASK + 1u) | (INDEX_MASK - expert(i)) : 0;
  }
#pragma unroll
  for (int rank = 0; rank < R.top_k; rank++) {
    u32 best = 0;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(~0u, best);
#pragma unroll
    for (int i = 0; i < 2 * WORDS; i++) {
      if (keys[i] != best) continue;
      routes.ranks[column][expert(i)] = rank, routes.experts[column][rank] = expert(i);
      routes.weights[column][rank] = scores[i] * inverse, keys[i] = 0;
    }
  }
  __syncwarp();
  const bool has_rank = lane() < R.top_k;
  float weight = has_rank ? routes.weights[column][lane()] : 0;
  if constexpr (R.normalizes) weight *= reciprocal(warp_reduce_sum<ceil_power_of_two(R.top_k)>(weight) + 1e-20f);
  if (has_rank)
    routes.weights[column][lane()] =
        weight * R.scale * Element<R.expert_scales>::load(params, routes.experts[column][lane()]).value(1);
}

// Fills `smem.routes`. `sync_on_routes` must follow.
template <RouterConfig R>
DEVICE void route(Consumer& consumer, Params params) {
#pragma unroll 1
  for (int column = warp_index(); column < COLUMNS; column += CONSUMER_WARPS) route_column<R>(consumer, params, column);
  if constexpr (COLUMNS > 1) sync_consumers();
  if (warp_index() > 0) return;
  __syncwarp();
  Routes& routes = consumer.smem.routes;
  int count = 0;
#pragma unroll
  for (int first = 0; first < R.experts; first += 32) {
    bool is_chosen = false;
    if (first + lane() < R.experts)
      for (const auto& ranks : routes.ranks) is_chosen |= ranks[first + lane()] >= 0;
    const u32 chosen = __ballot_sync(~0u, is_chosen);
    if (is_chosen)
      routes.chosen[consumer.routes_done % 2][count + __popc(chosen & ((1u << lane()) - 1))] = first + lane();
    count += __popc(chosen);
  }
  if (lane() == 0) routes.counts[consumer.routes_done % 2] = count;
}
