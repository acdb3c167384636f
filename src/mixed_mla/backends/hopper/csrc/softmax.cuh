// The running softmax. It keeps a stale maximum until a probability outgrows 16 bits, so that in most tiles
// the warps exchange one bit and nothing is rescaled.
#pragma once
#include "consumer.cuh"

// A new largest probability is set to 2^P_RESET, and may grow to P_LIMIT.
constexpr float P_RESET = IN_FP16 ? 8 : 0, P_LIMIT = IN_FP16 ? 32768 : 128;
constexpr float NO_SHIFT = -3e38f;  // finite, so that a row which sees nothing subtracts no -inf from -inf

// Leaves each warp's x, combined over its tokens, in shared.per_warp.
template <class Combine> DEVICE void over_tokens(const float (&x)[OWN_ROWS], Shared& shared, Combine combine) {
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    float all = x[r];
    UNROLL for (int step = 4; step < 32; step *= 2) all = combine(all, __shfl_xor_sync(~0u, all, step));
    if (quad() == 0) (&shared.per_warp[own_row(r)].x)[warp()] = all;
  }
  sync_consumers();
}

// Raises the shifts to this tile's maxima, and leaves what the sums so far must shrink by in shared.per_row.
DEVICE void raise_shifts(State& state, const float (&scores)[SCORES], const Tokens& tokens, Shared& shared) {
  float tops[OWN_ROWS];
  UNROLL for (int i = 0; i < SCORES; ++i) {
    float top = __fadd_ru(scores[i], tokens.exponents[half_of(i)] - P_RESET);
    tops[row_of(i)] = fmaxf(half_of(i) ? tops[row_of(i)] : state.shifts[row_of(i)], top);
  }
  over_tokens(tops, shared, [](float a, float b) { return fmaxf(a, b); });
  UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
    float4 all = shared.per_warp[own_row(r)];
    float shift = fmaxf(fmaxf(all.x, all.y), fmaxf(all.z, all.w)), decay = exp2_fast(state.shifts[r] - shift);
    state.shifts[r] = shift, state.sums[r] *= decay;
    if (thread() % 128 < 4) shared.per_row[own_row(r)] = decay;
  }
}

// Writes the probabilities to shared.p. Returns whether any is too large.
DEVICE bool store_probabilities(float (&weights)[SCORES], const State& state, const float (&scores)[SCORES],
                                const Tokens& tokens, Shared& shared) {
  float top = 0;
  UNROLL for (int i = 0; i < SCORES; i += 4) {
    float p[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      weights[i + j] = exp2_fast(scores[i + j] - state.shifts[row_of(i + j)]);
      p[j] = BLOCK_SCALED ? weights[i + j] * tokens.largest(half_of(j)) : weights[i + j];
      top = fmaxf(top, p[j]);
    }
    u32 first_row = thread() / 128 * (ROWS / 2) + 2 * i;
    store_transposed(shared.p[2 * warp() + lane() / 8 % 2][first_row + lane() % 8], pack(IN_FP16, p[0], p[1]),
                     pack(IN_FP16, p[2], p[3]));
  }
  async_fence();
  return top > P_LIMIT;
}

DEVICE void update_softmax(State& state, const float (&scores)[SCORES], const Tokens& tokens, bool first, Shared& shared) {
  float weights[SCORES];
  bool raised = first;
  ROLLED for (;; raised = true) {
    if (raised) raise_shifts(state, scores, tokens, shared);
    bool too_large = store_probabilities(weights, state, scores, tokens, shared);
    if (!any_of_first<CONSUMERS>(too_large && !raised)) break;
  }
  UNROLL for (int i = 0; i < SCORES; ++i) state.sums[row_of(i)] += weights[i];
  if (raised && !first)
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      float decay = shared.per_row[row(row_of(i))];
      UNROLL for (int m = 0; m < 4; ++m) state.out[m][i] *= decay;
    }
}
