// The running softmax. It keeps a stale maximum until a probability outgrows 16 bits, so that in most tiles
// the warps exchange one bit and nothing is rescaled.
#pragma once
#include "consumer.cuh"

// A new largest probability is set to 2^P_RESET, and may grow to 2^P_LIMIT. fp16 ends at 2^-24, so a higher
// reset keeps fainter tokens, but has to be repeated more often. Only with 16 rows is there time to spare for that.
constexpr float P_RESET = !IN_FP16 ? 0 : ROWS == 16 ? 12 : 8,
                P_LIMIT = !IN_FP16 ? 7 : ROWS == 16 ? 15.99f : 15;
constexpr float NO_SHIFT = -3e38f;  // finite, so that a row which sees nothing subtracts no -inf from -inf

DEVICE int scorer() { return SCORERS > 1 ? warpgroup() - FIRST_SCORER : 0; }

struct Softmax {
  Shared& shared;
  float shifts[OWN_ROWS];

  DEVICE Softmax(Shared& shared) : shared(shared) {}
  // Of the weights of this thread's tokens only, in four of its rows.
  DEVICE float4& sums(int four) { return shared.sums[four][in_warpgroup()]; }

  DEVICE void start() {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) shifts[r] = NO_SHIFT;
    UNROLL for (int r = 0; r < OWN_ROWS; r += 4) sums(r / 4) = {};
  }
  // From the scorer of the last tile.
  DEVICE void take_over(const Handoff& last) { load_rows(shifts, last.shifts); }

  // Leaves each warp's x, combined over its tokens, in handoff.per_warp.
  template <class Combine> static DEVICE void over_tokens(const float (&x)[OWN_ROWS], Handoff& handoff, Combine combine) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      float all = x[r];
      UNROLL for (int step = 4; step < 32; step *= 2) all = combine(all, __shfl_xor_sync(~0u, all, step));
      if (quad() == 0) (&handoff.per_warp[row(r)].x)[warp()] = all;
    }
  }

  DEVICE bool outgrown(const float (&scores)[RESULTS], const Tokens& tokens) const {
    float tops[2] = {-INF, -INF};
    UNROLL for (int i = 0; i < RESULTS; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], scores[i] - shifts[row_of(i)]);
    return sync_any(ONE_SCORER + scorer(), WARPGROUP, fmaxf(tops[0] + tokens.exponents[0], tops[1] + tokens.exponents[1]) > P_LIMIT);
  }

  // Raises the shifts to this tile's maxima.
  DEVICE void raise(const float (&scores)[RESULTS], const Tokens& tokens, Handoff& handoff) {
    float x[OWN_ROWS];
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      float top = __fadd_ru(scores[i], tokens.exponents[half_of(i)] - P_RESET);
      x[row_of(i)] = fmaxf(half_of(i) ? x[row_of(i)] : shifts[row_of(i)], top);
    }
    over_tokens(x, handoff, [](float a, float b) { return fmaxf(a, b); });
    sync(ONE_SCORER + scorer(), WARPGROUP);
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      float4 all = handoff.per_warp[row(r)];
      float shift = fmaxf(fmaxf(all.x, all.y), fmaxf(all.z, all.w));
      x[r] = exp2_fast(shifts[r] - shift);
      shifts[r] = shift;
    }
    store_rows(handoff.decays, x);
    UNROLL for (int r = 0; r < OWN_ROWS; r += 4) {
      float4 old = sums(r / 4);
      sums(r / 4) = {old.x * x[r], old.y * x[r + 1], old.z * x[r + 2], old.w * x[r + 3]};
    }
  }

  DEVICE void update(const float (&scores)[RESULTS], const Tokens& tokens, bool first, Handoff& handoff) {
    bool raised = first || outgrown(scores, tokens);
    if (raised) raise(scores, tokens, handoff);
    store_rows(handoff.shifts, shifts);
    if (in_warpgroup() == 0) handoff.decayed = raised && !first;
    UNROLL for (int i = 0; i < RESULTS; i += 8) {
      float p[8], w[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        w[j] = exp2_fast(scores[i + j] - shifts[row_of(i + j)]);
        p[j] = BLOCK_SCALED ? w[j] * tokens.largest(half_of(j)) : w[j];
      }
      sums(i / 8) = sums(i / 8) + float4{w[0] + w[2], w[1] + w[3], w[4] + w[6], w[5] + w[7]};
      u32 pairs[4];
      UNROLL for (int j = 0; j < 4; ++j) pairs[j] = pack(IN_FP16, p[2 * j], p[2 * j + 1]);
      store_transposed(handoff.p[2 * warp() + lane() / 8 % 2][2 * i + lane() / 16 * 8 + lane() % 8], pairs);
    }
    if (FAMILY == FP8_BLOCK)
      UNROLL for (int half = 0; half < 2; ++half) handoff.ratios[in_quad()][token(half)] = tokens.ratios >> 16 * half;
    async_fence();
  }

  DEVICE void conclude(Handoff& handoff) {
    float x[OWN_ROWS];
    UNROLL for (int r = 0; r < OWN_ROWS; r += 4) {
      float4 four = sums(r / 4);
      x[r] = four.x, x[r + 1] = four.y, x[r + 2] = four.z, x[r + 3] = four.w;
    }
    sync(ONE_SCORER + scorer(), WARPGROUP);  // all have read the maxima
    over_tokens(x, handoff, [](float a, float b) { return a + b; });
  }
};
