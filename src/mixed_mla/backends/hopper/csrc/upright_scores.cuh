// The scorer where operands are upright: s[ROWS, TILE] = q @ K^T, and its softmax.
// A quad has two whole rows, so the warps exchange nothing.
#pragma once
#include "scores.cuh"
#include "softmax.cuh"

static_assert(!UPRIGHT || ROWS == TILE, "the scores have the same registers upright as swapped");
static_assert(QUAD == WARPS, "a quad fills a row of per_warp");

// Register i of a result belongs to row upright_row(half_of(i)), and to this token or column.
DEVICE u32 upright_row(int half) { return token(half); }
DEVICE u32 upright_column(int i) { return row(row_of(i)); }

DEVICE float max_in_quad(float x) {
  UNROLL for (int step = 1; step < QUAD; step *= 2) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  }
  return x;
}

struct UprightScorer {
  Shared& shared;
  Scores s;
  float shifts[2] = {NO_SHIFT, NO_SHIFT};
  float sums[2] = {};
  float added[2];  // by this tile
  float decays[2] = {1, 1};

  DEVICE UprightScorer(Shared& shared) : shared(shared) {}

  // Returns whether any token has a mark.
  DEVICE bool multiply(u32 stage) {
    multiply_panels(s, shared.tiles[stage], shared.q);
    bool marked = has_marks(shared, stage);
    wgmma_wait<0>();
    pin(s);
    return marked;
  }

  // Base-2 scores; -inf where there is no token.
  DEVICE void score(u32 stage, float scale) {
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      s[i] = fmaf(s[i], scale, __uint_as_float(shared.marks[stage][upright_column(i)]));
    }
  }

  // Raises the shifts to this tile's maxima.
  DEVICE void raise() {
    float tops[2] = {-INF, -INF};
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      tops[half_of(i)] = fmaxf(tops[half_of(i)], s[i]);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      float shift = fmaxf(shifts[half], __fadd_ru(max_in_quad(tops[half]), -P_RESET));
      decays[half] = exp2_fast(shifts[half] - shift);
      shifts[half] = shift;
    }
  }

  // Stores the weights of s * gain. Returns whether all of the warp's are within P_LIMIT.
  DEVICE bool weigh(float gain, Handoff& handoff) {
    added[1] = 0;
    added[0] = 0;
    UNROLL for (int i = 0; i < RESULTS; i += FRAGMENT_RESULTS) {
      Fragment pairs;
      UNROLL for (int j = 0; j < MATRICES; ++j) {
        float w[2];
        UNROLL for (int k = 0; k < 2; ++k) {
          w[k] = exp2_fast(fmaf(s[i + 2 * j + k], gain, -shifts[j % 2]));
        }
        added[j % 2] += w[0] + w[1];
        pairs[j] = pack(IN_FP16, w[0], w[1]);
      }
      store_matrices(handoff.p[i / MATRIX_RESULTS + lane() / WARP_M][WARP_M * warp() + lane() % WARP_M], pairs);
    }
    return !__ballot_sync(ALL_LANES, fmaxf(added[0], added[1]) > power_of_two(P_LIMIT));
  }

  DEVICE void hand_over(Handoff& handoff, bool last) {
    UNROLL for (int half = 0; half < 2; ++half) {
      u32 row = upright_row(half);
      sums[half] = fmaf(sums[half], decays[half], added[half]);
      handoff.decays[row] = decays[half];
      decays[half] = 1;
      if (last) {
        handoff.shifts[row] = shifts[half];
        (&handoff.per_warp[row].x)[in_quad()] = sums[half];
      }
    }
  }
};
