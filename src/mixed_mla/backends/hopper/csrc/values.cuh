// The second product: out^T[LATENT, ROWS] += V^T @ p. A wgmma takes a step of the tokens by a strip of the columns.
#pragma once
#include "shared.cuh"

constexpr int OWN_SIDES = SIDES / ACCUMULATORS;
using Side = float[STRIPS][RESULTS];  // the warp's WARP_M columns of each strip, by all rows
using Output = Side[OWN_SIDES];

DEVICE u32 side(int own) { return OWN_SIDES == SIDES ? own : threadIdx.x / WARPGROUP - FIRST_ACCUMULATOR; }

DEVICE u64 probabilities(const Handoff& handoff, int step) {
  constexpr int MATRIX_BYTES = MATRIX * CHUNK_BYTES;
  return advance(descriptor(handoff.p, ROWS * CHUNK_BYTES, MATRIX_BYTES, false), step * ROWS * STEP_BYTES);
}

// Where the tensor cores read the tile as it is. A thread gets columns quad() and quad() + MATRIX of the warp's.
DEVICE void accumulate_panels(Output& out, const u8* tile, const Handoff& handoff) {
  static_assert(MMA_M == PANEL_COLUMNS, "a strip is a panel");
  u64 values = TilePanels::operand(tile);
  wgmma_begin();
  ROLLED for (int step = 0; step < TILE_STEPS; ++step) {
    UNROLL for (int m = 0; m < STRIPS * OWN_SIDES; ++m) {
      u64 strip = advance(values, m * TilePanels::PANEL_BYTES + step * STEP * LINE_BYTES);
      wgmma_shared<IN_FP16, true>(out[m / STRIPS][m % STRIPS], strip, probabilities(handoff, step), true);
    }
  }
  wgmma_commit();
}

// Where it has a byte for each value. Bytes are transposed two at a time, so a thread gets columns 2 * quad() and the
// next of the warp's. The products go by strips, then steps, then sides; a load has the bytes of two.
template <class F> DEVICE void accumulate_bytes(Output& out, const u8* bytes, const Handoff& handoff) {
  constexpr int AT_ONCE = MMA_M / ROWS;  // products that are decoded together
  constexpr int AHEAD = (AT_ONCE + 1) / 2;
  constexpr int SIDE_PRODUCTS = TILE_STEPS * STRIPS;
  constexpr int SIDE_LOADS = SIDE_PRODUCTS / 2;
  constexpr int STEP_LOADS = STRIPS / 2;
  constexpr int LOADS = SIDE_LOADS * OWN_SIDES;
  Fragment words[LOADS];
  const u8* rows[STEP_LOADS];
  UNROLL for (int i = 0; i < STEP_LOADS; ++i) {
    rows[i] = bytes + F::value_offset(lane() % STEP, side(0), 2 * i + lane() / STEP, warp());
  }
  auto read = [&](int i) {
    u32 offset = F::value_offset(i / STEP_LOADS % TILE_STEPS * STEP, i / SIDE_LOADS, 0, 0);
    load_transposed(words[i], rows[i % STEP_LOADS] + offset);
  };
  UNROLL for (int i = 0; i < AHEAD; ++i) {
    read(i);
  }
  UNROLL for (int first = 0; first < 2 * LOADS; first += AT_ONCE) {
    Fragment a[AT_ONCE];
    UNROLL for (int product = first; product < first + AT_ONCE; ++product) {
      if (product % 2 == 0 && product / 2 + AHEAD < LOADS) read(product / 2 + AHEAD);
      UNROLL for (int later = 0; later < 2; ++later) {
        u32& even = a[product - first][2 * later];
        u32& odd = a[product - first][2 * later + 1];
        F::values(words[product / 2][product % 2 * 2 + later], even, odd);
        if constexpr (F::RATIOS > 0) {
          u32 pair = product / STRIPS % TILE_STEPS * (STEP / 2) + QUAD * later + in_quad();
          F::apply_ratios(even, odd, handoff.ratios, side(product / SIDE_PRODUCTS), pair);
        }
      }
    }
    pin(a);
    wgmma_begin();
    UNROLL for (int product = first; product < first + AT_ONCE; ++product) {
      u64 p = probabilities(handoff, product / STRIPS % TILE_STEPS);
      wgmma<true>(out[product / SIDE_PRODUCTS][product % STRIPS], a[product - first], p, true);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
}

DEVICE void decay_row(Output& out, int r, float decay) {
  UNROLL for (int m = 0; m < STRIPS * OWN_SIDES; ++m) {
    UNROLL for (int half = 0; half < 2; ++half) {
      out[m / STRIPS][m % STRIPS][result_of(r, half)] *= decay;
    }
  }
}

template <class F = Format> DEVICE void accumulate(Output& out, Shared& shared, TileTurn turn, const Handoff& handoff) {
  const u8* tile = shared.tiles[turn.stage];
  if (uniform(handoff.decayed)) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      decay_row(out, r, handoff.decays[row(r)]);
    }
  }
  pin(out);
  if constexpr (F::DECODES) {
    accumulate_bytes<F>(out, F::WIDENS ? handoff.widened : tile, handoff);
  } else {
    accumulate_panels(out, tile, handoff);
  }
  wgmma_wait<0>();
  pin(out);
  if constexpr (!F::WIDENS) shared.tile_ring.release(turn);
}
