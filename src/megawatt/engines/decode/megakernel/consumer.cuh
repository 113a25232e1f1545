// The state of a block's consumer warps.
#pragma once

#include "activation_buffers.cuh"
#include "elements.cuh"
#include "load_pipeline.cuh"
#include "mma.cuh"

struct Consumer : Block {
  LoadPipeline pipeline;
  WaitTimeout timeout;
  int batches_done = 0;
  int resident = -1;  // the id of what `smem.input` holds

  template <typename Stage>
  DEVICE void run(Stage stage) { stage.compute(*this); }

  // Returns the shared memory of a stage that needs no GEMV input.
  template <typename T>
  DEVICE T& scratch() {
    static_assert(sizeof(T) <= SCRATCH_BYTES);
    resident = -1;
    return *reinterpret_cast<T*>(smem.scratch);
  }
};
