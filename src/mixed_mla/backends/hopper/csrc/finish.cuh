// The end of a split: the output if the request is this worker's alone, and a partial if not.
#pragma once
#include "partials.cuh"
#include "softmax.cuh"
#include "values.cuh"

// Where a cell's first pair belongs in a row of the output. 16-bit formats trade columns to make neighbours.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 row, u32 side, u32 warp, u32 quad) {
  u32 in_sixteen = FAMILY == PLAIN ? quad % 2 * 8 + quad / 2 * 2 : 2 * quad;
  return (u16*)(args.out + split.offset(args.shapes, args.shapes.out, row)) + first_column(side, warp, 0) + in_sixteen;
}
DEVICE void store_cell(u16* place, const u32 (&pairs)[4]) {
  UNROLL for (int m = 0; m < 4; ++m) *(u32*)(place + first_column(0, 0, m)) = pairs[m];
}
DEVICE void store_lse(const Arguments& args, const Split& split, u32 row, float base_2) {
  const Shapes& shapes = args.shapes;
  args.lse[(split.entry * shapes.q_len + split.first_query) * shapes.heads.value + split.first_row + row] = base_2 * LN_2;
}

DEVICE float sum_of(const Handoff& handoff, u32 row) {
  float4 all = handoff.per_warp[row];
  return (all.x + all.y) + (all.z + all.w);
}
DEVICE float lse_of(const Handoff& handoff, u32 row) { return handoff.shifts[row] + __log2f(sum_of(handoff, row)); }

// The cell of the thread's row r.
DEVICE void pack_cell(u32 (&pairs)[4], const float (&side)[4][RESULTS], int r, float factor, bool fp16) {
  UNROLL for (int m = 0; m < 4; ++m) {
    const float* x = side[m] + r / 2 * 4 + r % 2;
    pairs[m] = pack(fp16, x[0] * factor, x[2] * factor);
    if (FAMILY == PLAIN) pairs[m] = permute(pairs[m], __shfl_xor_sync(~0u, pairs[m], 4), quad() % 2 ? 0x3276 : 0x5410);
  }
}

DEVICE void store_output(const Arguments& args, const Split& split, u32 rows, const Output& out, const Handoff& handoff) {
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    u16* place = place_of(args, split, row(r), side(0), warp(), quad());
    UNROLL for (int own = 0; own < SIDES; ++own) {
      u32 pairs[4];
      pack_cell(pairs, out[own], r, 1, args.shapes.out_type == FP16);
      if (row(r) < rows) store_cell(place + first_column(own, 0, 0), pairs);
    }
  }
  u32 row = threadIdx.x - FIRST_ACCUMULATOR * WARPGROUP;
  if (args.lse && row < rows) store_lse(args, split, row, lse_of(handoff, row));
}

// A warp's unit brings its largest value to 2^15 at most, so fp16 keeps 11 bits of all within 2^-24 of that.
DEVICE void store_partial(Partial& partial, const Output& out, const Handoff& handoff) {
  float top = 0;
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    float bound = 0;  // sums are quicker than maxima; fmaxf then passes over a row of NaN
    UNROLL for (int i = 0; i < 8 * SIDES; ++i) bound += fabsf(out[i / 8][i / 2 % 4][r / 2 * 4 + r % 2 + i % 2 * 2]);
    top = fmaxf(top, bound);
  }
  int exponent = max(int(__reduce_max_sync(~0u, __float_as_uint(top)) >> 23) - 127 - 14, -126);
  UNROLL for (int own = 0; own < SIDES; ++own) {
    uint4* cells = partial.cells + row(0) * ROW_CELLS + 8 * (4 * side(own) + warp()) + quad();
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      u32 pairs[4];
      pack_cell(pairs, out[own], r, power_of_two(-exponent), true);
      store_relaxed(cells + (r % 2 + r / 2 * 8) * ROW_CELLS, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }
  UNROLL for (u32 first = 0; first < ROWS; first += 32) {
    float2 weight = {lse_of(handoff, (first + lane()) % ROWS), power_of_two(exponent)};
    UNROLL for (int own = 0; own < SIDES; ++own)
      if (lane() < ROWS) store_relaxed(partial.weights[4 * side(own) + warp()] + first + lane(), weight);
  }
}

DEVICE void finish(const Arguments& args, const Split& split, Output& out, float unit, const Handoff& handoff) {
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    float sum = sum_of(handoff, row(r));
    scale_row(out, r, sum == 0 ? 0 : __fdividef(unit, sum));
  }
  if (uniform(split.workers) == 1) store_output(args, split, split.rows, out, handoff);
  else store_partial(Partials(args, split).of(split.rank), out, handoff);
}
