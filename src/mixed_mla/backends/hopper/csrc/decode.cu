// MLA decode in one launch. docs/kernels.md explains the design.
#include "finish.cuh"
#include "producer.cuh"
#include "query.cuh"
#include "slices.cuh"

// Registers of a thread. The warpgroups trade those that the launch gave them.
constexpr int LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int PRODUCER_REGISTERS = ROWS == 16 ? 128 : ROWS == 32 ? 72 : 56;
constexpr int SCORER_REGISTERS = ROWS < 64 ? 128 : 120;
constexpr int ACCUMULATOR_REGISTERS = ROWS == 16 ? 128 : ROWS == 32 ? 184 : 168;
static_assert(PRODUCER_REGISTERS + SCORERS * SCORER_REGISTERS + ACCUMULATORS * ACCUMULATOR_REGISTERS <=
              THREADS / WARPGROUP * LAUNCH_REGISTERS);

template <int COUNT> DEVICE void keep_registers() {
  if constexpr (COUNT < LAUNCH_REGISTERS) give_registers<COUNT>();
  if constexpr (COUNT > LAUNCH_REGISTERS) take_registers<COUNT>();
}

DEVICE void score_tiles(const Arguments& args, float scale, Shared& shared) {
  TileTurn tile;
  HandoffTurn turn, last_turn;
  u32 skip = scorer();  // tiles before this scorer's next
  ROLLED for (SplitTurn split_turn;; split_turn.next()) {
    shared.split_ring.wait_full(split_turn);
    const Split& split = shared.splits[split_turn.stage];
    if (uniform(split.workers) == 0) break;
    load_query(args, split, scale, shared);
    int length = uniform(max(split.tokens, 1)), seen = uniform(split.seen);
    Softmax softmax(shared);
    ROLLED for (int done = 0; done < length; done += TILE, tile.next(), last_turn = turn, turn.next()) {
      if (SCORERS > 1 && skip--) continue;
      skip = SCORERS - 1;
      Handoff& handoff = shared.handoffs[turn.stage];
      Tokens tokens;
      float scores[RESULTS];
      shared.tile_ring.wait_full(tile);
      if (FAMILY == MXFP4) shared.handoff_ring.wait_empty(turn);
      score(scores, tokens, shared, tile.stage, handoff);
      if (FAMILY == MXFP4) shared.tile_ring.release(tile);
      else shared.handoff_ring.wait_empty(turn);
      if (seen < min(done + TILE, length)) mask_causal(scores, args.shapes, split.first_row, seen - done);
      if (done == 0) softmax.start();
      else shared.handoff_ring.wait_full(last_turn), softmax.take_over(shared.handoffs[last_turn.stage]);
      softmax.update(scores, tokens, done == 0, handoff);
      if (done + TILE >= length) softmax.conclude(handoff);
      shared.handoff_ring.publish(turn);
    }
    shared.split_ring.release(split_turn);
    sync(ALL_SCORERS, SCORERS * WARPGROUP);  // all are done with the query
  }
}

DEVICE void accumulate_tiles(const Arguments& args, float unit, Shared& shared) {
  TileTurn tile;
  HandoffTurn turn;
  ROLLED for (SplitTurn split_turn;; split_turn.next()) {
    shared.split_ring.wait_full(split_turn);
    const Split& split = shared.splits[split_turn.stage];
    if (uniform(split.workers) == 0) break;
    Output out = {};
    ROLLED for (int left = uniform(split.tokens);; left -= TILE, turn.next()) {
      shared.handoff_ring.wait_full(turn);
      accumulate(out, shared.tiles[tile.stage], shared.handoffs[turn.stage]);
      if (FAMILY != MXFP4) shared.tile_ring.release(tile), tile.next();
      if (left <= TILE) break;
      shared.handoff_ring.release(turn);
    }
    finish(args, split, out, unit, shared.handoffs[turn.stage]);
    shared.handoff_ring.release(turn), turn.next();
    shared.split_ring.release(split_turn);
  }
  arrive_as_warp(&shared.splits_finished);
}

// What the consumers do while the producer finds the first split. The first warps have the requests to survey.
DEVICE void prepare(const Arguments& args, Shared& shared) {
  shared.init();
  if (threadIdx.x == 64) increment_wrapping(started(args), gridDim.x - 1);
  shared.survey.take(args);
  sync(WHOLE_BLOCK, THREADS);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) decode(const __grid_constant__ Arguments args) {
  Shared& shared = *(Shared*)dynamic_shared();
  u32 role = warpgroup();
  if (role == CONSUMERS / WARPGROUP) keep_registers<PRODUCER_REGISTERS>(), produce(args, shared), leave();
  float unit = Format::unit(args.scales), q_unit = args.q_scale ? __ldg(args.q_scale) : 1;
  prepare(args, shared);
  pin(unit), pin(q_unit);  // nothing waited for them until now
  if (role - FIRST_SCORER < SCORERS) {
    keep_registers<SCORER_REGISTERS>();
    score_tiles(args, unit * q_unit * args.softmax_scale * LOG2_E, shared);
  } else {
    keep_registers<ACCUMULATOR_REGISTERS>();
    accumulate_tiles(args, unit, shared);
  }
  if (role < MERGERS / WARPGROUP) merge(args, shared);
}
