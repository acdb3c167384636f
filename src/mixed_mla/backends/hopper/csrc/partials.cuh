// How the workers that share a request combine their partials, with no second launch and no wait that can hang.
//
// Each writes its partial and arrives at the request's counter. Once all have, each merges a slice. A block may
// wait for that only if every block of the launch has started, since all arrive before any waits. If not, as
// when other work holds some SMs, it says so and leaves, and the last to arrive merges every slice. A slice
// is summed in the same order whoever does it.
#pragma once
#include "softmax.cuh"
#include "values.cuh"

constexpr u32 COUNTER_STRIDE = 8;  // a 32-byte sector each
constexpr u32 LEFT = 1 << 16;      // in a counter, above the arrivals

// It wraps to 0 as the last block starts.
DEVICE u32* started(const Arguments& args) { return args.counters; }

// A cell is what a thread has of one row on one side: 4 pairs of columns. Eight are a warp's, and share a unit.
constexpr u32 ROW_CELLS = LATENT / 8;
struct Partial {
  uint4 cells[ROWS * ROW_CELLS];         // fp16
  float2 weights[ROW_CELLS / 8][ROWS];  // the row's base-2 LSE, and the cells' unit
};

struct Partials {
  u32* counter;
  Partial* all;  // two for each worker, from the split's first on

  DEVICE Partials(const Arguments& args, const Split& split) {
    u32 first = args.shapes.crew.remainder(blockIdx.x) * args.shapes.workers.value + split.first_worker;
    counter = args.counters + (1 + first) * COUNTER_STRIDE;
    all = (Partial*)args.partials + 2 * first;
  }
  // A worker writes two at most: one for a request that it continues, one for a request that it starts.
  static DEVICE u32 index(u32 rank) { return 2 * rank + (rank == 0); }
};

// Where a cell's first pair belongs in a row of the output. 16-bit formats trade columns to make neighbours.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 row, u32 side, u32 warp, u32 quad) {
  u32 in_sixteen = FAMILY == PLAIN ? quad % 2 * 8 + quad / 2 * 2 : 2 * quad;
  return (u16*)(args.out + split.offset(args.shapes, args.shapes.out, row)) + first_column(side, warp, 0) + in_sixteen;
}
DEVICE void store_cell(u16* place, const u32 (&pairs)[4]) {
  UNROLL for (int m = 0; m < 4; ++m) *(u32*)(place + first_column(0, 0, m)) = pairs[m];
}
DEVICE void store_lse(const Arguments& args, const Split& split, u32 row, float base_2) {
  const Shapes& shapes = args.shapes;
  args.lse[(split.entry * shapes.q_len + split.first_query) * shapes.heads.value + split.first_row + row] = base_2 * LN_2;
}

// One thread, once the block's partial is written.
DEVICE Duty arrive(u32* counter, u32 workers, bool may_wait) {
  u32 mine = may_wait ? 1 : 1 + LEFT, all = add_synchronizing(counter, mine) + mine;
  if (all % LEFT < workers) return may_wait ? AWAIT_AND_MERGE_SLICE : NO_DUTY;
  clear(counter);
  return all >= LEFT ? MERGE_ALL : MERGE_SLICE;
}
