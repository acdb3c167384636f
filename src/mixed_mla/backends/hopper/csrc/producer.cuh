// The last warpgroup of a block. It follows the schedule, announces each split and copies its tiles into shared
// memory, as far ahead as the rings allow.
#pragma once
#include "holes.cuh"
#include "partials.cuh"
#include "tiles.cuh"

// A group takes a row.
DEVICE void prefetch_query(const Arguments& args, const Split& split) {
  constexpr int OWN = LATENT / GROUP;  // values
  static_assert(OWN * SHORT_BYTES <= LINE_BYTES, "a group's lanes reach every line of a row's latent values");
  static_assert(ROTARY * SHORT_BYTES <= LINE_BYTES, "a row of q_rope is one line");
  const Shapes& shapes = args.shapes;
  u32 thread = afresh(threadIdx.x) % WARPGROUP;
  ROLLED for (u32 row = thread / GROUP; row < split.rows; row += GROUPS) {
    const u8* latent = args.q + split.offset(shapes, shapes.q, row);
    prefetch(latent + (shapes.q_type >= E4M3 ? OWN : OWN * SHORT_BYTES) * (thread % GROUP));
    if constexpr (ROTARY > 0) prefetch(args.q_rope + split.offset(shapes, shapes.q_rope, row));
  }
}

DEVICE void announce(const Split& split, Shared& shared, SplitTurn turn) {
  shared.split_ring.wait_empty(turn);
  if (threadIdx.x == THREADS - 1) {
    shared.splits[turn.stage] = split;
    if (is_merged(split)) shared.unmerged[split.rank == 0] = split;
    barrier_arrive(shared.split_ring.full + turn.stage);
  }
}

// The first split is worked out while the consumers take the survey, and seldom has to be revised. Memory is idle
// until then, so its first tile is asked for at once.
DEVICE void produce(const Arguments& args, Shared& shared) {
  Schedule schedule(args.shapes, blockIdx.x);
  TileTurn tile;
  SplitTurn turn;
  await_last_kernel();
  ROLLED for (u32 surveyed = false;; surveyed = true) {
    Work work = schedule.advance(args);
    Split& split = work.split;
    Finder finder(args, work.request, work.from, split.tokens);
    Ending ending(args, work);
    prefetch_query(args, split);
    if (!uniform(surveyed)) {
      prefetch_tile(finder.source(args), finder);
      sync(WHOLE_BLOCK, THREADS);
      let_next_kernel_start();
      if (uniform(schedule.revise(args, shared.survey))) continue;
    }
    split.tokens = ending.trim(args, split.tokens);
    announce(split, shared, turn);
    if (!split.parts) break;
    turn.next();
    ROLLED for (int left = split.tokens; left > 0; left -= TILE, tile.next()) {
      u32 page, in_page;
      const Arguments& source = finder.source(args);
      u32 mark = finder.find(source.shapes, page, in_page);
      finder.next_tile(args);
      if constexpr (IN_FLIGHT < STAGES) shared.tile_ring.wait_full(tile.before(IN_FLIGHT));
      shared.tile_ring.wait_empty(tile);
      if (Format::COPIES_RUNS && MODE != SLOTS && args.shapes.in_bulk && left >= TILE && uniform(mark) == 0) {
        mark = copy_run(args, page, in_page, shared, tile.stage);
      } else {
        mark = copy_tile(source, page, in_page, mark, shared, tile);
      }
      if (in_group() < GROUP_TOKENS) shared.marks[tile.stage][Finder::token()] = mark;
      if (left <= TILE && is_merged(split)) blank_partial(args, split);
      arrive_after_copies(shared.tile_ring.full + tile.stage);
      shared.tile_ring.publish(tile);  // the marks
    }
  }
  if constexpr (!INVARIANT) find_duties(args, shared);
  wait_for_copies();
}
