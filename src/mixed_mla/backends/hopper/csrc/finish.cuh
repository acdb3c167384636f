// The end of a split: the output if the request is this worker's alone, and a partial if not.
#pragma once
#include "partials.cuh"
#include "softmax.cuh"
#include "values.cuh"

// Where a cell's first pair belongs in a row of the output. 16-bit formats trade columns to make neighbours.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 row, u32 side, u32 warp, u32 quad) {
  u32 in_sixteen = UPRIGHT ? quad / 4 * 32 + quad % 4 * 2 : FAMILY == PLAIN ? quad % 2 * 8 + quad / 2 * 2 : 2 * quad;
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
DEVICE float normaliser(const Handoff& handoff, u32 row, float unit) {
  float sum = sum_of(handoff, row);
  return sum == 0 ? 0 : __fdividef(unit, sum);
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

DEVICE void store_output(const Arguments& args, const Split& split, const Output& out, float unit, const Handoff& handoff) {
  u32 rows = split.rows;
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    u16* place = place_of(args, split, row(r), side(0), warp(), quad());
    float factor = normaliser(handoff, row(r), unit);
    UNROLL for (int own = 0; own < SIDES; ++own) {
      u32 pairs[4];
      pack_cell(pairs, out[own], r, factor, args.shapes.out_type == FP16);
      if (row(r) < rows) store_cell(place + first_column(own, 0, 0), pairs);
    }
  }
}

// A power of two brings the largest of the cells that share a unit to 2^15 at most, so fp16 keeps 11 bits of all
// within 2^-22 of that. `bound` is the high half of a float32.
DEVICE int partial_exponent(u32 bound) { return max(int(bound >> 7 & 0xFF) - 127 - 14, -126); }
DEVICE float2 weight_of(const Handoff& handoff, u32 row, float unit, int exponent) {
  return {lse_of(handoff, row), normaliser(handoff, row, unit) * power_of_two(exponent)};
}

DEVICE void store_partial(Partial& partial, const Output& out, float unit, const Handoff& handoff) {
  int kept[(OWN_ROWS + 7) / 8] = {};  // the exponents of rows quad(), quad() + 8
  UNROLL for (int two = 0; two < OWN_ROWS; two += 2) {
    float bounds[2] = {};  // sums are quicker than maxima
    UNROLL for (int i = 0; i < 16 * SIDES; ++i) bounds[i % 2] += fabsf(out[i / 16][i / 4 % 4][2 * two + i % 4]);
    u32 tops = permute(__float_as_uint(bounds[0]), __float_as_uint(bounds[1]), 0x7632);
    UNROLL for (int step = 4; step < 32; step *= 2) tops = max_halves(tops, __shfl_xor_sync(~0u, tops, step));
    UNROLL for (int r = two; r < two + 2; ++r) {
      int exponent = partial_exponent(tops >> r % 2 * 16);
      if (quad() == r % 8) kept[r / 8] = exponent;
      UNROLL for (int own = 0; own < SIDES; ++own) {
        u32 pairs[4];
        pack_cell(pairs, out[own], r, power_of_two(-exponent), true);
        uint4* cells = partial.cells + row(0) * ROW_CELLS + 8 * (4 * side(own) + warp()) + quad();
        store_relaxed(cells + (r % 2 + r / 2 * 8) * ROW_CELLS, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
      }
    }
  }
  UNROLL for (int first = 0; first < OWN_ROWS; first += 8) {
    u32 own_row = row(first + quad()) % ROWS;
    float2 weight = weight_of(handoff, own_row, unit, kept[first / 8]);
    UNROLL for (int own = 0; own < SIDES; ++own)
      if (quad() < OWN_ROWS) store_relaxed(partial.weights[4 * side(own) + warp()] + own_row, weight);
  }
}
