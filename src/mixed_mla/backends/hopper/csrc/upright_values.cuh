// An accumulator where operands are upright: out[ROWS, SIDE_COLUMNS] += p @ V, and the end of a split.
#pragma once
#include "finish.cuh"
#include "upright_scores.cuh"

// A side is taken in bands of columns, each the N of wgmma_wide.
constexpr int BANDS = UPRIGHT ? SIDE_COLUMNS / BAND_COLUMNS : 1;
static_assert(!UPRIGHT || SIDE_COLUMNS % BAND_COLUMNS == 0, "a side is whole bands");
static_assert(!UPRIGHT || ACCUMULATORS == SIDES, "an accumulator has one side");

// A thread's results, and its cells of one row.
constexpr int BAND_RESULTS = BAND_COLUMNS / MATRIX * MATRIX_RESULTS;
constexpr int UPRIGHT_RESULTS = BANDS * BAND_RESULTS;
constexpr int CELL_RESULTS = CELL_PAIRS * MATRIX_RESULTS;  // with those of the other row among them
constexpr int BAND_CELLS = BAND_RESULTS / CELL_RESULTS;
constexpr int OWN_CELLS = BANDS * BAND_CELLS;
using UprightOutput = float[BANDS][BAND_RESULTS];

DEVICE void accumulate(UprightOutput& out, Shared& shared, TileTurn turn, const Handoff& handoff) {
  constexpr int SIDE_BYTES = SIDE_COLUMNS / PANEL_COLUMNS * TilePanels::PANEL_BYTES;
  constexpr int BAND_BYTES = SIDE_BYTES / BANDS;
  float decays[2] = {handoff.decays[upright_row(0)], handoff.decays[upright_row(1)]};
  if (__ballot_sync(ALL_LANES, decays[0] != 1 || decays[1] != 1)) {
    UNROLL for (int i = 0; i < UPRIGHT_RESULTS; ++i) {
      out[i / BAND_RESULTS][i % BAND_RESULTS] *= decays[half_of(i)];
    }
  }
  pin(out);
  async_fence();  // for the probabilities: the scorer has no time to spare
  u64 values = advance(TilePanels::operand(shared.tiles[turn.stage]), uniform(side(0)) * SIDE_BYTES);
  wgmma_begin();
  UNROLL for (int step = 0; step < TILE_STEPS; ++step) {
    UNROLL for (int band = 0; band < BANDS; ++band) {
      wgmma_wide<IN_FP16>(out[band], probabilities(handoff, step),
                          advance(values, band * BAND_BYTES + step * STEP * LINE_BYTES));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step) shared.tile_ring.release(turn, step - 1);
  }
  wgmma_wait<0>();
  pin(out);
  shared.tile_ring.release(turn);
}

DEVICE void pack_cell(Cell& pairs, const UprightOutput& out, int half, int cell, float factor, bool fp16) {
  UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
    const float* x = out[cell / BAND_CELLS] + cell % BAND_CELLS * CELL_RESULTS + MATRIX_RESULTS * m + 2 * half;
    pairs[m] = pack(fp16, x[0] * factor, x[1] * factor);
  }
}

// Pair m of thread t trades places with pair t of thread m, which gives each thread a chunk of neighbouring columns.
DEVICE void transpose_in_quad(Cell& pairs) {
  static_assert(!UPRIGHT || CELL_PAIRS == QUAD);
  UNROLL for (int bit = 1; bit < CELL_PAIRS; bit *= 2) {
    UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
      if (m & bit) continue;
      bool upper = in_quad() & bit;
      u32 got = __shfl_xor_sync(ALL_LANES, upper ? pairs[m] : pairs[m + bit], bit);
      pairs[m] = upper ? got : pairs[m];
      pairs[m + bit] = upper ? pairs[m + bit] : got;
    }
  }
}

DEVICE void store_output(const Arguments& args, const Split& split, const UprightOutput& out, float unit,
                         const Handoff& handoff) {
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 row = afresh(upright_row(half));
    StoredCell* chunks = (StoredCell*)place_of(args, split, row, side(0), 0, 0) + in_quad();
    float factor = normaliser(handoff, row, unit);
    bool real = row < split.rows;
    UNROLL for (int cell = 0; cell < OWN_CELLS; ++cell) {
      Cell pairs;
      pack_cell(pairs, out, half, cell, factor, args.shapes.out_type == FP16);
      transpose_in_quad(pairs);
      if (real) chunks[QUAD * cell] = stored(pairs);
    }
  }
}

// A quad's cells of a side share one unit, which each of its threads writes for one set.
DEVICE void store_partial(Partial& partial, const UprightOutput& out, float unit, const Handoff& handoff) {
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 row = afresh(upright_row(half));
    float bounds[2] = {};
    UNROLL for (int i = 0; i < UPRIGHT_RESULTS; ++i) {
      if (half_of(i) == half) bounds[i % 2] += fabsf(out[i / BAND_RESULTS][i % BAND_RESULTS]);
    }
    int exponent = partial_exponent(__float_as_uint(max_in_quad(bounds[0] + bounds[1])) >> SHORT_BITS);
    StoredCell* cells = partial.cells + row * ROW_CELLS + side(0) * ROW_CELLS / SIDES + in_quad();
    UNROLL for (int cell = 0; cell < OWN_CELLS; ++cell) {
      Cell pairs;
      pack_cell(pairs, out, half, cell, power_of_two(-exponent), true);
      store_relaxed(cells + QUAD * cell, stored(pairs));
    }
    store_relaxed(partial.weights[SIDE_SETS * side(0) + in_quad() % SIDE_SETS] + row,
                  weight_of(handoff, row, unit, exponent));
  }
}
