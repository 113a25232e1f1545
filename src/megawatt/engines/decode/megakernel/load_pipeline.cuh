// The multi-stage pipeline in shared memory, and the producer warps that fill it by bulk asynchronous copies. They
// never wait for activations, so the next op's weights arrive while the consumers still wait for its input.
#pragma once

#include "schedule.cuh"
#include "timeout.cuh"

struct LoadPipeline {
  u32 base;  // the address of stage 0
  Barrier ready, empty;
  PipelineState<STAGES> state;

  // Waits for the next stage and returns its index. The consumer must release it.
  DEVICE int consumer_wait(WaitTimeout& timeout) {
    const int stage = state.stage;
    timeout.wait(ready[stage], state.phase);
    state.next();
    return stage;
  }

  DEVICE void consumer_release(int stage) const {
    __syncwarp();
    if (lane() == 0) empty[stage].arrive();
  }

  // Returns this lane's address for an ldmatrix of the stage's first 16 rows by 32 bytes.
  DEVICE u32 ldmatrix_address(int stage) const {
    return base + stage * STAGE_BYTES + lane() % 16 * ROW_PITCH + lane() / 16 * 16;
  }
};

// A warp issues its copies one at a time, so the rows of each stage are divided among several warps.
class DecodeProducer {
  static constexpr int ROWS_PER_WARP = TILE_ROWS / PRODUCER_WARPS;
  LoadPipeline pipeline;
  WaitTimeout timeout;
  const int row = (warp() - CONSUMER_WARPS) * ROWS_PER_WARP + lane() % ROWS_PER_WARP;
  u64 cache_policy;
  int issued = 0;
  PipelineState<STAGES> oldest;  // the oldest stage in flight

 public:
  // Weights and the KV cache are read once, and should not evict the activations from L2.
  DEVICE DecodeProducer(const DecodeArgs& args, LoadPipeline pipeline) : pipeline(pipeline), timeout{args.fault} {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(cache_policy));
  }

  template <typename Gemv>
  DEVICE void load_weights(Gemv op) {
    constexpr int BYTES = Gemv::K * WEIGHT_BYTES;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < Gemv::TILES; tile += BLOCKS) {
      const WeightRow weights = op.weight_row(tile, row);
      const char* src = weights.matrix.values + (long long)weights.index * BYTES;
#pragma unroll 1
      for (int start = 0; start < BYTES; start += ROW_BYTES) load_stage(src + start, min(BYTES - start, ROW_BYTES));
    }
  }

  DEVICE void load_kv(const DecodeArgs& args, const LayerParams& layer, const DecodeSplit& split) {
#pragma unroll 1
    for (int start = split.first_key; start < split.end_key; start += KEYS_PER_STAGE) {
      const int key = start + row * KEYS_PER_ROW, bytes = max(min(split.end_key - key, KEYS_PER_ROW), 0) * 2 * HEAD_DIM;
      load_stage(layer.k_cache + split.cache_offset(args, key), bytes);
      load_stage(layer.v_cache + split.cache_offset(args, key), bytes);
    }
  }

 private:
  DEVICE void load_stage(const void* src, int bytes) {
    bytes = lane() < ROWS_PER_WARP ? bytes : 0;
    const int stage = pipeline.state.stage, warp_bytes = __reduce_add_sync(~0u, bytes);
    timeout.wait(pipeline.empty[stage], pipeline.state.phase ^ 1);
    pipeline.state.next();
    // More copies in flight would be no faster, and the activations would queue behind them.
    static_assert(MAX_IN_FLIGHT < STAGES);
    if (issued++ >= MAX_IN_FLIGHT) timeout.wait(pipeline.ready[oldest.stage], oldest.phase), oldest.next();
    if (__any_sync(~0u, timeout.barrier_expired)) return;
    if (lane() == 0) pipeline.ready[stage].expect(warp_bytes);
    __syncwarp();
    if (bytes)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], %4;"
                   ::"r"(pipeline.base + stage * STAGE_BYTES + row * ROW_PITCH), "l"(src), "r"(bytes),
                     "r"(pipeline.ready[stage].address), "l"(cache_policy) : "memory");
  }
};
