// Tensor cores cut each sum short instead of rounding it, so a long one drifts toward zero: by 5e-3 in a million
// tokens. The consumers therefore take a long split in stretches, each with a softmax and sums of its own, and the
// accumulators join those in ordinary float32 arithmetic.
#pragma once
#include "upright_values.cuh"

// Where a consumer stands among the block's splits.
struct Stretch {
  SplitTurn turn;
  int from = 0;  // the split's tokens before this stretch

  DEVICE int tokens(const Shapes& shapes, const Split& split) const { return uniform(min(split.tokens - from, shapes.stretch)); }
  DEVICE bool last(const Shapes& shapes, const Split& split) const { return uniform(split.tokens - from <= shapes.stretch); }
  DEVICE void next(const Shapes& shapes, const Split& split, Shared& shared) {
    if (last(shapes, split)) shared.split_ring.release(turn), turn.next(), from = 0;
    else from += shapes.stretch;
  }
};

constexpr int CARRIERS = ACCUMULATORS * WARPGROUP, CARRIED_FOURS = ROWS * LATENT / 4 / CARRIERS;

// What a block keeps of a split's earlier stretches. These lie after the partials.
struct Carry {
  struct alignas(16) Row {
    float shift, sum;
    float old_factor, new_factor;  // that bring the earlier stretches, and this one, to that shift
  };
  Row rows[ROWS];
  float4 fours[CARRIED_FOURS][CARRIERS];  // each thread's registers
};

// Adds the earlier stretches to this one, in `out` and `handoff`, and keeps the total for the next.
template <class Results> DEVICE void carry_over(const Arguments& args, bool first, Results& out, Handoff& handoff) {
  Carry& carry = ((Carry*)((Partial*)args.partials + 2 * gridDim.x))[blockIdx.x];
  u32 thread = afresh(threadIdx.x) - FIRST_ACCUMULATOR * WARPGROUP;
  if (thread < ROWS) {
    Carry::Row old = first ? Carry::Row{NO_SHIFT} : carry.rows[thread];
    float shift = fmaxf(old.shift, handoff.shifts[thread]);
    float old_factor = exp2_fast(old.shift - shift), new_factor = exp2_fast(handoff.shifts[thread] - shift);
    float sum = old.sum * old_factor + sum_of(handoff, thread) * new_factor;
    carry.rows[thread] = {shift, sum, old_factor, new_factor};
    handoff.shifts[thread] = shift, handoff.per_warp[thread] = {sum};
  }
  sync(ALL_ACCUMULATORS, CARRIERS);
  UNROLL for (int four = 0; four < CARRIED_FOURS; ++four) {
    float* x = (float*)out + 4 * four;
    float4 old = first ? float4{} : carry.fours[four][thread];
    UNROLL for (int i = 0; i < 4; ++i) {
      int result = (4 * four + i) % RESULTS;
      const Carry::Row& own = carry.rows[UPRIGHT ? upright_row(half_of(result)) : row(row_of(result))];
      x[i] = fmaf((&old.x)[i], own.old_factor, x[i] * own.new_factor);
    }
    carry.fours[four][thread] = {x[0], x[1], x[2], x[3]};
  }
  sync(ALL_ACCUMULATORS, CARRIERS);  // all have read the factors
}
