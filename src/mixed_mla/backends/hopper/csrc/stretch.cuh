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
    return uniform(min(split.tokens - from, split.stretch(shapes)));
  }
  DEVICE bool last(const Shapes& shapes, const Split& split) const {
    return uniform(split.tokens - from <= split.stretch(shapes));
  }
  DEVICE void next(const Shapes& shapes, const Split& split, Shared& shared) {
    if (last(shapes, split)) {
      shared.split_ring.release(turn);
      turn.next();
      from = 0;
    } else {
      from += split.stretch(shapes);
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
  return ((Carry*)((Partial*)args.scratch.partials + (INVARIANT ? POOLED : OWN_PARTIALS) * gridDim.x))[blockIdx.x];
}

// A cell of the whole split, `x` over `sum`, goes to the output or to the worker's partial.
DEVICE void finish_cell(const Arguments& args, const Split& split, u32 cell, const float (&x)[CELL_COLUMNS], float sum,
                        float shift) {
  u32 row = cell / ROW_CELLS;
  float factor = sum == 0 ? 0 : 1 / sum;
  float lse = shift + __log2f(sum);
  Cell pairs;
  if (INVARIANT || uniform(split.parts) == 1) {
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

// A cell of the stretches so far, as in Carry.
struct Joined {
  float top = NO_SHIFT;
  float total = 0;
  float x[CELL_COLUMNS] = {};

  Joined() = default;
  DEVICE Joined(const Carry& carry, u32 cell)
      : top(carry.totals[cell / SET_CELLS].x), total(carry.totals[cell / SET_CELLS].y) {
    UNROLL for (int i = 0; i < CELL_COLUMNS; ++i) {
      x[i] = carry.sums[cell][i];
    }
  }

  DEVICE void store(Carry& carry, u32 cell) const {
    if (cell % SET_CELLS == 0) carry.totals[cell / SET_CELLS] = {top, total};
    UNROLL for (int i = 0; i < CELL_COLUMNS; ++i) {
      carry.sums[cell][i] = x[i];
    }
  }

  DEVICE void add(float2 weight, const StoredCell& cell) {
    float old = top;
    top = fmaxf(old, weight.x);
    float decay = exp2_fast(old - top);
    float share = exp2_fast(weight.x - top);
    total = fmaf(total, decay, share);
    UNROLL for (int i = 0; i < CELL_COLUMNS; ++i) {
      x[i] = fmaf(unpack(true, pair_of(cell, i / 2), i % 2), share * weight.y, x[i] * decay);
    }
  }

  DEVICE void add(const Partial* partials, u32 count, u32 cell) {
    constexpr int AT_ONCE = INVARIANT ? 8 : 1;
    ROLLED for (int left = count; left > 0; left -= AT_ONCE, partials += AT_ONCE) {
      float2 weights[AT_ONCE] = {};
      StoredCell cells[AT_ONCE] = {};
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (i >= left) continue;
        weights[i] = load_relaxed(partials[i].weights[cell / SET_CELLS % ROW_SETS] + cell / ROW_CELLS);
        cells[i] = load_relaxed(partials[i].cells + cell);
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (i < left) add(weights[i], cells[i]);
      }
    }
  }
};

// Whether the piece that the accumulators have stored was the last of its pass to be.
DEVICE bool completes_pass(const Arguments& args, const Split& split) {
  u32* counter = Partials(args, split).counter;
  bool last = threadIdx.x == FIRST_ACCUMULATOR * WARPGROUP && add_synchronizing(counter, 1) + 1 == split.parts;
  if (last) clear(counter);
  __syncwarp();
  return uniform(sync_any(ALL_ACCUMULATORS, CARRIERS, last));
}

// Adds the newest stretch to the earlier ones; or, where workers share a pass's pieces, joins all once they are there.
// It is a real call, which puts its code last: inline, it would push code that every launch runs past the first 64 KB,
// and cost a short call a microsecond. The compiler must see that a warp stays together in it, or it makes slower code
// of the caller.
__device__ __noinline__ void join_stretch(const Arguments& args, const Split& split, bool first, bool last) {
  Carry& carry = carry_of(args);
  u32 count = INVARIANT ? uniform(split.parts) : 1;
  sync(ALL_ACCUMULATORS, CARRIERS);  // the newest is whole
  if (count > 1) {
    if (!completes_pass(args, split)) return;
    first = true;
    last = true;
  }
  ROLLED for (u32 base = 0; base < ROWS * ROW_CELLS; base += CARRIERS) {
    u32 cell = base + threadIdx.x - FIRST_ACCUMULATOR * WARPGROUP;
    Joined joined = first ? Joined() : Joined(carry, cell);
    joined.add(count > 1 ? Partials(args, split).all : &carry.newest, count, cell);
    __syncwarp();  // all have read the totals
    if (uniform(last)) {
      finish_cell(args, split, cell, joined.x, joined.total, joined.top);
    } else {
      joined.store(carry, cell);
    }
  }
  sync(ALL_ACCUMULATORS, CARRIERS);  // the newest may be replaced
}

// The end of a stretch: the output if the request is this worker's alone, and a partial if not.
template <class Results> DEVICE void finish(const Arguments& args, const Split& split, const Stretch& stretch,
                                            const Results& out, float unit, const Handoff& handoff) {
  bool whole = uniform(split.parts) == 1;
  bool carried = uniform(split.tokens > split.stretch(args.shapes)) && (whole || !INVARIANT);
  if (carried || !whole) {
    u32 rank = split.rank + (INVARIANT ? stretch.from / split.piece : 0);
    store_partial(carried ? carry_of(args).newest : Partials(args, split).of(rank), out, unit, handoff);
    if (carried || INVARIANT) join_stretch(args, split, stretch.from == 0, stretch.last(args.shapes, split));
    return;
  }
  store_output(args, split, out, unit, handoff);
  u32 row = threadIdx.x - FIRST_ACCUMULATOR * WARPGROUP;
  if (!SINKS && args.lse && row < split.rows) store_lse(args, split, row, handoff.lse(row));  // see Sink::join
}
