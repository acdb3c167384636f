// The second product: out^T[256 columns of a side, ROWS] += V^T @ p, in steps of 16 tokens by 64 columns.
#pragma once
#include "scores.cuh"

// The first of the 16 columns in a warp's state.out[m].
DEVICE u32 first_column(int m) {
  u32 own = FAMILY == PLAIN ? 64 * m + 16 * warp() : FAMILY == MXFP4 ? 32 * Mxfp4::block(warp(), m / 2) + m % 2 * 16 : 64 * warp() + 16 * m;
  return thread() / 128 * 256 + own;
}

DEVICE u64 probabilities(const Shared& shared, int sixteen) {
  return advance(descriptor(shared.p, ROWS * 16, 128, false), sixteen * 2 * ROWS * 16);
}

// A thread gets columns quad() and quad() + 8 of each 16.
DEVICE void accumulate_plain(State& state, const u8* tile, const Shared& shared) {
  u64 values = advance(Panels<TILE>::operand(tile), side() * 4 * Panels<TILE>::PANEL_BYTES);
  wgmma_begin();
  UNROLL for (int step = 0; step < 16; ++step)
    wgmma_shared<IN_FP16, true>(state.out[step % 4], advance(values, step % 4 * Panels<TILE>::PANEL_BYTES + step / 4 * 16 * 128),
                                probabilities(shared, step / 4), true);
  wgmma_commit();
}

// Bytes are transposed two at a time, so a thread gets columns 2 * quad() and the next of each 16.
template <class F> DEVICE void accumulate_bytes(State& state, const u8* tile, const Shared& shared) {
  constexpr int AHEAD = ROUND / 2;
  u32 words[8][4], own = thread() / 128;
  auto read = [&](int i) {  // steps 2 * i and the next
    u32 token = lane() % 16, m = i % 2 * 2 + lane() / 16;
    const u8* row = FAMILY == MXFP4 ? shared.widened + widened_offset(token, own, m, warp()) + i / 2 * 16 * LATENT
                                    : tile + F::offset(token, 16 * own + 4 * warp(), m) + i / 2 * F::offset(16, 0, 0);
    load_transposed(words[i], row);
  };
  UNROLL for (int i = 0; i < AHEAD; ++i) read(i);
  UNROLL for (int first = 0; first < 16; first += ROUND) {
    u32 a[ROUND][4];
    UNROLL for (int step = first; step < first + ROUND; ++step) {
      if (step % 2 == 0 && step / 2 + AHEAD < 8) read(step / 2 + AHEAD);
      UNROLL for (int k = 0; k < 2; ++k) {  // tokens 0 to 7, then 8 to 15
        u32 &even = a[step - first][2 * k], &odd = a[step - first][2 * k + 1];
        F::values(words[step / 2][step % 2 * 2 + k], even, odd);
        if constexpr (FAMILY == FP8_BLOCK) {
          u32 ratios = ((const u32*)shared.ratios[thread() / 64])[step / 4 * 8 + 4 * k + in_quad()];
          even = times_fp16(even, ratios), odd = times_fp16(odd, ratios);
        }
      }
    }
    pin(a);
    wgmma_begin();
    UNROLL for (int step = first; step < first + ROUND; ++step)
      wgmma<true>(state.out[step % 4], a[step - first], probabilities(shared, step / 4), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
}

template <class F = Format> DEVICE void accumulate(State& state, const u8* tile, const Shared& shared) {
  pin(state.out);
  if constexpr (F::FAMILY == PLAIN) accumulate_plain(state, tile, shared);
  else accumulate_bytes<F>(state, tile, shared);
  wgmma_wait<0>();
  pin(state.out);
}
