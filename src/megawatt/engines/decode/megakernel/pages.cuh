// The ring of pages, and the warps that fill it. They wait for nothing but a free slot, so the weights of the next
// stages arrive while the workers still wait for activations.
#pragma once

#include "patience.cuh"
#include "schedule.cuh"

struct Ring {
  u32 pages;
  Barrier ready, empty;
  Turn<SLOTS> turn;

  // For a worker: the next page, which it must give back.
  DEVICE int take(Patience& patience) {
    const int slot = turn.slot;
    patience.wait(ready[slot], turn.phase);
    turn.next();
    return slot;
  }

  DEVICE void give_back(int slot) const {
    __syncwarp();
    if (lane() == 0) empty[slot].arrive();
  }

  // This lane's row of a square of 16 lines by 32 bytes, as `load_square` wants it.
  DEVICE u32 corner(int slot) const { return pages + slot * PAGE_BYTES + lane() % 16 * PITCH + lane() / 16 * 16; }
};

// A warp issues its copies one by one, so several share the lines of each page.
class Loader {
  static constexpr int OWN_LINES = LINES / LOADERS;
  Ring ring;
  Patience patience;
  const int line = (warp() - WARPS) * OWN_LINES + lane() % OWN_LINES;
  u64 policy;
  int issued = 0;
  Turn<SLOTS> landing;

 public:
  // All is read once, and should not push the mail out of L2.
  DEVICE Loader(const Step& step, Ring ring) : ring(ring), patience{step.fault} {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  }

  template <typename Stage>
  DEVICE void load_weights(Stage stage) {
    constexpr int BYTES = Stage::DEPTH * WEIGHT_BYTES;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < Stage::TILES; tile += BLOCKS) {
      const Row row = stage.row(tile, line);
      const char* source = row.matrix.values + (long long)row.index * BYTES;
#pragma unroll 1
      for (int start = 0; start < BYTES; start += LINE_BYTES) load_page(source + start, min(BYTES - start, LINE_BYTES));
    }
  }

  DEVICE void load_cache(const Step& step, const Layer& layer, const Share& share) {
#pragma unroll 1
    for (int start = share.first; start < share.end; start += PAGE_KEYS) {
      const int key = start + line * LINE_KEYS, bytes = max(min(share.end - key, LINE_KEYS), 0) * 2 * HEAD;
      load_page(layer.keys + share.offset(step, key), bytes);
      load_page(layer.values + share.offset(step, key), bytes);
    }
  }

 private:
  DEVICE void load_page(const void* source, int bytes) {
    bytes = lane() < OWN_LINES ? bytes : 0;
    const int slot = ring.turn.slot, total = __reduce_add_sync(~0u, bytes);
    patience.wait(ring.empty[slot], ring.turn.phase ^ 1);
    ring.turn.next();
    // More copies in flight would be no faster, and the mail would queue behind them.
    static_assert(IN_FLIGHT < SLOTS);
    if (issued++ >= IN_FLIGHT) patience.wait(ring.ready[landing.slot], landing.phase), landing.next();
    if (__any_sync(~0u, patience.stuck)) return;
    if (lane() == 0) ring.ready[slot].expect(total);
    __syncwarp();
    if (bytes)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], %4;"
                   ::"r"(ring.pages + slot * PAGE_BYTES + line * PITCH), "l"(source), "r"(bytes),
                     "r"(ring.ready[slot].address), "l"(policy) : "memory");
  }
};
