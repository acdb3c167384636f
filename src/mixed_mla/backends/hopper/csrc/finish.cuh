// An accumulator's sums become cells, of the output or of a partial.
#pragma once
#include "partials.cuh"
#include "values.cuh"

DEVICE float normaliser(const Handoff& handoff, u32 row, float unit) {
  float sum = handoff.sum(row);
  return sum == 0 ? 0 : __fdividef(unit, sum);
}

DEVICE float2 weight_of(const Handoff& handoff, u32 row, float unit, int exponent) {
  return {handoff.lse(row), normaliser(handoff, row, unit) * power_of_two(exponent)};
}

// The cell of the thread's row r. Where its two columns are a MATRIX apart, it trades with other quads.
DEVICE void pack_cell(Cell& pairs, const Output& out, int own, int r, float factor, bool fp16) {
  UNROLL for (int m = 0; m < STRIPS; ++m) {
    const float* x = out[own][m] + r / 2 * MATRIX_RESULTS + r % 2;
    pairs[m] = pack(fp16, x[0] * factor, x[2] * factor);
    if constexpr (Format::COLUMNS_APART) {
      pairs[m] = permute(pairs[m], __shfl_xor_sync(ALL_LANES, pairs[m], QUAD), quad() % 2 ? HIGH_SWAPPED : LOW_SHORTS);
    } else if (is_tail(own, m)) {
      auto of_quad = [&](u32 from) { return __shfl_sync(ALL_LANES, pairs[m], from % QUADS * QUAD + in_quad()); };
      pairs[m] = permute(of_quad(2 * quad()), of_quad(2 * quad() + 1), quad() < QUADS / 2 ? LOW_SHORTS : HIGH_SHORTS);
    }
  }
}

DEVICE void store_output(const Arguments& args, const Split& split, const Output& out, float unit,
                         const Handoff& handoff) {
  u32 rows = split.rows;
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    u16* place = place_of(args, split, row(r), side(0), warp(), quad());
    float factor = normaliser(handoff, row(r), unit);
    UNROLL for (int own = 0; own < OWN_SIDES; ++own) {
      Cell pairs;
      pack_cell(pairs, out, own, r, factor, args.shapes.out_type == FP16);
      if (row(r) < rows) store_cell(place + first_column(own, 0, 0), pairs);
    }
  }
}

DEVICE void store_partial(Partial& partial, const Output& out, float unit, const Handoff& handoff) {
  constexpr int SIDE_RESULTS = STRIPS * MATRIX_RESULTS;  // of two rows
  int kept[(OWN_ROWS + QUADS - 1) / QUADS] = {};  // the exponents of rows quad(), quad() + QUADS
  UNROLL for (int two = 0; two < OWN_ROWS; two += 2) {
    float bounds[2] = {};  // sums are quicker than maxima
    UNROLL for (int i = 0; i < SIDE_RESULTS * OWN_SIDES; ++i) {
      bounds[i % 2] += fabsf(out[i / SIDE_RESULTS][i / MATRIX_RESULTS % STRIPS][2 * two + i % MATRIX_RESULTS]);
    }
    u32 tops = permute(__float_as_uint(bounds[0]), __float_as_uint(bounds[1]), HIGH_SHORTS);
    UNROLL for (int step = QUAD; step < WARP; step *= 2) {
      tops = max_halves(tops, __shfl_xor_sync(ALL_LANES, tops, step));
    }
    UNROLL for (int r = two; r < two + 2; ++r) {
      int exponent = partial_exponent(tops >> r % 2 * SHORT_BITS);
      if (quad() == r % QUADS) kept[r / QUADS] = exponent;
      UNROLL for (int own = 0; own < OWN_SIDES; ++own) {
        Cell pairs;
        pack_cell(pairs, out, own, r, power_of_two(-exponent), true);
        StoredCell* cells = partial.cells + row(0) * ROW_CELLS + SET_CELLS * (WARPS * side(own) + warp()) + quad();
        store_relaxed(cells + (r % 2 + r / 2 * MATRIX) * ROW_CELLS, stored(pairs));
      }
    }
  }
  UNROLL for (int first = 0; first < OWN_ROWS; first += QUADS) {
    u32 own_row = row(first + quad()) % ROWS;
    float2 weight = weight_of(handoff, own_row, unit, kept[first / QUADS]);
    UNROLL for (int own = 0; own < OWN_SIDES; ++own) {
      if (quad() < OWN_ROWS) store_relaxed(partial.weights[WARPS * side(own) + warp()] + own_row, weight);
    }
  }
}
