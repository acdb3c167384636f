// The running softmax. It keeps a stale maximum until a probability outgrows 16 bits, so that in most tiles
// the warps exchange one bit and nothing is rescaled.
#pragma once
#include "consumer.cuh"

// A new largest probability is set to 2^P_RESET, and may grow to 2^P_LIMIT.
constexpr float P_RESET = IN_FP16 ? 8 : 0, P_LIMIT = P_RESET + 7;
constexpr float NO_SHIFT = -3e38f;  // finite, so that a row which sees nothing subtracts no -inf from -inf

DEVICE int scorer() { return warpgroup() - FIRST_SCORER; }

struct Softmax {
  float shifts[OWN_ROWS];
  float sums[OWN_ROWS];  // of the weights of this thread's tokens only

  DEVICE void start() {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) shifts[r] = NO_SHIFT;
  }
  // From the scorer of the last tile. The sums come later, when registers are free.
  DEVICE void take_over(const Handoff& last) { load_rows(shifts, last.shifts); }
  DEVICE void take_sums(const Shared& shared) {
    UNROLL for (int r = 0; r < OWN_ROWS && SUMS_IN_SHARED; r += 4) {
      float4 four = shared.sums[r / 4][in_warpgroup()];
      sums[r] = four.x, sums[r + 1] = four.y, sums[r + 2] = four.z, sums[r + 3] = four.w;
    }
  }
  DEVICE void hand_over(Handoff& handoff, Shared& shared) const {
    store_rows(handoff.shifts, shifts);
    UNROLL for (int r = 0; r < OWN_ROWS && SUMS_IN_SHARED; r += 4)
      shared.sums[r / 4][in_warpgroup()] = {sums[r], sums[r + 1], sums[r + 2], sums[r + 3]};
  }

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
  DEVICE void raise(const float (&scores)[RESULTS], const Tokens& tokens, bool first, Handoff& handoff, const Shared& shared) {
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
    take_sums(shared);
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) sums[r] = first ? 0 : sums[r] * x[r];
  }

  DEVICE void update(const float (&scores)[RESULTS], const Tokens& tokens, bool first, Handoff& handoff, const Shared& shared) {
    bool raised = first || outgrown(scores, tokens);
    if (raised) raise(scores, tokens, first, handoff, shared);
    else take_sums(shared);
    if (in_warpgroup() == 0) handoff.decayed = raised && !first;
    UNROLL for (int i = 0; i < RESULTS; i += 8) {
      float p[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        float weight = exp2_fast(scores[i + j] - shifts[row_of(i + j)]);
        sums[row_of(i + j)] += weight;
        p[j] = BLOCK_SCALED ? weight * tokens.largest(half_of(j)) : weight;
      }
      u32 pairs[4];
      UNROLL for (int j = 0; j < 4; ++j) pairs[j] = pack(IN_FP16, p[2 * j], p[2 * j + 1]);
      store_transposed(handoff.p[2 * warp() + lane() / 8 % 2][2 * i + lane() / 16 * 8 + lane() % 8], pairs);
    }
    if (FAMILY == FP8_BLOCK)
      UNROLL for (int half = 0; half < 2; ++half) handoff.ratios[in_quad()][token(half)] = tokens.ratios >> 16 * half;
    async_fence();
  }

  DEVICE void conclude(Handoff& handoff) const {
    sync(ONE_SCORER + scorer(), WARPGROUP);  // all have read the maxima
    over_tokens(sums, handoff, [](float a, float b) { return a + b; });
  }
};
