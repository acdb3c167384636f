// The first product: s[TILE, ROWS] = K @ q^T, in steps of the latent values and then of the rotary ones.
#pragma once
#include "shared.cuh"

// Where the tensor cores read the tile as it is.
DEVICE void multiply_panels(Scores& s, const u8* tile, const u8* q) {
  u64 keys = TilePanels::operand(tile);
  u64 query = QueryPanels::operand(q);
  auto take = [&](int panel, int steps) {
    UNROLL for (int step = 0; step < steps; ++step) {
      u64 k = advance(keys, panel * TilePanels::PANEL_BYTES + STEP_BYTES * step);
      u64 rows = advance(query, panel * QueryPanels::PANEL_BYTES + STEP_BYTES * step);
      wgmma_shared<IN_FP16, false>(s, UPRIGHT ? rows : k, UPRIGHT ? k : rows, panel | step);
    }
  };
  async_fence();
  wgmma_begin();
  ROLLED for (int panel = 0; panel < WHOLE_PANELS; ++panel) {
    take(panel, PANEL_STEPS);
  }
  take(WHOLE_PANELS, STEPS % PANEL_STEPS);
  wgmma_commit();
}

DEVICE void read_marks(Tokens& tokens, const Shared& shared, u32 stage) {
  UNROLL for (int half = 0; half < 2; ++half) {
    tokens.marks[half] = shared.marks[stage][token(half)];
  }
}

DEVICE bool has_marks(const Shared& shared, u32 stage) {
  static_assert(TILE == 2 * WARP, "a lane looks at two");
  const u32* marks = shared.marks[stage];
  return __ballot_sync(ALL_LANES, marks[2 * lane()] | marks[2 * lane() + 1]);
}

// Starts the product. `near_end()` runs before its last round where tokens are decoded, and else once it has started.
template <class NearEnd, class F = Format>
DEVICE void multiply(Scores& s, Tokens& tokens, Shared& shared, u32 stage, Handoff& handoff, NearEnd near_end) {
  const u8* tile = shared.tiles[stage];
  if constexpr (!ONE_GAIN) read_marks(tokens, shared, stage);  // else they are seldom needed
  if constexpr (F::DECODES) {
    F::multiply(s, tokens, shared.q, tile, shared.scale_rows[stage], handoff.widened, [&](int step) {
      if (step == F::LAST_ROUND) near_end();
    });
  } else {
    multiply_panels(s, tile, shared.q);
    near_end();
  }
}

// Ends it, with base-2 scores of the thread's two tokens; -inf where there is no token.
DEVICE void score(Scores& s, const Tokens& tokens, const Shared& shared) {
  float gains[OWN_ROWS];
  load_rows(gains, shared.gains);
  wgmma_wait<0>();
  pin(s);
  UNROLL for (int i = 0; i < RESULTS; ++i) {
    float gain = gains[row_of(i)];
    float mark = __uint_as_float(tokens.marks[half_of(i)]);
    s[i] = Format::RELATIVE_SCORES ? fmaf(s[i] * gain, tokens.largest(half_of(i)), mark) : fmaf(s[i], gain, mark);
  }
}
