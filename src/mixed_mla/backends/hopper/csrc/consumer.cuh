// A consumer's place in the products. Their operands are swapped: tokens, then columns, are the M of wgmma,
// and query rows are its N. So 16 rows need no padding, and tokens are decoded in the operands' registers.
//
// There are two warpgroups, or sides. Each takes half of the columns in both products, and half of the rows
// in the softmax between them.
#pragma once
#include "shared.cuh"

constexpr bool FEW_REGISTERS = ROWS == 64 || BLOCKS_PER_SM == 2;
#ifndef ROUND_
#define ROUND_ (FEW_REGISTERS ? 2 : 4)
#endif
constexpr int ROUND = ROUND_;  // steps that are decoded together

DEVICE u32 side() { return uniform(thread() / 128); }
DEVICE u32 warp() { return thread() / 32 % 4; }
DEVICE u32 quad() { return lane() / 4; }
DEVICE u32 in_quad() { return lane() % 4; }
DEVICE void sync_consumers() { sync_first<CONSUMERS>(); }

// Register i of a result belongs to the thread's row row_of(i), and to its token or column half_of(i).
DEVICE int row_of(int i) { return i % 2 + i / 4 * 2; }
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE u32 row(int r) { return 2 * in_quad() + r % 2 + 8 * (r / 2); }
DEVICE u32 own_row(int r) { return thread() / 128 * (ROWS / 2) + row(r); }  // in the softmax
DEVICE u32 token(int half) { return 16 * warp() + 8 * half + quad(); }

constexpr int SCORES = ROWS / 4, OWN_ROWS = ROWS / 8;  // of a thread, in the softmax

// Block scales are split in two so that fp16 can hold the values: the token's largest scale, which joins the
// score and the probability in float32, and the rest, which goes into the values.
struct Tokens {
  u32 marks[2];
  int exponents[2] = {};  // of the largest scale
  DEVICE float largest(int half) const { return power_of_two(exponents[half]); }
};
constexpr int SMALLEST_EXPONENT = -63;  // keeps a sum of probabilities over the largest scale finite

struct State {
  float out[4][ROWS / 2] = {};  // transposed: 4 times the warp's 16 columns, by all rows
  float sums[OWN_ROWS] = {};    // over this thread's tokens only
  float shifts[OWN_ROWS];       // a probability is 2^(score - shift)
};
