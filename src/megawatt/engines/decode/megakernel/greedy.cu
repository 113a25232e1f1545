// Takes the first best token of each row of logits. It holds no row, so that many small blocks share an SM.
#include "sample_row.cuh"

constexpr int WARPS = THREADS / 32, ITEMS = 16;  // in flight

struct Best {
  u32 score, token;  // the score as ordered bits
};

DEVICE Best best_in_warp(Best own) {
  const u32 score = __reduce_max_sync(~0u, own.score);
  return {score, __reduce_min_sync(~0u, own.score == score ? own.token : ~0u)};
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS, 4)
greedy_tokens_kernel(const __grid_constant__ SampleArgs args) {
  __shared__ Best of_warps[WARPS], of_block;
  if (pad_if_ended(args)) return;
  Best best = {};
#pragma unroll 1
  for (int first = 0; first * CLUSTER * THREADS < VOCAB_SIZE; first += ITEMS) {
    float scores[ITEMS];
    load_scores(args, first, scores);
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (const u32 score = to_ordered_bits(scores[i]); score > best.score) best = {score, u32(token_id(first + i))};
  }
  best = best_in_warp(best);
  if (lane() == 0) of_warps[warp_index()] = best;
  __syncthreads();
  best = best_in_warp(of_warps[lane() % WARPS]);
  if (threadIdx.x == 0) of_block = best;
  Cluster cluster(args.workspace);
  cluster.publish(&of_block.score, 2);
  if (blockIdx.x % CLUSTER == 0 && warp_index() == 0) {
    const int block = lane() % CLUSTER;
    best = best_in_warp({cluster.load(&of_block.score, 0, block), cluster.load(&of_block.score, 1, block)});
    if (lane() == 0) store_token(args, best.token);
  }
  cluster.finish();
}
