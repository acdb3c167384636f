// How much work the lengths make. The consumers count it while the producer finds its first split.
#pragma once
#include "request.cuh"
#include "roles.cuh"

// A pass takes a step for each tile, and OVERHEAD more for the query and the output.
constexpr u32 OVERHEAD = 1;
constexpr u32 TOO_MANY = 1 << 26;  // steps: sums stop here, and single workers take whole requests
static_assert(u64(TOO_MANY) * (WARP + 1) < u64(1) << WORD_BITS, "a warp's sum of steps fits a word");

// Only a packed q that takes a crew has two to choose from.
constexpr int GRIDS = MOST_ROWS && MODE != SLOTS && !INVARIANT ? 2 : 1;
DEVICE const Grid& grid_of(const Shapes& shapes, u32 narrow) { return (&shapes.grid)[GRIDS > 1 ? narrow : 0]; }

DEVICE u32 steps_of(const Shapes& shapes, const Grid& grid, const Request& request) {
  return min(u64(request.passes(shapes, grid)) * (OVERHEAD + request.tiles()), u64(TOO_MANY));
}

// Each consumer warp sums up a run of requests.
struct Survey {
  using Counts = u32[CONSUMER_WARPS];
  static_assert(CONSUMER_WARPS <= WARP, "a lane reads each warp's result");

  Counts steps[GRIDS], longest[GRIDS], empties;

  static DEVICE u32 of_lane(const Counts& counts) { return lane() < CONSUMER_WARPS ? counts[lane()] : 0; }
  static DEVICE u32 sum(const Counts& counts) { return __reduce_add_sync(ALL_LANES, of_lane(counts)); }
  static DEVICE u32 most(const Counts& counts) { return __reduce_max_sync(ALL_LANES, of_lane(counts)); }
  static DEVICE u32 run(const Shapes& shapes) { return (shapes.requests + CONSUMERS - 1u) / CONSUMERS * WARP; }

  DEVICE void take(const Arguments& args) {
    const Shapes& shapes = args.shapes;
    u32 warp = threadIdx.x / WARP;
    u32 size = run(shapes);
    u32 sums[GRIDS] = {}, tops[GRIDS] = {};
    u32 shortest = MAX_LENGTH;
    ROLLED for (u32 i = warp * size + lane(); i < min((warp + 1) * size, u32(shapes.requests)); i += WARP) {
      Request request(args, i);
      shortest = min(shortest, u32(request.length));
      UNROLL for (int g = 0; g < GRIDS; ++g) {
        const Grid& grid = grid_of(shapes, g);
        u32 own = steps_of(shapes, grid, request);
        sums[g] = min(sums[g] + own, TOO_MANY);
        tops[g] = max(tops[g], request.passes(shapes, grid) > 1 ? TOO_MANY : own);  // a team has partials for one pass
      }
    }
    empties[warp] = __ballot_sync(ALL_LANES, shortest == 0);
    UNROLL for (int g = 0; g < GRIDS; ++g) {
      steps[g][warp] = min(__reduce_add_sync(ALL_LANES, sums[g]), TOO_MANY);
      longest[g][warp] = __reduce_max_sync(ALL_LANES, tops[g]);
    }
  }
};
