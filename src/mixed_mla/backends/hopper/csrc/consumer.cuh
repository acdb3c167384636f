// A consumer's place in the products. Their operands are swapped: tokens, then columns, are the M of wgmma,
// and query rows are its N. So 16 rows need no padding, and tokens are decoded in the operands' registers.
// But 64 rows of 16-bit tokens need neither, and their operands are upright: see upright_scores.cuh.
#pragma once
#include "shared.cuh"

// The role that has two warpgroups comes first, and those also do the merge.
constexpr int FIRST_SCORER = SCORERS > 1 ? 0 : ACCUMULATORS, FIRST_ACCUMULATOR = SCORERS > 1 ? SCORERS : 0;

DEVICE u32 warpgroup() { return uniform(threadIdx.x / WARPGROUP); }
DEVICE u32 in_warpgroup() { return threadIdx.x % WARPGROUP; }
DEVICE u32 warp() { return threadIdx.x / 32 % 4; }
DEVICE u32 quad() { return lane() / 4; }
DEVICE u32 in_quad() { return lane() % 4; }

// Register i of a result belongs to the thread's row row_of(i), and to its token or column half_of(i).
constexpr int RESULTS = ROWS / 2, OWN_ROWS = ROWS / 4;
DEVICE int row_of(int i) { return i % 2 + i / 4 * 2; }
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE u32 row(int r) { return 2 * in_quad() + r % 2 + 8 * (r / 2); }
DEVICE u32 token(int half) { return 16 * warp() + 8 * half + quad(); }

// The thread's rows of an array that has a number for each.
DEVICE void load_rows(float (&x)[OWN_ROWS], const float* all) {
  UNROLL for (int r = 0; r < OWN_ROWS; r += 2) {
    float2 both = *(const float2*)(all + row(r));
    x[r] = both.x, x[r + 1] = both.y;
  }
}
DEVICE void store_rows(float* all, const float (&x)[OWN_ROWS]) {
  if (in_warpgroup() < 4)
    UNROLL for (int r = 0; r < OWN_ROWS; r += 2) *(float2*)(all + row(r)) = {x[r], x[r + 1]};
}

// Block scales are split in two so that fp16 can hold the values: the token's largest scale, which joins the
// score and the probability in float32, and the rest, which goes into the values.
struct Tokens {
  u32 marks[2];
  int exponents[2] = {};  // of the largest scale
  u32 ratios;             // fp8_block: both tokens', for group in_quad()
  DEVICE float largest(int half) const { return power_of_two(exponents[half]); }
};
constexpr int SMALLEST_EXPONENT = -63;  // keeps a sum of probabilities over the largest scale finite
