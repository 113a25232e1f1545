// Reading buffers: as a GEMV's input, after a norm, or head by head.
#pragma once

#include "stages/fp8_input.cuh"

struct NormConfig {
  bool is_on = false, centers = false;
  float eps = 0, offset = 0;
  Param weight, bias;
};

template <NormConfig N>
DEVICE float2 scale_and_shift(float2 x, u32 weights, u32 biases) {
  if constexpr (N.weight) x = {x.x * (unpack(weights).x + N.offset), x.y * (unpack(weights).y + N.offset)};
  if constexpr (N.bias) x = {x.x + unpack(biases).x, x.y + unpack(biases).y};
  return x;
}

template <NormConfig N>
DEVICE void prefetch_norm(Params params, int width) {
  if constexpr (N.weight) prefetch_range(params.pointer<const char>(N.weight), 2 * width);
  if constexpr (N.bias) prefetch_range(params.pointer<const char>(N.bias), 2 * width);
}

struct HeadsConfig {
  Param buffer;
  int buffer_width, width, start, stride, group;
};

template <HeadsConfig H>
DEVICE int head_offset(int head) { return H.start + head / H.group * H.stride + head % H.group * H.width; }

// Returns the word that holds a head's first element.
template <HeadsConfig H>
DEVICE const u32* head_words(const Block& block, Params params, int column, int head) {
  return block.buffer(params.integer(H.buffer)) + column * buffer_pitch(H.buffer_width) + head_offset<H>(head) / 2;
}

// Up to WIDTH elements of each column, in the consumers' registers. A thread holds vectors of 8.
template <int WIDTH>
struct InputFragment {
  static constexpr int ITERS = ceil_div(WIDTH, 8 * CONSUMER_THREADS);
  int width;
  uint4 values[COLUMNS * ITERS];

  static DEVICE int vector(int i) { return i % ITERS * CONSUMER_THREADS + threadIdx.x; }
  DEVICE bool has(int i) const { return 8 * vector(i) < width; }

  static DEVICE uint4& in_shared(const Block& block, int i) {
    return reinterpret_cast<uint4*>(block.smem.input[i / ITERS])[vector(i)];
  }

  // `source(column)` returns the column's first word, or null for zeros.
  template <typename Source>
  DEVICE void poll(Consumer& consumer, Source source) {
    ::poll(values, consumer.timeout, [&](int i) {
      const u32* words = source(i / ITERS);
      return words && has(i) ? words + 4 * vector(i) : nullptr;
    });
  }

  DEVICE void poll_buffer(Consumer& consumer, const u32* words, int pitch) {
    ::poll(values, consumer.timeout, [&](int i) {
      return consumer.is_active(i / ITERS) && has(i) ? words + i / ITERS * pitch + 4 * vector(i) : nullptr;
    });
  }

  DEVICE void load_shared(const Block& block) {
#pragma unroll
    for (int i = 0; i < COLUMNS * ITERS; i++) values[i] = has(i) ? in_shared(block, i) : uint4{};
  }

  DEVICE void store_shared(const Block& block) const {
#pragma unroll
    for (int i = 0; i < COLUMNS * ITERS; i++)
      if (has(i)) in_shared(block, i) = values[i];
  }
};

// A norm over an InputFragment. It is made before the wait for the input, so that its weights arrive meanwhile.
template <NormConfig N, int WIDTH>
struct FragmentNorm {
  using Fragment = InputFragment<WIDTH>;
  static constexpr int ITERS = Fragment::ITERS;
  uint4 weights[ITERS] = {}, biases[ITERS] = {};

  DEVICE FragmentNorm(Params params) {
#pragma unroll
    for (int i = 0; i < ITERS; i++) {
      const int vector = min(Fragment::vector(i), WIDTH / 8 - 1);
      if constexpr (N.weight) weights[i] = load_vector(params.pointer<const uint4>(N.weight) + vector);
      if constexpr (N.bias) biases[i] = load_vector(params.pointer<const uint4>(N.bias) + vector);
    }
  }

  // Replaces word j of each vector i by `finish(i, j, its two normalised numbers)`. A barrier must follow.
  template <typename Finish>
  DEVICE void apply(Consumer& consumer, Fragment& x, Finish finish) {
    float own_mean = 0, own_rstd = 1;  // of column lane % COLUMNS
    if constexpr (N.is_on) {
      share_moments(consumer, x);
      float sum = 0, squares = 0;
      for (float2 partial : consumer.smem.moments[lane() % COLUMNS]) sum += partial.x, squares += partial.y;
      if (N.centers) own_mean = sum * (1.f / WIDTH);
      own_rstd = rsqrtf(fmaxf(squares * (1.f / WIDTH) - own_mean * own_mean, 0) + N.eps);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      float mean = 0, rstd = 1;
      if constexpr (N.is_on) {
        mean = COLUMNS > 1 && N.centers ? __shfl_sync(~0u, own_mean, column) : own_mean;
        rstd = COLUMNS > 1 ? __shfl_sync(~0u, own_rstd, column) : own_rstd;
      }
#pragma unroll
      for (int i = 0; i < 4 * ITERS; i++) {
        u32& word = word_of(x.values[column * ITERS + i / 4], i % 4);
        const float2 normalised = {(unpack(word).x - mean) * rstd, (unpack(word).y - mean) * rstd};
        const float2 y = scale_and_shift<N>(normalised, word_of(weights[i / 4], i % 4), word_of(biases[i / 4], i % 4));
        word = finish(column * ITERS + i / 4, i % 4, y);
      }
    }
  }

 private:
  static DEVICE void share_moments(Consumer& consumer, Fragment& x) {
    float sums[COLUMNS] = {}, squares[COLUMNS] = {};
#pragma unroll
    for (int column = 0; column < COLUMNS; column++)
#pragma unroll
      for (int i = 0; i < 4 * ITERS; i++) {
        const float2 pair = unpack(word_of(x.values[column * ITERS + i / 4], i % 4));
        sums[column] += pair.x + pair.y, squares[column] += pair.x * pair.x + pair.y * pair.y;
      }
    const float2 moments = {N.centers ? warp_reduce_scatter(sums) : 0, warp_reduce_scatter(squares)};
    if (lane() < COLUMNS) consumer.smem.moments[lane()][warp_index()] = moments;
    sync_consumers();
  }
};

struct InputConfig {
  Param id;  // the buffer's offset, with a number for the norm and the rounding in its four low bits
  int width;
  NormConfig norm;
  Fp8InputConfig fp8;
};

// Brings the input's elements from `start` on into shared memory, as many as fit, unless they are there.
template <InputConfig I>
DEVICE void load_input(Consumer& consumer, Params params, int start = 0) {
  constexpr int WIDTH = const_min(I.width, INPUT_WIDTH);
  constexpr bool IS_WHOLE = WIDTH == I.width;
  static_assert(IS_WHOLE || !(I.norm.is_on || I.fp8.is_on));
  const int id = params.integer(I.id), offset = id & ~15;
  if (IS_WHOLE && consumer.resident == id) return;
  FragmentNorm<I.norm, WIDTH> norm(params);
  const auto static_scale = Element<I.fp8.static_scale>::load(params, 0);
  InputFragment<WIDTH> x = {IS_WHOLE ? WIDTH : min(I.width - start, WIDTH)};
  if (I.norm.is_on && consumer.resident == offset) x.load_shared(consumer);
  else x.poll_buffer(consumer, consumer.buffer(offset) + start / 2, buffer_pitch(I.width));
  if constexpr (I.norm.is_on) norm.apply(consumer, x, [](int, int, float2 y) { return Half::pack(y.x, y.y); });
  if constexpr (I.fp8.is_on) round_input<I.fp8>(consumer, x, static_scale);
  if constexpr (!IS_WHOLE) sync_consumers();  // another warp may still read the part before
  x.store_shared(consumer);
  sync_consumers();
  consumer.resident = IS_WHOLE ? id : -1;
}
