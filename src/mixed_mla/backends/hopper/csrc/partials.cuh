// How the workers that share a request combine their partials, with no second launch and no wait that can hang.
//
// While its last tile is on the way, each blanks its partial and arrives at the request's counter. Once all have,
// each merges a slice, reading it until no blank is left. So no fence or counter stands between the last product
// and the output.
//
// A block may wait for the counter only if every block of the launch has started, since all arrive before any
// waits. If not, as when other work holds some SMs, it says so and merges nothing, and the last to arrive merges
// every slice. A slice is summed in the same order whoever does it.
#pragma once
#include "cells.cuh"
#include "shared.cuh"

constexpr u32 COUNTER_STRIDE = 8;  // a 32-byte sector each
constexpr u32 LEFT = 1 << 16;      // in a counter, above the arrivals
constexpr u32 BLANK = ~0u;         // a NaN that no arithmetic gives, in float32 or as a pair

// It wraps to 0 as the last block starts.
DEVICE u32* started(const Arguments& args) { return args.scratch.counters; }

struct Partial {
  StoredCell cells[ROWS * ROW_CELLS];  // fp16
  float2 weights[ROW_SETS][ROWS];      // the row's base-2 LSE, and the unit of the set's cells
};
constexpr int ROW_WEIGHT_BYTES = SIDES * WARPS * sizeof(float2);  // at most
static_assert(sizeof(Partial) <= ROWS * (SHORT_BYTES * LATENT + ROW_WEIGHT_BYTES), "scratch.py allots this much");

// A power of two brings the largest value of a set to 2^15 at most, so fp16 keeps 11 bits of all within 2^-22 of
// that. `bound` is the high half of a float32.
DEVICE int partial_exponent(u32 bound) {
  return max(int(bound >> BF16_MANTISSA_BITS & LOW_BYTE) - EXPONENT_BIAS - FP16_TOP_EXPONENT, 1 - EXPONENT_BIAS);
}

// With INVARIANT, stretch.cuh joins the partials instead.
DEVICE bool is_merged(const Split& split) { return !INVARIANT && split.parts > 1; }

struct Partials {
  u32* counter;
  Partial* all;  // OWN_PARTIALS for each worker, from the split's first on; or its pass's pieces

  DEVICE Partials(const Arguments& args, const Split& split) {
    counter = args.scratch.counters + (1 + split.leader) * COUNTER_STRIDE;
    all = (Partial*)args.scratch.partials + (INVARIANT ? split.first_piece : OWN_PARTIALS * split.leader);
  }
  // The first worker starts the request, and the others continue it.
  static DEVICE u32 index(u32 rank) { return INVARIANT ? rank : max(OWN_PARTIALS * rank, 1u); }
  DEVICE Partial& of(u32 rank) const { return all[index(rank)]; }
};

// The producer, before it publishes a split's last tile.
DEVICE void blank_partial(const Arguments& args, const Split& split) {
  constexpr u32 CHUNKS = sizeof(Partial) / CHUNK_BYTES;
  Partials partials(args, split);
  u32 thread = afresh(threadIdx.x) % WARPGROUP;
  if (thread == 0) prefetch(partials.counter);
  uint4* chunks = (uint4*)&partials.of(split.rank) + thread;
  UNROLL for (u32 i = 0; i < CHUNKS; i += WARPGROUP) {
    if (i + thread < CHUNKS) chunks[i] = {BLANK, BLANK, BLANK, BLANK};
  }
}

DEVICE Duty meet(u32* counter, u32 workers, bool may_wait) {
  u32 mine = may_wait ? 1 : 1 + LEFT;
  u32 all = add_synchronizing(counter, mine) + mine;
  if (all % LEFT == workers) {
    clear(counter);
    return all >= LEFT ? MERGE_ALL : MERGE_SLICE;
  }
  if (!may_wait) return NO_DUTY;
  for (u32 count = 1; count && count < workers;) {
    count = load_acquire(counter) % LEFT;
  }
  return MERGE_SLICE;
}

// The producer, after its last split. A warp for each partial finds the mergers' duty.
DEVICE void find_duties(const Arguments& args, Shared& shared) {
  u32 unstarted = lane() == 0 ? load_relaxed(started(args)) : 0;
  u32 i = warp();
  sync(ALL_PRODUCERS, WARPGROUP);
  if (lane() > 0 || i >= OWN_PARTIALS) return;
  const Split& split = shared.unmerged[i];
  if (split.parts) shared.duties[i] = meet(Partials(args, split).counter, split.parts, unstarted == 0);
  barrier_arrive(&shared.duties_found);
}
