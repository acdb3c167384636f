// The second product: out^T[512 columns, ROWS] += V^T @ p, in steps of 16 tokens by 64 columns.
// A side is half of the columns. An accumulator has one side or both.
#pragma once
#include "scores.cuh"

constexpr int VALUE_ROUND = 64 / ROWS;  // steps that are decoded together
constexpr int SIDES = 2 / ACCUMULATORS;
using Output = float[SIDES][4][RESULTS];  // for each side, 4 times the warp's 16 columns, by all rows

DEVICE u32 side(int own) { return SIDES == 2 ? own : threadIdx.x / WARPGROUP - FIRST_ACCUMULATOR; }

// The first of the 16 columns in a warp's out[side][m].
DEVICE u32 first_column(u32 side, u32 warp, int m) {
  if (UPRIGHT) return side * 256 + 64 * warp + 8 * m;
  u32 own = FAMILY == PLAIN ? 64 * m + 16 * warp : FAMILY == MXFP4 ? 32 * Mxfp4::block(warp, m / 2) + m % 2 * 16 : 64 * warp + 16 * m;
  return side * 256 + own;
}

DEVICE u64 probabilities(const Handoff& handoff, int sixteen) {
  return advance(descriptor(handoff.p, ROWS * 16, 128, false), sixteen * 2 * ROWS * 16);
}

// A thread gets columns quad() and quad() + 8 of each 16.
DEVICE void accumulate_plain(Output& out, const u8* tile, const Handoff& handoff) {
  u64 values = Panels<TILE>::operand(tile);
  wgmma_begin();
  ROLLED for (int sixteen = 0; sixteen < 4; ++sixteen)
    UNROLL for (int m = 0; m < 4 * SIDES; ++m)
      wgmma_shared<IN_FP16, true>(out[m / 4][m % 4], advance(values, m * Panels<TILE>::PANEL_BYTES + sixteen * 16 * 128),
                                  probabilities(handoff, sixteen), true);
  wgmma_commit();
}

// Bytes are transposed two at a time, so a thread gets columns 2 * quad() and the next of each 16.
template <class F> DEVICE void accumulate_bytes(Output& out, const u8* tile, const Handoff& handoff) {
  constexpr int AHEAD = (VALUE_ROUND + 1) / 2, LOADS = 8 * SIDES;
  u32 words[LOADS][4];
  auto offset = [](u32 token, u32 side, u32 m, u32 warp) {
    return FAMILY == MXFP4 ? widened_offset(token, side, m, warp) : F::offset(token, 16 * side + 4 * warp, m);
  };
  const u8* rows[2];
  UNROLL for (int i = 0; i < 2; ++i)
    rows[i] = (FAMILY == MXFP4 ? handoff.widened : tile) + offset(lane() % 16, side(0), 2 * i + lane() / 16, warp());
  auto read = [&](int i) { load_transposed(words[i], rows[i % 2] + offset(i / 2 % 4 * 16, i / 8, 0, 0)); };  // steps 2 * i and the next
  UNROLL for (int i = 0; i < AHEAD; ++i) read(i);
  UNROLL for (int first = 0; first < 2 * LOADS; first += VALUE_ROUND) {
    u32 a[VALUE_ROUND][4];
    UNROLL for (int step = first; step < first + VALUE_ROUND; ++step) {
      if (step % 2 == 0 && step / 2 + AHEAD < LOADS) read(step / 2 + AHEAD);
      UNROLL for (int k = 0; k < 2; ++k) {  // tokens 0 to 7, then 8 to 15
        u32 &even = a[step - first][2 * k], &odd = a[step - first][2 * k + 1];
        F::values(words[step / 2][step % 2 * 2 + k], even, odd);
        if constexpr (FAMILY == FP8_BLOCK) {
          u32 ratios = ((const u32*)handoff.ratios[2 * side(step / 16) + warp() / 2])[step / 4 % 4 * 8 + 4 * k + in_quad()];
          even = times_fp16(even, ratios), odd = times_fp16(odd, ratios);
        }
      }
    }
    pin(a);
    wgmma_begin();
    UNROLL for (int step = first; step < first + VALUE_ROUND; ++step)
      wgmma<true>(out[step / 16][step % 4], a[step - first], probabilities(handoff, step / 4 % 4), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
}

DEVICE void scale_row(Output& out, int r, float factor) {
  UNROLL for (int m = 0; m < 4 * SIDES; ++m)
    UNROLL for (int half = 0; half < 2; ++half) out[m / 4][m % 4][r / 2 * 4 + r % 2 + 2 * half] *= factor;
}

template <class F = Format> DEVICE void accumulate(Output& out, Shared& shared, TileTurn turn, const Handoff& handoff) {
  const u8* tile = shared.tiles[turn.stage];
  if (uniform(handoff.decayed))
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) scale_row(out, r, handoff.decays[row(r)]);
  pin(out);
  if constexpr (F::FAMILY == PLAIN) accumulate_plain(out, tile, handoff);
  else accumulate_bytes<F>(out, tile, handoff);
  wgmma_wait<0>();
  pin(out);
  if (FAMILY != MXFP4) shared.tile_ring.release(turn);
}
