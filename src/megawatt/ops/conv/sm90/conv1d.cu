// A 1-D convolution over a few positions, with all that follows it. Its time is a chain of latencies, kept short.
//
// A cluster owns one group of one sample. Each team of a block owns 32 outputs, ROWS channels by COLUMNS positions, and
// its threads share their depth. The weights go straight to registers, from an L2 that was filled while the kernel
// before this one ran. The first warp of each team finishes its outputs, one to a lane.
#include "numbers.cuh"
#include "pdl.cuh"
#include "settings.cuh"
#include "number.cuh"

constexpr int THREADS = 512, TEAM = THREADS / TEAMS, ROWS = 32 / COLUMNS;
constexpr int DEPTH = INPUTS * TAPS, LINE = (COLUMNS - 1) * STRIDE + TAPS;
static_assert(!NORM || CLUSTER > 1 || TEAMS == 1);

struct alignas(VECTOR * sizeof(Number)) Weights {
  Number at[VECTOR];
};

struct View {
  const Number* values;
  long long by_sample, by_channel, by_position;

  DEVICE float at(int sample, int channel, int position, float absent = 0) const {
    return values ? float(values[sample * by_sample + channel * by_channel + position * by_position]) : absent;
  }
};

struct Job {
  View x, conv_bias, embedding, weight, bias, scale, shift, factor, term;
  const Number* filters;
  Number* y;
  float *sums, *statistics;
  int outputs, height, length, in_length, padding, spacing;  // `height` is of a group, and `spacing` of x's values
  float eps;
};

struct Shared {
  float4 moments[CLUSTER * TEAMS];  // count, mean, sum of squares around it
  u64 moments_ready;
  float warp_sums[THREADS / 32][32];
  float lines[INPUTS * LINE];  // x as the taps meet it, with its zeros

  DEVICE Barrier ready() { return {shared_address(&moments_ready)}; }
};

DEVICE float warp_total(float value) {
  for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

// Lane i gets the warp's total of sums[i]. At each stage a lane hands over half of what it still holds.
template <int HALF = 16>
DEVICE float transposed_total(float (&sums)[32]) {
  bool upper = lane() & HALF;
#pragma unroll
  for (int i = 0; i < HALF; i++) {
    float kept = upper ? sums[i + HALF] : sums[i], given = upper ? sums[i] : sums[i + HALF];
    sums[i] = kept + __shfl_xor_sync(~0u, given, HALF);
  }
  if constexpr (HALF > 1) return transposed_total<HALF / 2>(sums);
  else return sums[0];
}

// The rows of a team. Those past the last repeat it, and are dropped at the end.
struct Filters {
  const Job& job;
  int first;

  DEVICE const Weights* at(int row, int depth) const {
    long long channel = min(first + row, job.outputs - 1);
    long long pair = TRANSPOSED ? 1ll * (depth / TAPS) * job.outputs + channel : channel * INPUTS;
    return reinterpret_cast<const Weights*>(job.filters + pair * TAPS + (TRANSPOSED ? depth % TAPS : depth));
  }

  DEVICE void prefetch() const {
    constexpr int APART = TRANSPOSED ? TAPS : 128 / sizeof(Number);
    for (int depth = threadIdx.x % TEAM * APART; depth < DEPTH; depth += TEAM * APART) {
      for (int row = 0; row < (TRANSPOSED ? 1 : ROWS); row++) prefetch_to_l2(at(row, depth));
    }
  }

  DEVICE void load(Weights (&weights)[ROWS], int depth) const {
    if (depth >= DEPTH) return;
#pragma unroll
    for (int row = 0; row < ROWS; row++) weights[row] = *at(row, depth);
  }
};

// A transposed convolution is a plain one with its taps reversed, over x with zeros between its values.
DEVICE void lay_out_input(const Job& job, float* lines, int sample) {
#pragma unroll 8
  for (int i = threadIdx.x; i < INPUTS * LINE; i += THREADS) {
    int place = i % LINE - job.padding, position = TRANSPOSED ? place / job.spacing : place;
    bool hit = place >= 0 && position < job.in_length && (!TRANSPOSED || position * job.spacing == place);
    const View& x = job.x;
    lines[i] = hit ? float(x.values[sample * x.by_sample + i / LINE * x.by_channel + position * x.by_position]) : 0;
  }
}

DEVICE void add_products(float (&sums)[32], const Weights (&weights)[ROWS], const float* lines, int depth) {
#pragma unroll
  for (int k = 0; k < VECTOR; k++) {
    int tap = (depth + k) % TAPS;
    const float* window = lines + (depth + k) / TAPS * LINE + (TRANSPOSED ? TAPS - 1 - tap : tap);
#pragma unroll
    for (int i = 0; i < 32; i++) sums[i] += weights[i / COLUMNS].at[k] * window[i % COLUMNS * STRIDE];
  }
}

// This thread's output, in the first warp of each team.
DEVICE float convolve(const Job& job, Shared& shared, const Filters& filters, int sample) {
  Weights next[ROWS];
  int depth = threadIdx.x % TEAM * VECTOR;
  filters.load(next, depth);
  lay_out_input(job, shared.lines, sample);
  __syncthreads();

  float sums[32] = {};
#pragma unroll 1
  for (; depth < DEPTH; depth += TEAM * VECTOR) {
    Weights weights[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) weights[row] = next[row];
    filters.load(next, depth + TEAM * VECTOR);
    add_products(sums, weights, shared.lines, depth);
  }
  shared.warp_sums[own_warp()][lane()] = transposed_total(sums);
  __syncthreads();
  float total = 0;
  for (int at = 0; at < TEAM / 32; at++) total += shared.warp_sums[threadIdx.x / TEAM * (TEAM / 32) + at][lane()];
  return total;
}

// The group's mean and 1 / deviation. Each team tells every block its moments.
DEVICE float2 statistics_of(float value, bool live, bool finishes, Shared& shared, float eps) {
  float4 own = {};
  if (finishes) {
    own.x = __popc(__ballot_sync(~0u, live));
    own.y = warp_total(live ? value : 0) / fmaxf(own.x, 1);
    own.z = warp_total(live ? (value - own.y) * (value - own.y) : 0);
  }
  if (CLUSTER == 1) return {own.y, rsqrtf(own.z / own.x + eps)};  // a lone block may not `send`
  if (threadIdx.x == 0) shared.ready().expect(sizeof(shared.moments));
  await_barriers();
  if (!finishes) return {};
  float4& slot = shared.moments[blockIdx.x % CLUSTER * TEAMS + threadIdx.x / TEAM];
  if (lane() < CLUSTER) send(lane(), slot, own, shared.ready());
  shared.ready().wait(0);
  float4 part = lane() < CLUSTER * TEAMS ? shared.moments[lane()] : float4{};
  float pivot = shared.moments[0].y, count = warp_total(part.x);
  float mean = pivot + warp_total(part.x * (part.y - pivot)) / count;
  return {mean, rsqrtf(warp_total(part.z + part.x * (part.y - mean) * (part.y - mean)) / count + eps)};
}

// numbers.cuh has a quick GELU, which only 16 bits can afford.
DEVICE float activated(float x) {
  return ACTIVATION == Activation::gelu ? x * normcdff(x) : activate<ACTIVATION>(x).value;
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
conv1d_sm90_kernel(const __grid_constant__ Job job) {
  extern __shared__ float4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  int groups = (job.outputs + job.height - 1) / job.height, patch = blockIdx.x / CLUSTER, sample = patch / groups;
  int top = (blockIdx.x % CLUSTER * TEAMS + threadIdx.x / TEAM) * ROWS, row = top + lane() / COLUMNS;
  int channel = patch % groups * job.height + row, position = lane() % COLUMNS;
  bool finishes = threadIdx.x % TEAM < 32;
  bool live = finishes && row < job.height && channel < job.outputs && position < job.length;

  Filters filters{job, patch % groups * job.height + top};
  filters.prefetch();
  if (NORM && CLUSTER > 1) {
    if (threadIdx.x == 0) shared.ready().init(1);
    announce_barriers();
  }
  pdl_wait();

  // Asked for now, so that they have arrived by the end.
  auto read = [&](const View& view, float absent) { return live ? view.at(sample, channel, position, absent) : 0; };
  float conv_bias = read(job.conv_bias, 0), embedding = read(job.embedding, 0), weight = read(job.weight, 1);
  float bias = read(job.bias, 0), scale = read(job.scale, 1), shift = read(job.shift, 0);
  float factor = read(job.factor, 1), term = read(job.term, 0);

  long long place = (1ll * sample * job.outputs + channel) * job.length + position;
  float y = convolve(job, shared, filters, sample);
  if (live && job.sums) job.sums[place] = y;
  y += conv_bias + embedding;
  if (NORM) {
    float2 statistics = statistics_of(y, live, finishes, shared, job.eps);
    if (threadIdx.x == 0 && top == 0) reinterpret_cast<float2*>(job.statistics)[patch] = statistics;
    y = activated(((y - statistics.x) * statistics.y * weight + bias) * scale + shift);
  }
  if (live) job.y[place] = y * factor + term;
}
