// A launch's arguments, and the order in which its tiles are dealt out. "settings.cuh" is written for each build.
#pragma once

#include "numbers.cuh"
#include "tma.cuh"
#include "settings.cuh"

// In ping-pong a warpgroup has a tile to itself. Otherwise the two share one, and each takes ROWS rows.
constexpr int TILE_ROWS = PINGPONG ? ROWS : 2 * ROWS, BLOCKS = ROWS / 64;
// A gate's tile is half one term's columns and half the same columns of the other's.
constexpr int TILE_COLS = PAIRED ? COLS / 2 : COLS;
constexpr int STEP_DEPTH = FP8 ? 128 : 64;

struct Term {
  const unsigned short* bias;
  unsigned short* row_sums;
  const float *a_scales, *b_scales;
  char* loose;  // the output, if TMA cannot address it
  long long stride_batch, stride_row;
  int rows, cols, steps, tiles, a_batched, b_batched, stride_a_scales, stride_b_scales;
};

struct Problem {
  TensorMap a[3], b[3], outputs[3], inputs[2];
  Term terms[3];
  float4* partials;
  int* arrivals;
  const int* only_if;
  const void* extras[3];  // the epilogue's
  float scalars[2];
  int apart;              // each term has an output of its own; otherwise the terms are summed
  int steps;              // of the sum
  int whole_tiles, splits, units, band;
};

// What one warpgroup does between two epilogues: a tile, or a share of the steps of one of the last tiles.
struct Unit {
  int output, batch, row, col;
  int first, steps;
  int split, split_tile;  // the latter is negative for a whole tile
};

// Clusters take units in turn. The tiles of one wave lie in a band of rows, so that they share operands in L2.
DEVICE Unit locate(const Problem& problem, int index) {
  Unit unit = {};
  u32 tile = index, past = index - problem.whole_tiles;
  unit.split_tile = -1;
  if (index >= problem.whole_tiles) {
    u32 tail = (problem.units - problem.whole_tiles) / problem.splits;
    unit.split = past / tail, unit.split_tile = past % tail;
    tile = problem.whole_tiles + unit.split_tile;
  }
  while (tile >= problem.terms[unit.output].tiles) tile -= problem.terms[unit.output++].tiles;

  const Term& term = problem.terms[unit.output];
  u32 down = (term.rows - 1) / (CLUSTER * TILE_ROWS) + 1, across = (term.cols - 1) / TILE_COLS + 1;
  unit.batch = tile / (down * across), tile %= down * across;
  u32 band = tile / (problem.band * across), within = tile % (problem.band * across);
  u32 height = min(problem.band, int(down - band * problem.band)), col = within / height;
  unit.row = ((band * problem.band + within % height) * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS;
  unit.col = (band % 2 ? across - 1 - col : col) * TILE_COLS;

  unit.steps = problem.apart ? term.steps : problem.steps;
  if (unit.split_tile >= 0) {
    unit.first = u32(unit.steps * unit.split) / problem.splits;
    unit.steps = u32(unit.steps * (unit.split + 1)) / problem.splits - unit.first;
  }
  return unit;
}

// A unit's walk through the steps of its terms.
struct Cursor {
  int term, step;

  DEVICE Cursor(const Problem& problem, const Unit& unit) : term(unit.output), step(unit.first) {
    while (step >= problem.terms[term].steps) step -= problem.terms[term++].steps;
  }

  DEVICE void next(const Problem& problem) {
    if (++step == problem.terms[term].steps) term++, step = 0;
  }
};
