// `Number` is a tensor's dtype, as `number_macros` names it. It converts to and from float.
#pragma once

#if NUMBER_BITS == 32
using Number = float;
#else
struct Number {
  unsigned short bits;

  Number() = default;
  __device__ Number(float value) { asm("cvt.rn." NUMBER_TYPE ".f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    if (NUMBER_TYPE[0] == 'b') return __uint_as_float(bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
#endif
