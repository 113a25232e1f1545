// What becomes of a tile's sums; product.py says what each epilogue computes. One is made for every 16 rows of a warp,
// and is then given those rows' slabs from left to right.
#pragma once

#include "slabs.cuh"

#define EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < 16; i++)

struct Epilogue {
  Dropout dropouts[2];

  DEVICE Epilogue(const Problem& problem, Place first) {
    if constexpr (DROPOUT) {
      u64 seed = *static_cast<const u64*>(problem.extras[0]);
      for (int r = 0; r < 2; r++) dropouts[r] = Dropout::of(seed, first.outer + row_of(2 * r), problem.scalars[0]);
    }
  }

  // Each lane draws the key of one column.
  DEVICE void dropout_factors(Place at, float* factors) const {
    u32 own = DROPOUT ? dropouts[0].col_key(at.inner + lane()) : 0, key[2];
    EACH_ELEMENT(i) {
      if (DROPOUT && i % 4 < 2) key[i % 2] = __shfl_sync(~0u, own, col_of(i));
      factors[i] = DROPOUT ? dropouts[i / 2 % 2].factor(key[i % 2]) : 1;
    }
  }

  DEVICE void close() {}
};

struct Plain : Epilogue {
  using Epilogue::Epilogue;

  DEVICE void operator()(Slabs& slabs, int slab, const float* sums, const Slab*) {
    if constexpr (WIDE) slabs.write_wide(slab, sums);
    else slabs.write(0, slab, Slab::of(sums));
  }
};

struct Activate : Epilogue {
  using Epilogue::Epilogue;

  DEVICE void operator()(Slabs& slabs, int slab, const float* sums, const Slab* residual) {
    if constexpr (OUTPUTS == 2) slabs.write(1, slab, Slab::of(sums));
    float y[16];
    dropout_factors(slabs.place(slab), y);
    EACH_ELEMENT(i) {
      y[i] *= activate<ACTIVATION>(sums[i]).value;
      if constexpr (INPUTS == 1) y[i] += (*residual)[i];
    }
    slabs.write(0, slab, Slab::of(y));
  }
};

struct Slope : Epilogue {
  using Epilogue::Epilogue;

  DEVICE void operator()(Slabs& slabs, int slab, const float* dhidden, const Slab* z) {
    float kept[16], dz[16], hidden[16];
    dropout_factors(slabs.place(slab), kept);
    EACH_ELEMENT(i) {
      auto [value, slope] = activate<ACTIVATION>((*z)[i]);
      dz[i] = dhidden[i] * slope * kept[i], hidden[i] = value * kept[i];
    }
    slabs.write(0, slab, Slab::of(dz));
    if constexpr (OUTPUTS == 2) slabs.write(1, slab, Slab::of(hidden));
  }
};

struct Gate : Epilogue {
  using Epilogue::Epilogue;

  DEVICE void operator()(Slabs& slabs, int slab, const float* gate, const Slab*) {
    const float* up = gate + COLS / 4;
    float hidden[16];
    if constexpr (OUTPUTS == 3) slabs.write(1, slab, Slab::of(gate)), slabs.write(2, slab, Slab::of(up));
    EACH_ELEMENT(i) hidden[i] = activate<ACTIVATION>(gate[i]).value * up[i];
    slabs.write(0, slab, Slab::of(hidden));
  }
};

struct GateSlope : Epilogue {
  using Epilogue::Epilogue;

  DEVICE void operator()(Slabs& slabs, int slab, const float* dhidden, const Slab* inputs) {
    float dgate[16], dup[16], hidden[16];
    EACH_ELEMENT(i) {
      auto [value, slope] = activate<ACTIVATION>(inputs[0][i]);
      float up = inputs[1][i];
      dgate[i] = dhidden[i] * up * slope, dup[i] = dhidden[i] * value, hidden[i] = value * up;
    }
    slabs.write(0, slab, Slab::of(dgate));
    slabs.write(1, slab, Slab::of(dup));
    if constexpr (OUTPUTS == 3) slabs.write(2, slab, Slab::of(hidden));
  }
};

struct Exponentiate {
  const Problem& problem;
  Place first;
  int label[2], end;  // relative to this thread's first column
  float level[2], top[2], total[2];

  DEVICE Exponentiate(const Problem& problem, Place first) : problem(problem), first(first) {
    end = problem.terms[0].cols - first.inner - col_of(0);
    for (int r = 0; r < 2; r++) {
      int row = min(first.outer + row_of(2 * r), problem.terms[0].rows - 1);
      label[r] = static_cast<const int*>(problem.extras[0])[row] - first.inner - col_of(0);
      level[r] = static_cast<const float*>(problem.extras[1])[row];
      top[r] = -infinity(), total[r] = 0;
    }
  }

  DEVICE void operator()(Slabs& slabs, int slab, const float* sums, const Slab*) {
    float grown[16];
    EACH_ELEMENT(i) {
      int r = i / 2 % 2, col = slab % SLABS_ACROSS * SLAB_COLS + i / 4 * 8 + i % 2;
      float logit = sums[i] * problem.scalars[0], slope = 1;
      if constexpr (CAPPED) {
        float squashed = quick_tanh(logit);
        logit = squashed * problem.scalars[1], slope = 1 - squashed * squashed;
      }
      float above = col < end && col != label[r] ? logit - level[r] : -infinity(), power = quick_exp2(above);
      top[r] = fmaxf(top[r], above), total[r] += power, grown[i] = power * slope;
    }
    slabs.write(0, slab, Slab::of(grown));
  }

  DEVICE void close() {
    int rows = problem.terms[0].rows;
    for (int r = 0; r < 2; r++) {
      for (int apart = 1; apart <= 2; apart++) {
        top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], apart));
        total[r] += __shfl_xor_sync(~0u, total[r], apart);
      }
      int row = first.outer + row_of(2 * r);
      if (lane() % 4 == 0 && row < rows)
        ((float2*)problem.extras[2])[(long long)(first.inner / TILE_COLS) * rows + row] = {top[r], total[r]};
    }
  }
};
