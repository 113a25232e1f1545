// A whole network of conv1d layers over a few positions, as one persistent kernel. It is bound by latency.
//
// Every block holds all live activations in shared memory, and owns a few output channels of each layer. It convolves
// them, with a thread to an input channel, and writes the raw sums to global memory. Then every block finishes the
// layer for itself: it polls the sums, and applies the GroupNorm, the activation, FiLM and the residual. So a layer
// costs one exchange through L2, and no barrier across the grid. A ninth warp streams the filters (chain_filters.cuh).
#include "chain_filters.cuh"
#include "chain_group.cuh"

// chain_plan.py counts on its size.
struct ChainStorage {
  float slots[SLOTS * SLOT_FLOATS], activations[ACTIVATION_FLOATS];
  float warp_sums[2][CONSUMER_WARPS][32];  // double-buffered, so that a tile needs only one barrier
  u64 barriers[2 * SLOTS];
};

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMER_THREADS) : "memory"); }

// Adds one input channel to a tile's [ROWS, SAMPLES, LENGTH] sums. No product with padding is computed.
template <int ROWS, int IN_LENGTH, int LENGTH, int TAPS, int STRIDE, int PADDING, bool TRANSPOSED>
DEVICE void accumulate(float (&acc)[32], const float* slot, const float* channel, int pitch) {
  struct alignas(TAPS % 4 ? 4 : 16) Filter {
    float at[TAPS];
  };
  Positions x[SAMPLES * IN_LENGTH / VECTOR];
#pragma unroll
  for (int i = 0; i < SAMPLES * IN_LENGTH / VECTOR; i++)
    x[i] = *reinterpret_cast<const Positions*>(channel + i * pitch);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const Filter filter = reinterpret_cast<const Filter*>(slot)[row * CONSUMER_THREADS + threadIdx.x];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
#pragma unroll
      for (int i = 0; i < SAMPLES * LENGTH; i++) {
        const int spread = TRANSPOSED ? i % LENGTH + PADDING - tap : i % LENGTH * STRIDE - PADDING + tap;
        const int position = TRANSPOSED ? spread / STRIDE : spread, at = i / LENGTH * IN_LENGTH + position;
        if (spread >= 0 && position < IN_LENGTH && (!TRANSPOSED || spread % STRIDE == 0))
          acc[row * SAMPLES * LENGTH + i] += filter.at[tap] * x[at / VECTOR].at[at % VECTOR];
      }
  }
}

#include "kinds.cuh"

struct ChainConsumer {
  const ChainParams& params;
  ChainStorage& smem;
  FilterRing ring;
  int tiles_done = 0;

  DEVICE void load_input(const ChainInput& input) {
#pragma unroll 1
    for (int i = threadIdx.x; i < SAMPLES * input.length * input.buffer.channels; i += CONSUMER_THREADS) {
      const int at = i % (SAMPLES * input.length), channel = i / (SAMPLES * input.length);
      const float* row = input.data + at / input.length * input.stride_n + channel * input.stride_c;
      smem.activations[input.buffer.index(at / VECTOR, channel) + at % VECTOR] =
          __ldg(row + at % input.length * input.stride_l);
    }
  }

  DEVICE void convolve_tile(const ChainLayer& layer, int first_row) {
    const int positions = SAMPLES * layer.length, row = lane() / positions, at = lane() % positions;
    float acc[32] = {};
#pragma unroll 1
    for (int start = 0; start < layer.in_channels(); start += CONSUMER_THREADS, ring.state.next()) {
      const int channel = start + threadIdx.x;
      const bool is_first = channel < layer.first.channels;
      const ChainBuffer x = is_first ? layer.first : layer.second;
      const float* own = smem.activations + x.index(0, is_first ? channel : channel - layer.first.channels);
      ring.ready[ring.state.stage].wait(ring.state.phase);
      if (channel < layer.in_channels()) accumulate_as(layer.kind, acc, ring.slot(), own, x.channels * VECTOR);
      __syncwarp();
      if (lane() == 0) ring.empty[ring.state.stage].arrive();
    }
    auto& warp_sums = smem.warp_sums[tiles_done++ % 2];
    warp_sums[warp_index()][lane()] = warp_reduce_scatter(acc);
    sync_consumers();
    if (warp_index() == 0 && row < layer.rows && first_row + row < layer.result.channels) {
      float total = 0;
      for (const auto& each : warp_sums) total += each[lane()];
      float* dst = params.sums + layer.sums.index(at / VECTOR, first_row + row) + at % VECTOR;
      asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(dst), "f"(total));
    }
    __syncwarp();
  }

  // A warp takes a group at a time. A layer with no norm is divided into groups all the same.
  DEVICE void finish(const ChainLayer& layer) {
#pragma unroll 1
    for (int sample = 0; sample < SAMPLES; sample++)
#pragma unroll 1
      for (int first = warp() * layer.group_channels; first < layer.result.channels;
           first += CONSUMER_WARPS * layer.group_channels) {
        GroupFragment group(layer, sample, first);
        group.poll(params.sums);
        group.normalize();
        group.store(smem.activations);
      }
    sync_consumers();
  }

  DEVICE void run() {
#pragma unroll 1
    for (const ChainInput& input : params.inputs) load_input(input);
    sync_consumers();
#pragma unroll 1
    for (const int step : params.order) {
      const ChainLayer& layer = params.layers[step < 0 ? ~step : step];
      if (step < 0) finish(layer);
      else
#pragma unroll 1
        for (int row = blockIdx.x * layer.rows; row < layer.result.channels; row += gridDim.x * layer.rows)
          convolve_tile(layer, row);
    }
  }
};

static_assert(sizeof(ChainStorage) <= SHARED_BYTES && sizeof(ChainLayer) == 224);

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 32, 1)
conv1d_chain_kernel(const __grid_constant__ ChainParams params) {
  extern __shared__ __align__(128) char memory[];
  ChainStorage& smem = *reinterpret_cast<ChainStorage*>(memory);
  const Barrier barriers = {shared_address(smem.barriers)};
  if (threadIdx.x < 2 * SLOTS) barriers[threadIdx.x].init(threadIdx.x < SLOTS ? 1 : CONSUMER_WARPS);
  publish_barriers<1>();
  const FilterRing ring = {smem.slots, barriers, barriers[SLOTS]};
  if (warp() < CONSUMER_WARPS) ChainConsumer{params, smem, ring}.run();
  else load_filters(params, ring);
}
