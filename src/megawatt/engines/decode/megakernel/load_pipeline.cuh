// The ring of slots in shared memory, and the producer warps that fill it by asynchronous copies. They wait for no
// activation but a router's choice, so the next stage's weights arrive while the consumers still wait for its input.
#pragma once

#include "storage.cuh"
#include "timeout.cuh"
#include "tma.cuh"

// The arrivals that complete a slot: each producer warp's with TMA, and else each thread's.
constexpr int READY_COUNT = USES_TMA ? PRODUCER_WARPS : 32 * PRODUCER_WARPS;

struct LoadPipeline {
  u32 base;  // the address of slot 0
  Barrier ready, empty;
  PipelineState<SLOTS> state;

  // Waits for the next slot and returns its index. The consumer must release it.
  DEVICE int consumer_wait(WaitTimeout& timeout) {
    const int slot = state.stage;
    timeout.wait(ready[slot], state.phase);
    state.next();
    return slot;
  }

  DEVICE void consumer_release(int slot) const {
    __syncwarp();
    if (lane() == 0) empty[slot].arrive();
  }

  // Returns this lane's address for an ldmatrix of the slot's 16 rows by its first 32 bytes.
  DEVICE u32 ldmatrix_address(int slot) const {
    return base + slot * SLOT_BYTES + lane() % 16 * ROW_PITCH + lane() / 16 * 16;
  }
};

// A warp issues its bulk copies one at a time, so the rows of each slot are divided among several warps.
class Producer : public Block {
  LoadPipeline pipeline;
  WaitTimeout timeout;
  u64 cache_policy;
  int in_flight = 0;
  PipelineState<SLOTS> oldest;  // slot in flight

 public:
  static constexpr int ROWS_PER_WARP = TILE_ROWS / PRODUCER_WARPS, LANES_PER_ROW = 32 / ROWS_PER_WARP;
  const int row = (warp() - CONSUMER_WARPS) * ROWS_PER_WARP + lane() / LANES_PER_ROW, part = lane() % LANES_PER_ROW;

  // Weights and the KV cache are read once, and should not evict the activations from L2.
  DEVICE Producer(Block block, LoadPipeline pipeline) : Block(block), pipeline(pipeline), timeout{block.args.fault} {
    cache_policy = evict_first_policy();
  }

  template <typename Stage>
  DEVICE void run(Stage stage) { stage.load(*this); }

  // Fills the next slot. Each lane gives the source of its `row`, which has at most FULL_BYTES.
  template <int FULL_BYTES>
  DEVICE void load_rows(const void* src, int bytes) {
    const int warp_bytes = USES_TMA ? __reduce_add_sync(~0u, part ? 0 : bytes) : 0, slot = acquire<FULL_BYTES>();
    if (slot < 0) return;
    const u32 dst = pipeline.base + slot * SLOT_BYTES + row * ROW_PITCH;
    if constexpr (USES_TMA) {
      if (lane() == 0) pipeline.ready[slot].expect(warp_bytes);
      __syncwarp();
      if (part == 0 && bytes) load_bulk(dst, pipeline.ready[slot], src, bytes, cache_policy);
    } else {
#pragma unroll
      for (int start = 0; start < FULL_BYTES; start += 16 * LANES_PER_ROW)
        if (const int at = start + 16 * part; at < bytes)
          asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                       ::"r"(dst + at), "l"(static_cast<const char*>(src) + at), "l"(cache_policy) : "memory");
      arrive_after_copies(slot);
    }
  }

  // Fills the next slot with 32 bytes of each of `count` rows, which are too short for bulk copies. Each 16 rows become
  // 32 bytes of the slot's rows. Other blocks read the bytes beside them, so L2 fetches whole lines.
  template <int FULL_BYTES>
  DEVICE void load_columns(const char* src, int pitch, int count) {
    const int slot = acquire<FULL_BYTES>(), thread = threadIdx.x - CONSUMER_THREADS;
    if (slot < 0) return;
    const u32 dst = pipeline.base + slot * SLOT_BYTES + thread % 2 * 16;
#pragma unroll 4
    for (int k = thread / 2; k < count; k += 16 * PRODUCER_WARPS)
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                   ::"r"(dst + k % 16 * ROW_PITCH + k / 16 * 32), "l"(src + k * pitch + thread % 2 * 16) : "memory");
    arrive_after_copies(slot);
  }

 private:
  DEVICE void arrive_after_copies(int slot) const {
    if constexpr (USES_TMA) pipeline.ready[slot].arrive_after_warp_copies();
    else pipeline.ready[slot].arrive_after_copies();
  }

  // Returns the next slot once it is free, or -1 after a timeout.
  template <int FULL_BYTES>
  DEVICE int acquire() {
    const int slot = pipeline.state.stage;
    timeout.wait(pipeline.empty[slot], pipeline.state.phase ^ 1);
    pipeline.state.next();
    // More bytes in flight would be no faster, and the activations would queue behind them.
    constexpr int LIMIT = const_min(ceil_div(MAX_IN_FLIGHT * ROW_BYTES, FULL_BYTES), SLOTS - 1);
    for (; in_flight >= LIMIT; in_flight--, oldest.next()) timeout.wait(pipeline.ready[oldest.stage], oldest.phase);
    in_flight++;
    return __any_sync(~0u, timeout.barrier_expired) ? -1 : slot;
  }
};
