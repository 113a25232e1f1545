// A conv1d over a few positions, fused with GroupNorm and its activation. It is bound by latency, and uses CUDA cores.
//
// A cluster owns one group of one sample. A block owns TILES tiles of 32 outputs, TILE_C channels by TILE_L positions,
// and the TILE_THREADS threads of a tile split K = IN_CHANNELS * TAPS. x is staged in shared memory. The weights go
// straight to registers from L2, into which they are prefetched while the previous kernel still runs (PDL). The first
// warp of each tile runs the epilogue, one output to a lane. Blocks exchange the norm's moments through distributed
// shared memory.
#include "activation.cuh"
#include "pdl.cuh"
#include "number.cuh"

constexpr int THREADS = 512, TILE_THREADS = THREADS / TILES, TILE_C = 32 / TILE_L;
constexpr int K = IN_CHANNELS * TAPS, PADDED_LENGTH = (TILE_L - 1) * STRIDE + TAPS;
static_assert(!NORM || CLUSTER > 1 || TILES == 1);

struct alignas(VECTOR * sizeof(Number)) FilterVector {
  Number at[VECTOR];
};

// An optional tensor that broadcasts to [N, C, L].
struct Conv1dOperand {
  const Number* data;
  long long stride_n, stride_c, stride_l;

  DEVICE float at(int sample, int channel, int position, float fallback = 0) const {
    return data ? float(data[sample * stride_n + channel * stride_c + position * stride_l]) : fallback;
  }
};

struct Conv1dParams {
  Conv1dOperand x, conv_bias, embedding, weight, bias, scale, shift, post_scale, post_add;
  const Number* filters;
  Number* y;
  float *conv_out, *statistics;
  int out_channels, group_size, length, in_length, padding, input_dilation;
  float eps;
};

struct Conv1dSharedStorage {
  float4 moments[CLUSTER * TILES];  // count, mean, and M2, the sum of squares around the mean
  u64 moments_ready;
  float warp_sums[THREADS / 32][32];
  float x[IN_CHANNELS * PADDED_LENGTH];  // padded and dilated with zeros

  DEVICE Barrier ready() { return {shared_address(&moments_ready)}; }
};

// The TILE_C filters of a tile. Rows past the last channel repeat it, and their results are dropped.
struct FilterTile {
  const Conv1dParams& params;
  int first_channel;

  DEVICE const FilterVector* at(int row, int k) const {
    long long channel = min(first_channel + row, params.out_channels - 1);
    long long pair = TRANSPOSED ? 1ll * (k / TAPS) * params.out_channels + channel : channel * IN_CHANNELS;
    return reinterpret_cast<const FilterVector*>(params.filters + pair * TAPS + (TRANSPOSED ? k % TAPS : k));
  }

  DEVICE void prefetch() const {
    constexpr int STEP = TRANSPOSED ? TAPS : 128 / sizeof(Number);
    for (int k = threadIdx.x % TILE_THREADS * STEP; k < K; k += TILE_THREADS * STEP) {
      for (int row = 0; row < (TRANSPOSED ? 1 : TILE_C); row++) prefetch_to_l2(at(row, k));
    }
  }

  DEVICE void load(FilterVector (&weights)[TILE_C], int k) const {
    if (k >= K) return;
#pragma unroll
    for (int row = 0; row < TILE_C; row++) weights[row] = *at(row, k);
  }
};

// A transposed convolution is a plain one with its taps reversed, over x with zeros between its values.
DEVICE void stage_input(const Conv1dParams& params, float* x_smem, int sample) {
#pragma unroll 8
  for (int i = threadIdx.x; i < IN_CHANNELS * PADDED_LENGTH; i += THREADS) {
    int dilated = i % PADDED_LENGTH - params.padding, position = TRANSPOSED ? dilated / params.input_dilation : dilated;
    bool valid =
        dilated >= 0 && position < params.in_length && (!TRANSPOSED || position * params.input_dilation == dilated);
    const Conv1dOperand& x = params.x;
    x_smem[i] = valid ? float(x.data[sample * x.stride_n + i / PADDED_LENGTH * x.stride_c + position * x.stride_l]) : 0;
  }
}

// [TILE_C, VECTOR] @ [VECTOR, TILE_L] -> [TILE_C, TILE_L], in one thread.
DEVICE void accumulate(float (&acc)[32], const FilterVector (&weights)[TILE_C], const float* x_smem, int k) {
#pragma unroll
  for (int v = 0; v < VECTOR; v++) {
    int tap = (k + v) % TAPS;
    const float* window = x_smem + (k + v) / TAPS * PADDED_LENGTH + (TRANSPOSED ? TAPS - 1 - tap : tap);
#pragma unroll
    for (int i = 0; i < 32; i++) acc[i] += weights[i / TILE_L].at[v] * window[i % TILE_L * STRIDE];
  }
}

// Returns output `lane()` of this thread's tile. The weights are double-buffered in registers.
DEVICE float convolve(const Conv1dParams& params, Conv1dSharedStorage& shared, const FilterTile& filters, int sample) {
  FilterVector next[TILE_C];
  int k = threadIdx.x % TILE_THREADS * VECTOR;
  filters.load(next, k);
  stage_input(params, shared.x, sample);
  __syncthreads();

  float acc[32] = {};
#pragma unroll 1
  for (; k < K; k += TILE_THREADS * VECTOR) {
    FilterVector weights[TILE_C];
#pragma unroll
    for (int row = 0; row < TILE_C; row++) weights[row] = next[row];
    filters.load(next, k + TILE_THREADS * VECTOR);
    accumulate(acc, weights, shared.x, k);
  }
  shared.warp_sums[warp_index()][lane()] = warp_reduce_scatter(acc);
  __syncthreads();
  constexpr int TILE_WARPS = TILE_THREADS / 32;
  float total = 0;
  for (int i = 0; i < TILE_WARPS; i++) total += shared.warp_sums[threadIdx.x / TILE_THREADS * TILE_WARPS + i][lane()];
  return total;
}

// Returns the group's mean and rstd. Each tile sends its moments to every block, which merges them by Chan's formula.
DEVICE float2 group_statistics(float value, bool valid, bool epilogue_warp, Conv1dSharedStorage& shared, float eps) {
  float4 own = {};  // x, y and z are the count, the mean and M2
  if (epilogue_warp) {
    own.x = __popc(__ballot_sync(~0u, valid));
    own.y = warp_reduce_sum(valid ? value : 0) / fmaxf(own.x, 1);
    own.z = warp_reduce_sum(valid ? (value - own.y) * (value - own.y) : 0);
  }
  if (CLUSTER == 1) return {own.y, rsqrtf(own.z / own.x + eps)};  // a lone block may not use st.async
  if (threadIdx.x == 0) shared.ready().expect(sizeof(shared.moments));
  publish_barriers_wait();
  if (!epilogue_warp) return {};
  float4& slot = shared.moments[blockIdx.x % CLUSTER * TILES + threadIdx.x / TILE_THREADS];
  if (lane() < CLUSTER) store_to_cluster_block(lane(), slot, own, shared.ready());
  shared.ready().wait(0);
  float4 part = lane() < CLUSTER * TILES ? shared.moments[lane()] : float4{};
  float pivot = shared.moments[0].y, count = warp_reduce_sum(part.x);
  float mean = pivot + warp_reduce_sum(part.x * (part.y - pivot)) / count;
  return {mean, rsqrtf(warp_reduce_sum(part.z + part.x * (part.y - mean) * (part.y - mean)) / count + eps)};
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
conv1d_sm90_kernel(const __grid_constant__ Conv1dParams params) {
  extern __shared__ float4 memory[];
  Conv1dSharedStorage& shared = *reinterpret_cast<Conv1dSharedStorage*>(memory);
  int groups = (params.out_channels + params.group_size - 1) / params.group_size;
  int cluster = blockIdx.x / CLUSTER, sample = cluster / groups;
  int first_row = (blockIdx.x % CLUSTER * TILES + threadIdx.x / TILE_THREADS) * TILE_C;
  int row = first_row + lane() / TILE_L;
  int channel = cluster % groups * params.group_size + row, position = lane() % TILE_L;
  bool epilogue_warp = threadIdx.x % TILE_THREADS < 32;
  bool valid = epilogue_warp && row < params.group_size && channel < params.out_channels && position < params.length;

  FilterTile filters{params, cluster % groups * params.group_size + first_row};
  filters.prefetch();
  if (NORM && CLUSTER > 1) {
    if (threadIdx.x == 0) shared.ready().init(1);
    publish_barriers_arrive();
  }
  pdl_wait();

  // The epilogue's loads are issued now, so that the main loop hides their latency.
  auto read = [&](const Conv1dOperand& operand, float fallback) {
    return valid ? operand.at(sample, channel, position, fallback) : 0;
  };
  float conv_bias = read(params.conv_bias, 0), embedding = read(params.embedding, 0), weight = read(params.weight, 1);
  float bias = read(params.bias, 0), scale = read(params.scale, 1), shift = read(params.shift, 0);
  float post_scale = read(params.post_scale, 1), post_add = read(params.post_add, 0);

  long long offset = (1ll * sample * params.out_channels + channel) * params.length + position;
  float y = convolve(params, shared, filters, sample);
  if (valid && params.conv_out) params.conv_out[offset] = y;
  y += conv_bias + embedding;
  if (NORM) {
    float2 statistics = group_statistics(y, valid, epilogue_warp, shared, params.eps);
    if (threadIdx.x == 0 && first_row == 0) reinterpret_cast<float2*>(params.statistics)[cluster] = statistics;
    y = precise_activation(((y - statistics.x) * statistics.y * weight + bias) * scale + shift);
  }
  if (valid) params.y[offset] = y * post_scale + post_add;
}
