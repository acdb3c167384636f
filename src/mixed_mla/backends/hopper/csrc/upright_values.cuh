// An accumulator where operands are upright: out[64 rows, a side's 256 columns] += p @ V, and the end of a split.
#pragma once
#include "finish.cuh"
#include "upright_scores.cuh"

constexpr int SIDE_RESULTS = LATENT / 4, SIDE_CELLS = SIDE_RESULTS / 16;  // a thread's; the cells are of one row
using UprightOutput = float[2][SIDE_RESULTS / 2];  // a product for each 128 columns

DEVICE void accumulate(UprightOutput& out, Shared& shared, TileTurn turn, const Handoff& handoff) {
  float decays[2] = {handoff.decays[upright_row(0)], handoff.decays[upright_row(1)]};
  if (__ballot_sync(~0u, decays[0] != 1 || decays[1] != 1))
    UNROLL for (int i = 0; i < SIDE_RESULTS; ++i) out[i / 64][i % 64] *= decays[half_of(i)];
  pin(out);
  async_fence();  // for the probabilities: the scorer has no time to spare
  u64 values = advance(Panels<TILE>::operand(shared.tiles[turn.stage]), uniform(side(0)) * 4 * Panels<TILE>::PANEL_BYTES);
  wgmma_begin();
  UNROLL for (int sixteen = 0; sixteen < 4; ++sixteen) {
    UNROLL for (int i = 0; i < 2; ++i)
      wgmma_wide<IN_FP16>(out[i], probabilities(handoff, sixteen), advance(values, 2 * i * Panels<TILE>::PANEL_BYTES + sixteen * 16 * 128));
    wgmma_commit();
    wgmma_wait<1>();
    if (sixteen) shared.tile_ring.release(turn, sixteen - 1);
  }
  wgmma_wait<0>();
  pin(out);
  shared.tile_ring.release(turn);
}

DEVICE void pack_cell(u32 (&pairs)[4], const UprightOutput& out, int half, int cell, float factor, bool fp16) {
  UNROLL for (int m = 0; m < 4; ++m) {
    const float* x = out[cell / 4] + cell % 4 * 16 + 4 * m + 2 * half;
    pairs[m] = pack(fp16, x[0] * factor, x[1] * factor);
  }
}

// Pair m of thread t trades places with pair t of thread m, which gives each thread 8 neighbouring columns.
DEVICE void transpose_in_quad(u32 (&pairs)[4]) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2)
    UNROLL for (int m = 0; m < 4; ++m) {
      if (m & bit) continue;
      bool upper = in_quad() & bit;
      u32 got = __shfl_xor_sync(~0u, upper ? pairs[m] : pairs[m + bit], bit);
      pairs[m] = upper ? got : pairs[m], pairs[m + bit] = upper ? pairs[m + bit] : got;
    }
}

DEVICE void store_output(const Arguments& args, const Split& split, const UprightOutput& out, float unit, const Handoff& handoff) {
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 row = afresh(upright_row(half));
    uint4* chunks = (uint4*)place_of(args, split, row, side(0), 0, 0) + in_quad();
    float factor = normaliser(handoff, row, unit);
    bool real = row < split.rows;
    UNROLL for (int cell = 0; cell < SIDE_CELLS; ++cell) {
      u32 pairs[4];
      pack_cell(pairs, out, half, cell, factor, args.shapes.out_type == FP16);
      transpose_in_quad(pairs);
      if (real) chunks[4 * cell] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

DEVICE void store_partial(Partial& partial, const UprightOutput& out, float unit, const Handoff& handoff) {
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 row = afresh(upright_row(half));
    float bounds[2] = {};
    UNROLL for (int i = 0; i < SIDE_RESULTS; ++i)
      if (half_of(i) == half) bounds[i % 2] += fabsf(out[i / 64][i % 64]);
    int exponent = partial_exponent(__float_as_uint(max_in_quad(bounds[0] + bounds[1])) >> 16);
    uint4* cells = partial.cells + row * ROW_CELLS + side(0) * ROW_CELLS / 2 + in_quad();
    UNROLL for (int cell = 0; cell < SIDE_CELLS; ++cell) {
      u32 pairs[4];
      pack_cell(pairs, out, half, cell, power_of_two(-exponent), true);
      store_relaxed(cells + 4 * cell, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    store_relaxed(partial.weights[4 * side(0) + in_quad()] + row, weight_of(handoff, row, unit, exponent));
  }
}
