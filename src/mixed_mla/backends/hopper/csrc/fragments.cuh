// A consumer's place in the products. Their operands are swapped: tokens, then columns, are the M of wgmma,
// and query rows are its N. So 16 rows need no padding, and tokens are decoded in the operands' registers.
// But 64 rows of 16-bit tokens need neither, and their operands are upright: see upright_scores.cuh.
#pragma once
#include "roles.cuh"

// A thread's pair of each of four matrices. As wgmma's first operand, [half + 2 * later] is of the thread's
// token or column `half`, at the earlier or later 8 values of the step.
using Fragment = u32[MATRICES];

// With these, permute takes a short from each of two words.
enum Selector : u32 { LOW_SHORTS = 0x5410, HIGH_SHORTS = 0x7632, HIGH_SWAPPED = 0x3276, HIGH_TWICE = 0x3232 };

// Register i of a result belongs to the thread's row row_of(i), and to its token or column half_of(i).
constexpr int OWN_ROWS = ROWS / QUAD;
constexpr int RESULTS = 2 * OWN_ROWS;
constexpr int MATRIX_RESULTS = 4;               // for each MATRIX of the N: two rows by two halves
constexpr int FRAGMENT_RESULTS = 2 * MATRICES;  // that fill a Fragment with shorts
using Scores = float[RESULTS];

DEVICE int row_of(int i) { return i % 2 + i / MATRIX_RESULTS * 2; }
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE int result_of(int r, int half) { return r / 2 * MATRIX_RESULTS + r % 2 + 2 * half; }
DEVICE u32 row(int r) { return 2 * in_quad() + r % 2 + MATRIX * (r / 2); }
DEVICE u32 token(int half) { return WARP_M * warp() + MATRIX * half + quad(); }

// The thread's rows of an array that has a number for each.
DEVICE void load_rows(float (&x)[OWN_ROWS], const float* all) {
  UNROLL for (int r = 0; r < OWN_ROWS; r += 2) {
    float2 both = *(const float2*)(all + row(r));
    x[r] = both.x;
    x[r + 1] = both.y;
  }
}

DEVICE void store_rows(float* all, const float (&x)[OWN_ROWS]) {
  if (in_warpgroup() < QUAD) {
    UNROLL for (int r = 0; r < OWN_ROWS; r += 2) {
      *(float2*)(all + row(r)) = {x[r], x[r + 1]};
    }
  }
}

// What a scorer's thread knows of its two tokens.
//
// Block scales are split in two so that fp16 can hold the values: the token's largest scale, which joins the
// score and the probability in float32, and the rest, a ratio, which goes into the values.
struct Tokens {
  u32 marks[2];
  int exponents[2] = {};  // of the largest scale
  u32 ratios[2];          // where the accumulators apply them: a pair each, of blocks in_quad() and QUAD later

  DEVICE float largest(int half) const { return power_of_two(exponents[half]); }
};
constexpr int SMALLEST_EXPONENT = -63;  // keeps a sum of probabilities over the largest scale finite
