// Tensor cores cut each sum short instead of rounding it, so a long one drifts toward zero: by 5e-3 in a million
// tokens. The consumers therefore take a long split in stretches, each with a softmax and sums of its own, and the
// accumulators join those in ordinary float32 arithmetic.
#pragma once
#include "sinks.cuh"
#include "upright_values.cuh"

// Where a consumer stands among the block's splits.
struct Stretch {
  SplitTurn turn;
  int from = 0;  // the split's tokens before this stretch

  DEVICE int tokens(const Shapes& shapes, const Split& split) const {
    return uniform(min(split.tokens - from, shapes.stretch));
  }
  DEVICE bool last(const Shapes& shapes, const Split& split) const {
    return uniform(split.tokens - from <= shapes.stretch);
  }
  DEVICE void next(const Shapes& shapes, const Split& split, Shared& shared) {
    if (last(shapes, split)) {
      shared.split_ring.release(turn);
      turn.next();
      from = 0;
    } else {
      from += shapes.stretch;
    }
  }
};

constexpr int CARRIERS = ACCUMULATORS * WARPGROUP;
static_assert(ROWS * ROW_CELLS % CARRIERS == 0, "every accumulator thread joins as many cells");

// Through this a block joins a split's stretches. These lie after the partials.
struct Carry {
  Partial newest;
  float sums[ROWS * ROW_CELLS][CELL_COLUMNS];  // the stretches' results, weighed by 2^(LSE - top)
  float2 totals[ROWS * ROW_SETS];              // for each set: that top, and the sum of the weights
};
static_assert(sizeof(Carry) <= sizeof(Partial) + ROWS * (WORD_BYTES * LATENT + ROW_WEIGHT_BYTES),
              "scratch.py allots this much");

DEVICE Carry& carry_of(const Arguments& args) {
  return ((Carry*)((Partial*)args.scratch.partials + OWN_PARTIALS * gridDim.x))[blockIdx.x];
}

// A cell of the whole split, `x` over `sum`, goes to the output or to the worker's partial.
DEVICE void finish_cell(const Arguments& args, const Split& split, u32 cell, const float (&x)[CELL_COLUMNS], float sum,
                        float shift) {
  u32 row = cell / ROW_CELLS;
  float factor = sum == 0 ? 0 : 1 / sum;
  float lse = shift + __log2f(sum);
  Cell pairs;
  if (uniform(split.workers) == 1) {
    Sink sink(args, split, row);
    if (SINKS && sum != 0) factor = 1 / sink.added_to(sum, shift);
    UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
      pairs[m] = pack(args.shapes.out_type == FP16, x[2 * m] * factor, x[2 * m + 1] * factor);
    }
    if (row >= split.rows) return;
    store_cell(place_of(args, split, cell), pairs);
    if (args.lse && cell % ROW_CELLS == 0) store_lse(args, split, row, sink.lse(args, lse));
    return;
  }
  float bound = 0;
  UNROLL for (int i = 0; i < CELL_COLUMNS; ++i) {
    bound += fabsf(x[i]);
  }
  UNROLL for (int step = 1; step < SET_CELLS; step *= 2) {
    bound += __shfl_xor_sync(ALL_LANES, bound, step);
  }
  int exponent = partial_exponent(__float_as_uint(bound) >> SHORT_BITS);
  UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
    pairs[m] = pack_fp16(x[2 * m] * power_of_two(-exponent), x[2 * m + 1] * power_of_two(-exponent));
  }
  Partial& partial = Partials(args, split).of(split.rank);
  store_relaxed(partial.cells + cell, stored(pairs));
  if (cell % SET_CELLS == 0) {
    store_relaxed(partial.weights[cell / SET_CELLS % ROW_SETS] + row, float2{lse, factor * power_of_two(exponent)});
  }
}

// Adds the newest stretch to the earlier ones. It is a real call, which puts its code last: inline, it would push
// code that every launch runs past the first 64 KB, and cost a short call a microsecond. The compiler must
// see that a warp stays together in it, or it makes slower code of the caller.
__device__ __noinline__ void join_stretch(const Arguments& args, const Split& split, bool first, bool last) {
  Carry& carry = carry_of(args);
  sync(ALL_ACCUMULATORS, CARRIERS);  // the newest is whole
  ROLLED for (u32 base = 0; base < ROWS * ROW_CELLS; base += CARRIERS) {
    u32 cell = base + threadIdx.x - FIRST_ACCUMULATOR * WARPGROUP;
    float2 weight = load_relaxed(carry.newest.weights[cell / SET_CELLS % ROW_SETS] + cell / ROW_CELLS);
    float2 old = first ? float2{NO_SHIFT, 0} : carry.totals[cell / SET_CELLS];
    StoredCell newest = load_relaxed(carry.newest.cells + cell);
    float top = fmaxf(old.x, weight.x);
    float decay = exp2_fast(old.x - top);
    float share = exp2_fast(weight.x - top);
    float total = fmaf(old.y, decay, share);
    float x[CELL_COLUMNS];
    float* sums = carry.sums[cell];
    UNROLL for (int i = 0; i < CELL_COLUMNS; ++i) {
      x[i] = fmaf(unpack(true, pair_of(newest, i / 2), i % 2), share * weight.y, first ? 0 : sums[i] * decay);
      sums[i] = x[i];
    }
    __syncwarp();  // all have read the totals
    if (cell % SET_CELLS == 0) carry.totals[cell / SET_CELLS] = {top, total};
    if (uniform(last)) finish_cell(args, split, cell, x, total, top);
  }
  sync(ALL_ACCUMULATORS, CARRIERS);  // the newest may be replaced
}

// The end of a stretch: the output if the request is this worker's alone, and a partial if not.
template <class Results> DEVICE void finish(const Arguments& args, const Split& split, const Stretch& stretch,
                                            const Results& out, float unit, const Handoff& handoff) {
  bool joined = uniform(split.tokens) > args.shapes.stretch;
  if (joined || uniform(split.workers) > 1) {
    store_partial(joined ? carry_of(args).newest : Partials(args, split).of(split.rank), out, unit, handoff);
    if (joined) join_stretch(args, split, stretch.from == 0, stretch.last(args.shapes, split));
    return;
  }
  store_output(args, split, out, unit, handoff);
  u32 row = threadIdx.x - FIRST_ACCUMULATOR * WARPGROUP;
  if (!SINKS && args.lse && row < split.rows) store_lse(args, split, row, handoff.lse(row));  // see Sink::join
}
