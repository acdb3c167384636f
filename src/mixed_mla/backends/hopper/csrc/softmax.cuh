// The running softmax. It keeps a stale maximum until a probability outgrows 16 bits, so that in most tiles
// the warps exchange one bit and nothing is rescaled.
#pragma once
#include "shared.cuh"

// A new largest probability is set to 2^P_RESET, and may grow to 2^P_LIMIT. fp16 ends at 2^-24, so a higher
// reset keeps fainter tokens, but has to be repeated more often. Only with 16 rows is there time to spare for that.
constexpr float FP16_RESET = FEWEST_ROWS ? 12 : 8;
constexpr float FP16_LIMIT = FEWEST_ROWS ? 15.99f : 15;
constexpr float P_RESET = IN_FP16 ? FP16_RESET : 0;
constexpr float P_LIMIT = IN_FP16 ? FP16_LIMIT : 7;
constexpr float NO_SHIFT = -3e38f;  // finite, so that a row which sees nothing subtracts no -inf from -inf

static_assert(sizeof(Handoff::per_warp[0]) == WARPS * sizeof(float), "a row has a number for each warp");
static_assert(FRAGMENT_RESULTS == 2 * SUMMED_ROWS, "a fragment of probabilities adds to one float4 of sums");

struct Softmax {
  Shared& shared;
  float shifts[OWN_ROWS];

  DEVICE Softmax(Shared& shared) : shared(shared) {}

  // Of the weights of this thread's tokens only, in the i-th SUMMED_ROWS of its rows.
  DEVICE float4& sums(int i) { return shared.sums[i][in_warpgroup()]; }

  DEVICE void start() {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      shifts[r] = NO_SHIFT;
    }
    UNROLL for (int r = 0; r < OWN_ROWS; r += SUMMED_ROWS) {
      sums(r / SUMMED_ROWS) = {};
    }
  }

  // From the scorer of the last tile.
  DEVICE void take_over(const Handoff& last) { load_rows(shifts, last.shifts); }

  // Leaves each warp's x, combined over its tokens, in handoff.per_warp.
  template <class Combine>
  static DEVICE void over_tokens(const float (&x)[OWN_ROWS], Handoff& handoff, Combine combine) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      float all = x[r];
      UNROLL for (int step = QUAD; step < WARP; step *= 2) {
        all = combine(all, __shfl_xor_sync(ALL_LANES, all, step));
      }
      if (quad() == 0) (&handoff.per_warp[row(r)].x)[warp()] = all;
    }
  }

  DEVICE bool outgrown(const Scores& scores, const Tokens& tokens) const {
    float tops[2] = {-INF, -INF};
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      tops[half_of(i)] = fmaxf(tops[half_of(i)], scores[i] - shifts[row_of(i)]);
    }
    return sync_any(ONE_SCORER + scorer(), WARPGROUP,
                    fmaxf(tops[0] + tokens.exponents[0], tops[1] + tokens.exponents[1]) > P_LIMIT);
  }

  // Raises the shifts to this tile's maxima.
  DEVICE void raise(const Scores& scores, const Tokens& tokens, Handoff& handoff) {
    float x[OWN_ROWS];  // first the maxima, then the decays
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
    UNROLL for (int r = 0; r < OWN_ROWS; r += SUMMED_ROWS) {
      float4 old = sums(r / SUMMED_ROWS);
      sums(r / SUMMED_ROWS) = {old.x * x[r], old.y * x[r + 1], old.z * x[r + 2], old.w * x[r + 3]};
    }
  }

  // Shifts a raw product. Returns whether it fits.
  DEVICE bool shift_product(Scores& shifted, const Scores& s, float gain) const {
    int tops[2] = {};  // positive floats compare as their bits do, and three integers take one instruction
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      shifted[i] = fmaf(s[i], gain, -shifts[row_of(i)]);
      tops[half_of(i)] = max(tops[half_of(i)], int(__float_as_uint(shifted[i])));
    }
    return !sync_any(ONE_SCORER + scorer(), WARPGROUP, max(tops[0], tops[1]) > int(__float_as_uint(P_LIMIT)));
  }

  // Hands the tile's probabilities over, and adds its weights to the sums. `shifted(i)` is score i less its shift.
  template <class Shifted> DEVICE void weigh(Shifted shifted, const Tokens& tokens, bool decayed, Handoff& handoff) {
    if (in_warpgroup() == 0) handoff.decayed = decayed;
    UNROLL for (int i = 0; i < RESULTS; i += FRAGMENT_RESULTS) {
      float p[FRAGMENT_RESULTS], w[FRAGMENT_RESULTS];
      UNROLL for (int j = 0; j < FRAGMENT_RESULTS; ++j) {
        w[j] = exp2_fast(shifted(i + j));
        p[j] = BLOCK ? w[j] * tokens.largest(half_of(j)) : w[j];
      }
      int four = i / FRAGMENT_RESULTS;
      sums(four) = sums(four) + float4{w[0] + w[2], w[1] + w[3], w[4] + w[6], w[5] + w[7]};
      auto store = [&](const float* x, bool fp16, u32 first) {
        Fragment pairs;
        UNROLL for (int j = 0; j < MATRICES; ++j) {
          pairs[j] = pack(fp16, x[2 * j], x[2 * j + 1]);
        }
        u32 eight_tokens = first + 2 * warp() + lane() / MATRIX % 2;
        store_transposed(handoff.p[eight_tokens][2 * i + lane() / (2 * MATRIX) * MATRIX + lane() % MATRIX], pairs);
      };
      store(p, IN_FP16, 0);
      if constexpr (TAIL > 0) store(w, false, TILE / MATRIX);
    }
    UNROLL for (int i = 0; i < Format::RATIOS / QUAD; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        handoff.ratios[QUAD * i + in_quad()][token(half)] = tokens.ratios[i] >> SHORT_BITS * half;
      }
    }
  }

  // The same for base-2 scores, once the shifts fit them.
  DEVICE void update(const Scores& scores, const Tokens& tokens, bool first, Handoff& handoff) {
    bool raised = first || outgrown(scores, tokens);
    if (raised) raise(scores, tokens, handoff);
    store_rows(handoff.shifts, shifts);
    weigh([&](int i) { return scores[i] - shifts[row_of(i)]; }, tokens, raised && !first, handoff);
    async_fence();
  }

  // Hands the sums over.
  DEVICE void conclude(Handoff& handoff) {
    float x[OWN_ROWS];
    UNROLL for (int r = 0; r < OWN_ROWS; r += SUMMED_ROWS) {
      float4 four = sums(r / SUMMED_ROWS);
      x[r] = four.x;
      x[r + 1] = four.y;
      x[r + 2] = four.z;
      x[r + 3] = four.w;
    }
    sync(ONE_SCORER + scorer(), WARPGROUP);  // all have read the maxima
    over_tokens(x, handoff, [](float a, float b) { return a + b; });
  }
};
