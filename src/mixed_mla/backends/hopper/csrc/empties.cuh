// Requests with no tokens, such as those that pad a graph's batch, are not scheduled. The warpgroup that has no
// part in the merge writes their results.
#pragma once
#include "sinks.cuh"

DEVICE void clear_empties(const Arguments& args) {
  constexpr u32 ROW_CHUNKS = LATENT * SHORT_BYTES / CHUNK_BYTES;
  const Shapes& shapes = args.shapes;
  const Grid& grid = shapes.grid;
  u32 worker = grid.crew.quotient(blockIdx.x);
  u32 first_row = grid.crew.remainder(blockIdx.x) * WARPS + uniform(warp());
  if (worker >= grid.workers.value) return;
  ROLLED for (u32 number = worker; number < shapes.requests; number += grid.workers.value) {
    Request request(source_of(args, afresh(0)), number);  // else its tests take registers from the start
    Split split = {request.entry, request.first_query};
    u32 rows = uniform(request.length ? 0 : request.rows(shapes));
    ROLLED for (u32 row = first_row; row < rows; row += grid.crew.value * WARPS) {
      uint4* chunks = (uint4*)(args.out + split.offset(shapes, shapes.out, row));
      UNROLL for (u32 i = 0; i < ROW_CHUNKS; i += WARP) {
        if (i + lane() < ROW_CHUNKS) chunks[i + lane()] = {};
      }
      if (args.lse && lane() == 0) store_lse(args, split, row, Sink(args, split, row).lse(args, -INF));
    }
  }
}
