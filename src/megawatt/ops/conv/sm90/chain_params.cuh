// The arguments of chain.cu, which chain.py packs. It also writes "settings.cuh".
#pragma once

#include "activation.cuh"

constexpr int CONSUMER_WARPS = 8, CONSUMER_THREADS = 32 * CONSUMER_WARPS;

// An optional tensor with a value for each sample and channel.
struct ChannelOperand {
  const float* data;
  int stride_n, stride_c;
};

// Activations, in shared memory or in a layer's `sums`. A position counts through all samples. The layout is
// [positions / VECTOR, channels, VECTOR], so that threads with adjacent channels have no bank conflicts.
struct ChainBuffer {
  int offset, channels;

  DEVICE int index(int vector, int channel) const { return offset + (vector * channels + channel) * VECTOR; }
};

struct ChainInput {
  const float* data;
  int stride_n, stride_c, stride_l, length;
  ChainBuffer buffer;
};

struct ChainLayer {
  const float* filters;
  float* y;  // or null, if only later layers read the result
  ChannelOperand conv_bias, embedding, weight, bias, scale, shift, post_scale, post_add;
  ChainBuffer first, second;  // the input is the channels of both
  ChainBuffer residual;       // with no channels if there is none
  ChainBuffer result, sums;
  int kind, rows, taps, is_transposed, length;  // `rows` is the output channels of a tile
  int group_channels, has_norm, activates;
  float eps;
  int unused;  // pads it to its alignment

  DEVICE int in_channels() const { return first.channels + second.channels; }
};

struct ChainParams {
  float* sums;  // all ones at the launch
  ChainInput inputs[INPUTS];
  ChainLayer layers[LAYERS];
  short order[2 * LAYERS];  // i to convolve layer i, and ~i to finish it
};

struct alignas(4 * VECTOR) Positions {
  float at[VECTOR];
};
