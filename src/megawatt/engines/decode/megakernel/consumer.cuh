// A block's shared storage, and the state of its consumer warps.
#pragma once

#include "activation_buffers.cuh"
#include "load_pipeline.cuh"
#include "mma.cuh"

// A GEMV's input, at most CHUNK_K columns at a time.
struct GemvInput {
  alignas(16) u32 pairs[BATCH][CHUNK_K / 2 + (INT8 ? 8 : 4)];  // padded to avoid bank conflicts
};

// Online softmax states: one for each warp, and one for the new token.
struct AttentionStorage {
  alignas(16) float acc[CONSUMER_WARPS + 1][GQA_GROUP][HEAD_DIM];
  float row_max[CONSUMER_WARPS + 1][GQA_GROUP], row_sum[CONSUMER_WARPS + 1][GQA_GROUP];
  u32 q[GQA_GROUP][HEAD_DIM / 2 + 4];
};

// All of shared memory after the pipeline's stages. build.py's `storage_bytes` bounds its size.
struct DecodeStorage {
  LayerParams layers[LAYERS];
  union {
    GemvInput input;
    AttentionStorage attention;
  };
  float partial_sums[2][CONSUMER_WARPS][BATCH][TILE_ROWS + 2];  // double-buffered, so a tile needs only one barrier
  float sum_squares[BATCH][CONSUMER_WARPS];
  // This block's part of the residual stream, in fp32. The same thread updates the same elements in every layer.
  float2 residual[ceil_div(OutGemv::TILES, BLOCKS)][BATCH * TILE_ROWS / 2];
  int starts[BATCH];
  u64 barriers[2 * STAGES];
};

struct DecodeConsumer {
  const DecodeArgs& args;
  DecodeStorage& smem;
  LoadPipeline pipeline;
  WaitTimeout timeout;
  int tiles_done = 0;
};
