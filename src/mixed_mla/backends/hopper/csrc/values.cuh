// The second product: out^T[LATENT, ROWS] += V^T @ p. A wgmma takes a step of the tokens by a strip of the columns.
#pragma once
#include "shared.cuh"

constexpr int OWN_SIDES = SIDES / ACCUMULATORS;
using Side = float[STRIPS][RESULTS];  // the warp's WARP_M columns of each strip, by all rows
using Output = Side[OWN_SIDES];

DEVICE u32 side(int own) { return OWN_SIDES == SIDES ? own : threadIdx.x / WARPGROUP - FIRST_ACCUMULATOR; }

// Whether the strip is the format's TAIL. Its columns then lie as in accumulate_panels.
DEVICE bool is_tail(int own, int strip) {
  return TAIL > 0 && strip == STRIPS - 1 && own == OWN_SIDES - 1 &&
         (OWN_SIDES == SIDES || uniform(side(own)) == SIDES - 1);
}

DEVICE u64 probabilities(const Handoff& handoff, int step) {
  constexpr int MATRIX_BYTES = MATRIX * CHUNK_BYTES;
  return advance(descriptor(handoff.p, ROWS * CHUNK_BYTES, MATRIX_BYTES, false), step * ROWS * STEP_BYTES);
}

// Where the tensor cores read the tile as it is. A thread gets columns quad() and quad() + MATRIX of the warp's.
DEVICE void accumulate_panels(Output& out, const u8* tile, const Handoff& handoff) {
  static_assert(MMA_M == PANEL_COLUMNS, "a strip is a panel");
  u64 values = TilePanels::operand(tile);
  if constexpr (OWN_SIDES < SIDES) values = advance(values, uniform(side(0)) * STRIPS * TilePanels::PANEL_BYTES);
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
  constexpr int LOAD_STRIPS = STRIPS > 1 ? 2 : 1;
  constexpr int LOAD_TOKENS = WARP / LOAD_STRIPS;
  constexpr int STEP_LOADS = STRIPS / LOAD_STRIPS;
  constexpr int LOADS = SIDE_LOADS * OWN_SIDES;
  constexpr bool SIDES_SHARE_LINES = SIDE_COLUMNS < LINE_BYTES;  // so that the shuffle moves a chunk between them
  constexpr int BASES = SIDES_SHARE_LINES ? OWN_SIDES : 1;
  Fragment words[LOADS], tail;
  bool has_tail = is_tail(OWN_SIDES - 1, STRIPS - 1);
  const u8* rows[BASES][STEP_LOADS];
  UNROLL for (int i = 0; i < BASES * STEP_LOADS; ++i) {
    u32 strip = 2 * (i % STEP_LOADS) + lane() / LOAD_TOKENS;
    rows[i / STEP_LOADS][i % STEP_LOADS] =
        bytes + F::value_offset(lane() % LOAD_TOKENS, side(i / STEP_LOADS), strip, warp());
  }
  auto read = [&](int i) {
    int own = i / SIDE_LOADS;
    u32 offset = F::value_offset(i % SIDE_LOADS / STEP_LOADS * LOAD_TOKENS, own / BASES, 0, 0);
    load_transposed(words[i], rows[own % BASES][i % STEP_LOADS] + offset);
  };
  UNROLL for (int i = 0; i < AHEAD; ++i) {
    read(i);
  }
  UNROLL for (int first = 0; first < 2 * LOADS; first += AT_ONCE) {
    Fragment a[AT_ONCE];
    UNROLL for (int product = first; product < first + AT_ONCE; ++product) {
      if (product % 2 == 0 && product / 2 + AHEAD < LOADS) read(product / 2 + AHEAD);
      int step = product / STRIPS % TILE_STEPS;
      int strip = product % STRIPS;
      int own = product / SIDE_PRODUCTS;
      UNROLL for (int later = 0; later < 2; ++later) {
        u32& even = a[product - first][2 * later];
        u32& odd = a[product - first][2 * later + 1];
        F::values(words[product / 2][product % 2 * 2 + later], even, odd);
        if constexpr (F::RATIOS > 0) {
          u32 pair = step * (STEP / 2) + QUAD * later + in_quad();
          u32 ratios = ((const u32*)handoff.ratios[F::block_of(side(own), strip)])[pair];
          even = times_fp16(even, ratios);
          odd = times_fp16(odd, ratios);
        }
      }
      if constexpr (TAIL > 0) {
        if (own == OWN_SIDES - 1 && strip == STRIPS - 2) F::read_tail(tail, bytes, step);
        UNROLL for (int i = 0; i < MATRICES; ++i) {
          if (own == OWN_SIDES - 1 && strip == STRIPS - 1 && has_tail) a[product - first][i] = tail[i];
        }
      }
    }
    pin(a);
    wgmma_begin();
    UNROLL for (int product = first; product < first + AT_ONCE; ++product) {
      int step = product / STRIPS % TILE_STEPS;
      int own = product / SIDE_PRODUCTS;
      Scores& sums = out[own][product % STRIPS];
      if (own == OWN_SIDES - 1 && product % STRIPS == STRIPS - 1 && has_tail) {
        wgmma<false>(sums, a[product - first], probabilities(handoff, TILE_STEPS + step), true);
      } else {
        wgmma<true>(sums, a[product - first], probabilities(handoff, step), true);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
}

// Where the format makes the operands. The products go by strips, in its order, then steps, then sides.
template <class F> DEVICE void accumulate_strips(Output& out, const u8* tile, const Handoff& handoff) {
  constexpr int AT_ONCE = MOST_ROWS ? 1 : 2;
  typename F::template Strips<OWN_SIDES> strips(tile, handoff.ratios, side(0));
  UNROLL for (int first = 0; first < OWN_SIDES * TILE_STEPS * STRIPS; first += AT_ONCE) {
    Fragment a[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      strips.decode(first + i, a[i]);
    }
    pin(a);
    wgmma_begin();
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      int step = (first + i) / STRIPS;
      wgmma<true>(out[step / TILE_STEPS][strips.strip(first + i)], a[i], probabilities(handoff, step % TILE_STEPS),
                  true);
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
  if constexpr (ONE_GAIN) async_fence();  // for the probabilities: the scorer has no time to spare
  if constexpr (F::HAS_STRIPS) {
    accumulate_strips<F>(out, tile, handoff);
  } else if constexpr (F::DECODES) {
    accumulate_bytes<F>(out, F::WIDENS ? handoff.widened : tile, handoff);
  } else {
    accumulate_panels(out, tile, handoff);
  }
  wgmma_wait<0>();
  pin(out);
  if constexpr (!F::WIDENS) shared.tile_ring.release(turn);
}
