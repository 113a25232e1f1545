// The activation that both conv1d kernels end with.
#pragma once

#include "numbers.cuh"
#include "settings.cuh"

// The approximate GELU of numbers.cuh is accurate enough only for 16-bit results.
DEVICE float precise_activation(float x) {
  return ACTIVATION == Activation::gelu ? x * normcdff(x) : activate<ACTIVATION>(x).value;
}
