// The ring through which one warp streams every layer's filters, as far ahead of the consumers as it has room.
//
// A slot is [rows, CONSUMER_THREADS, taps]: a tile's filters for as many input channels as there are consumers.
#pragma once

#include "chain_params.cuh"
#include "pdl.cuh"
#include "tma.cuh"

struct FilterRing {
  float* slots;
  Barrier ready, empty;
  PipelineState<SLOTS> state;

  DEVICE float* slot() const { return slots + state.stage * SLOT_FLOATS; }
};

DEVICE void load_slot(const ChainLayer& layer, const FilterRing& ring, int first_row, int first_channel) {
  const int taps = layer.taps, rows = min(layer.rows, layer.result.channels - first_row);
  const int channels = min(CONSUMER_THREADS, layer.in_channels() - first_channel);
  const int stride_row = taps * (layer.is_transposed ? 1 : layer.in_channels());
  const int stride_channel = taps * (layer.is_transposed ? layer.result.channels : 1);
  const float* src = layer.filters + first_row * stride_row + first_channel * stride_channel;
  const u32 dst = shared_address(ring.slot()), pitch = 4 * CONSUMER_THREADS * taps;
  const Barrier ready = ring.ready[ring.state.stage];
  const bool is_aligned = u64(layer.filters) % 16 == 0 && stride_row % 4 == 0;
  if (is_aligned && !layer.is_transposed) {
    if (lane() == 0) ready.expect(4 * rows * channels * taps);
    __syncwarp();
    if (lane() < rows)
      load_bulk(dst + lane() * pitch, ready, src + lane() * stride_row, 4 * channels * taps, evict_first_policy());
    return;
  }
#pragma unroll 1
  for (int channel = lane(); channel < channels; channel += 32)
#pragma unroll 1
    for (int row = 0; row < rows; row++)
#pragma unroll 1
      for (int tap = 0; tap < taps; tap += is_aligned ? 4 : 1) {
        const u32 to = dst + row * pitch + 4 * (channel * taps + tap);
        const float* from = src + row * stride_row + channel * stride_channel + tap;
        if (is_aligned) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
        else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
      }
  ready.arrive_after_warp_copies();
}

// Every block reads all of a layer's operands, so each prefetches a part of them into L2.
DEVICE void prefetch_operands(const ChainLayer& layer) {
  const ChannelOperand* operands = &layer.conv_bias;
#pragma unroll 1
  for (int i = 0; i < 8; i++)
    if (const int channel = 32 * blockIdx.x + lane(); operands[i].data && channel < layer.result.channels)
      prefetch_to_l2(operands[i].data + channel * operands[i].stride_c);
}

DEVICE void load_filters(const ChainParams& params, FilterRing ring) {
#pragma unroll 1
  for (const ChainLayer& layer : params.layers) {
    prefetch_operands(layer);
#pragma unroll 1
    for (int row = blockIdx.x * layer.rows; row < layer.result.channels; row += gridDim.x * layer.rows)
#pragma unroll 1
      for (int channel = 0; channel < layer.in_channels(); channel += CONSUMER_THREADS, ring.state.next()) {
        ring.empty[ring.state.stage].wait(ring.state.phase ^ 1);
        load_slot(layer, ring, row, channel);
      }
  }
}
