// MLA decode in one launch: the consumers' loops, and the entry point. docs/kernels.md explains the design.
#include "empties.cuh"
#include "masks.cuh"
#include "producer.cuh"
#include "query.cuh"
#include "slices.cuh"
#include "stretch.cuh"

// Where a scorer stands in the rings.
struct Turns {
  TileTurn tile;
  HandoffTurn turn, last;
  u32 skip = scorer();  // tiles before this scorer's next

  DEVICE void next() {
    tile.next();
    last = turn;
    turn.next();
  }
};

// A lone scorer keeps a tile's probabilities until the next tile's product is nearly done. The accumulators then
// have the tensor cores during its softmax, when those would be idle, and do not compete for them before.
DEVICE void score_swapped(const Arguments& args, const Split& split, int length, int seen, Sink sink, Turns& at,
                          Shared& shared) {
  Softmax softmax(shared);
  ROLLED for (int done = 0; done < length; done += TILE, at.next()) {
    if (SCORERS > 1 && at.skip--) continue;
    at.skip = SCORERS - 1;
    Handoff& handoff = shared.handoffs[at.turn.stage];
    Tokens tokens;
    Scores scores;

    shared.tile_ring.wait_full(at.tile);
    if constexpr (Format::WIDENS) shared.handoff_ring.wait_empty(at.turn);
    multiply(scores, tokens, shared, at.tile.stage, handoff, [&] {
      if (SCORERS == 1 && done) shared.handoff_ring.publish(at.last);
    });
    if constexpr (Format::WIDENS) {
      shared.tile_ring.release(at.tile);
    } else {
      shared.handoff_ring.wait_empty(at.turn);
    }

    if (done == 0) {
      softmax.start();
    } else {
      shared.handoff_ring.wait_full(at.last);
      softmax.take_over(shared.handoffs[at.last.stage]);
    }
    score(scores, tokens, shared);
    if (seen < min(done + TILE, length)) hide_drafts(scores, args, split, seen - done);
    softmax.update(scores, tokens, done == 0, handoff);
    bool last = done + TILE >= length;
    if (last) {
      softmax.conclude(handoff);
      sink.join(args, split, handoff);
    }
    if (SCORERS > 1 || last) shared.handoff_ring.publish(at.turn);
  }
}

// The same order, for rows that share a `gain` from a raw product to a base-2 score, if they are `even`. Most tiles
// are whole and fit the old shifts, so one instruction takes a product to the exponent of its weight.
DEVICE void score_with_one_gain(const Arguments& args, const Split& split, int length, int seen, float gain, bool even,
                                Sink sink, Turns& at, Shared& shared) {
  Softmax softmax(shared);
  softmax.start();
  ROLLED for (int done = 0; done < length; done += TILE, at.next()) {
    Handoff& handoff = shared.handoffs[at.turn.stage];
    Tokens tokens;
    Scores scores, shifted;

    shared.tile_ring.wait_full(at.tile);
    bool marked = has_marks(shared, at.tile.stage);
    multiply(scores, tokens, shared, at.tile.stage, handoff, [&] {
      if (done) shared.handoff_ring.publish(at.last);
    });
    shared.handoff_ring.wait_empty(at.turn);
    wgmma_wait<0>();
    pin(scores);

    bool cut = seen < min(done + TILE, length);
    bool plain = even && done && !cut && !marked;
    bool raised = false;
    if (!plain || !softmax.shift_product(shifted, scores, gain)) {
      read_marks(tokens, shared, at.tile.stage);
      score(scores, tokens, shared);
      if (cut) hide_drafts(scores, args, split, seen - done);
      raised = plain || done == 0 || softmax.outgrown(scores, tokens);
      if (raised) softmax.raise(scores, tokens, handoff);
      UNROLL for (int i = 0; i < RESULTS; ++i) {
        shifted[i] = scores[i] - softmax.shifts[row_of(i)];
      }
    }
    softmax.weigh([&](int i) { return shifted[i]; }, tokens, raised && done, handoff);
  }
  Handoff& handoff = shared.handoffs[at.last.stage];
  store_rows(handoff.shifts, softmax.shifts);
  softmax.conclude(handoff);
  sink.join(args, split, handoff);
  shared.handoff_ring.publish(at.last);
}

// Most tiles are whole and fit the old shifts, so their weights are tried with no search for a maximum.
DEVICE void score_upright(const Arguments& args, const Split& split, int length, int seen, float scale, Sink sink,
                          Turns& at, Shared& shared) {
  UprightScorer scorer(shared);
  ROLLED for (int done = 0; done < length; done += TILE, at.next()) {
    shared.tile_ring.wait_full(at.tile);
    bool marked = scorer.multiply(at.tile.stage);
    bool cut = seen < min(done + TILE, length);
    Handoff& handoff = shared.handoffs[at.turn.stage];
    shared.handoff_ring.wait_empty(at.turn);
    if (marked || cut || !scorer.weigh(scale, handoff)) {
      scorer.score(at.tile.stage, scale);
      if (cut) hide_drafts(scorer.s, args, split, seen - done);
      scorer.raise();
      scorer.weigh(1, handoff);
    }
    bool last = done + TILE >= length;
    scorer.hand_over(handoff, last);
    if (last) sink.join(args, split, handoff);
    shared.handoff_ring.publish(at.turn);
  }
}

DEVICE void score_tiles(const Arguments& args, float scale, Shared& shared) {
  Turns at;
  ROLLED for (Stretch stretch;;) {
    shared.split_ring.wait_full(stretch.turn);
    const Split& split = shared.splits[stretch.turn.stage];
    if (uniform(split.parts) == 0) break;
    Sink sink(args, split, in_warpgroup());
    bool even = load_query(args, split, scale, shared);
    int length = stretch.tokens(args.shapes, split);
    int seen = uniform(split.seen - stretch.from);
    if constexpr (UPRIGHT) {
      score_upright(args, split, length, seen, scale, sink, at, shared);
    } else if constexpr (ONE_GAIN) {
      float gain = scale * power_of_two(usual_exponent(args, scale));
      score_with_one_gain(args, split, length, seen, gain, even, sink, at, shared);
    } else {
      score_swapped(args, split, length, seen, sink, at, shared);
    }
    stretch.next(args.shapes, split, shared);
    sync(ALL_SCORERS, SCORERS * WARPGROUP);  // all are done with the query
  }
}

template <class Results> DEVICE void accumulate_tiles(const Arguments& args, float unit, Shared& shared) {
  TileTurn tile;
  HandoffTurn turn;
  ROLLED for (Stretch stretch;;) {
    shared.split_ring.wait_full(stretch.turn);
    const Split& split = shared.splits[stretch.turn.stage];
    if (uniform(split.parts) == 0) break;
    Results out = {};
    ROLLED for (int left = stretch.tokens(args.shapes, split);; left -= TILE, turn.next()) {
      shared.handoff_ring.wait_full(turn);
      accumulate(out, shared, tile, shared.handoffs[turn.stage]);
      tile.next();
      if (left <= TILE) break;
      shared.handoff_ring.release(turn);
    }
    finish(args, split, stretch, out, unit, shared.handoffs[turn.stage]);
    shared.handoff_ring.release(turn);
    turn.next();
    stretch.next(args.shapes, split, shared);
  }
  arrive_as_warp(&shared.splits_finished);
}

// What the consumers do while the producer finds the first split. The first warps have the requests to survey.
DEVICE void prepare(const Arguments& args, Shared& shared) {
  constexpr int HERALD = 2 * WARP;  // the thread that tells the other blocks that this one has started
  if (!INVARIANT && threadIdx.x == HERALD) increment_wrapping(started(args), gridDim.x - 1);
  shared.survey.take(args);
  sync(WHOLE_BLOCK, THREADS);
}

// Where the two roles' code outgrows the kernel's first 64 KB, the scorers' should come first, since every tile waits
// for it. ptxas puts it there if the answer comes through a shuffle.
DEVICE bool is_scorer(u32 role) {
  if constexpr (!Format::DECODES || FEWEST_ROWS) return role - FIRST_SCORER < SCORERS;
  return uniform(FIRST_SCORER > 0 ? threadIdx.x >= FIRST_SCORER * WARPGROUP : threadIdx.x < SCORERS * WARPGROUP);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) decode(const __grid_constant__ PARAMETER given) {
  const Arguments& args = *(const Arguments*)&given;
  Shared& shared = *(Shared*)dynamic_shared();
  u32 role = warpgroup();
  if (role == PRODUCER) {
    keep_registers<REGISTERS.producer>();
    produce(args, shared);
    leave();
  }
  shared.init();
  await_last_kernel();
  float unit = Format::unit(args.scales);
  float q_unit = args.q_scale ? *args.q_scale : 1;
  prepare(args, shared);
  pin(unit);  // nothing waited for these until now
  pin(q_unit);
  if (is_scorer(role)) {
    keep_registers<REGISTERS.scorer>();
    score_tiles(args, unit * q_unit * args.softmax_scale * LOG2_E, shared);
  } else {
    keep_registers<REGISTERS.accumulator>();
    if constexpr (UPRIGHT) {
      accumulate_tiles<UprightOutput>(args, unit, shared);
    } else {
      accumulate_tiles<Output>(args, unit, shared);
    }
  }
  if (!INVARIANT && role < MERGER_GROUPS) merge(args, shared);
  if (role == MERGER_GROUPS && Survey::most(shared.survey.empties)) clear_empties(args);
}
