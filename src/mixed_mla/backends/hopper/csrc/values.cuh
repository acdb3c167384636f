// The second product: out^T[256 columns of a side, ROWS] += V^T @ p, in 4 rounds of 16 tokens.
#pragma once
#include "scores.cuh"

// The first of the 16 columns in a warp's state.out[m].
DEVICE u32 first_column(int m) {
  u32 own = FAMILY == PLAIN ? 64 * m + 16 * warp() : FAMILY == MXFP4 ? 32 * Mxfp4::block(warp(), m / 2) + m % 2 * 16 : 64 * warp() + 16 * m;
  return threadIdx.x / 128 * 256 + own;
}

DEVICE u64 probabilities(const Shared& shared, int round) {
  return advance(descriptor(shared.p, ROWS * 16, 128, false), round * 2 * ROWS * 16);
}

// A thread gets columns quad() and quad() + 8 of each 16.
DEVICE void accumulate_plain(State& state, const u8* tile, const Shared& shared) {
  u64 values = advance(Panels<TILE>::operand(tile), side() * 4 * Panels<TILE>::PANEL_BYTES);
  wgmma_begin();
  UNROLL for (int round = 0; round < 4; ++round)
    UNROLL for (int m = 0; m < 4; ++m)
      wgmma_shared<IN_FP16, true>(state.out[m], advance(values, m * Panels<TILE>::PANEL_BYTES + round * 16 * 128),
                                  probabilities(shared, round), true);
  wgmma_commit();
}

// Bytes are transposed two at a time, so a thread gets columns 2 * quad() and the next of each 16.
template <class F> DEVICE void accumulate_bytes(State& state, const u8* tile, const Shared& shared) {
  u32 words[4][2][4], own = threadIdx.x / 128;
  auto read = [&](int round) {
    UNROLL for (int i = 0; i < 2; ++i) {
      u32 token = lane() % 16, m = 2 * i + lane() / 16;
      const u8* row = FAMILY == MXFP4 ? shared.widened + widened_offset(token, own, m, warp()) + round * 16 * LATENT
                                      : tile + F::offset(token, 16 * own + 4 * warp(), m) + round * F::offset(16, 0, 0);
      load_transposed(words[round][i], row);
    }
  };
  read(0);
  UNROLL for (int round = 0; round < 4; ++round) {
    if (round < 3) read(round + 1);
    u32 a[4][4];
    UNROLL for (int m = 0; m < 4; ++m)
      UNROLL for (int k = 0; k < 2; ++k) {  // tokens 0 to 7, then 8 to 15
        F::values(words[round][m / 2][m % 2 * 2 + k], a[m][2 * k], a[m][2 * k + 1]);
        if constexpr (FAMILY == FP8_BLOCK) {
          u32 ratios = ((const u32*)shared.ratios[threadIdx.x / 64])[8 * round + 4 * k + in_quad()];
          UNROLL for (int j = 2 * k; j < 2 * k + 2; ++j) a[m][j] = times_fp16(a[m][j], ratios);
        }
      }
    pin(a);
    wgmma_begin();
    UNROLL for (int m = 0; m < 4; ++m) wgmma<true>(state.out[m], a[m], probabilities(shared, round), true);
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
