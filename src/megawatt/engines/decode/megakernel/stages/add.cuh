// A norm and a residual connection. Every block computes all of it, so that the next stage finds its input in shared
// memory and waits for no other block. One block also writes it to the buffer.
#pragma once

#include "stages/base.cuh"

struct AddConfig {
  Param first_block, out;
  InputConfig input;
  Param residual, factor;
  float scale;
};

template <AddConfig C>
struct Add {
  static constexpr int WIDTH = C.input.width, PITCH = buffer_pitch(WIDTH);
  using Fragment = InputFragment<WIDTH>;
  Params params;

  DEVICE void load(Producer&) const {
    prefetch_norm<C.input.norm>(params, WIDTH);
    Element<C.factor>::prefetch(params, 0);
  }

  DEVICE void compute(Consumer& consumer) const {
    FragmentNorm<C.input.norm, WIDTH> norm(params);
    const auto factor = Element<C.factor>::load(params, 0);
    Fragment x = {WIDTH};
    if constexpr (C.residual) {  // which is older than the input, and waits in shared memory
      x.poll_buffer(consumer, consumer.buffer(params.integer(C.residual)), PITCH);
      x.store_shared(consumer);
    }
    x.poll_buffer(consumer, consumer.buffer(params.integer(C.input.id) & ~15), PITCH);
    const float scale = C.scale * factor.value(1);
    norm.apply(consumer, x, [&](int i, int j, float2 y) {
      const float2 residual = C.residual && x.has(i) ? unpack(word_of(Fragment::in_shared(consumer, i), j)) : float2{};
      return Half::pack((y.x + residual.x) * scale, (y.y + residual.y) * scale);
    });
    x.store_shared(consumer);
    consumer.resident = params.integer(C.out);
    if (blockIdx.x == params.integer(C.first_block)) {
#pragma unroll
      for (int i = 0; i < COLUMNS * Fragment::ITERS; i++) {
        uint4* out = reinterpret_cast<uint4*>(consumer.buffer(consumer.resident) + i / Fragment::ITERS * PITCH);
        if (x.has(i)) store_relaxed(out + Fragment::vector(i), x.values[i]);
      }
    }
    sync_consumers();
  }
};
