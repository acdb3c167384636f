// MLA decode in one launch. docs/kernels.md explains the design.
#include "finish.cuh"
#include "producer.cuh"
#include "query.cuh"

// Registers of a thread. Together they are what the launch bounds give the block.
constexpr int CONSUMER_REGISTERS = BLOCKS_PER_SM == 2 ? 96 : 224, PRODUCER_REGISTERS = BLOCKS_PER_SM == 2 ? 48 : 56;
constexpr bool TRADES_REGISTERS = BLOCKS_PER_SM == 2 || ROWS == 64;

DEVICE void consume(const Arguments& args, Shared& shared) {
  if (threadIdx.x == 0) increment_wrapping(started(args), gridDim.x - 1);
  float unit = Format::unit(args.scales);
  float scale = unit * (args.q_scale ? __ldg(args.q_scale) : 1) * args.softmax_scale * LOG2_E;
  TileTurn tile;
  QueryTurn query;
  ROLLED for (u32 count = 0;; ++count, query.next()) {
    shared.query_ring.wait_full(query);
    const Split& split = shared.splits[count % 4];
    if (uniform(split.workers) == 0) break;
    MARK(0, 4);
    prepare_query(args, scale, shared.q[query.stage], shared);
    MARK(0, 5);
    State state;
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) state.shifts[r] = NO_SHIFT;
    int length = uniform(max(split.tokens, 1)), seen = uniform(split.seen);
    ROLLED for (int done = 0; done < length; done += TILE, tile.next()) {
      shared.tile_ring.wait_full(tile);
      MARK(0, 6);
      Tokens tokens;
      float scores[SCORES];
      score(scores, tokens, shared.q[query.stage], shared, tile.stage);
      if (FAMILY == MXFP4) shared.tile_ring.release(tile);
      if (done + TILE >= length) shared.query_ring.release(query);
      if (seen < min(done + TILE, length)) mask_causal(scores, args.shapes, split.first_row, seen - done);
      update_softmax(state, scores, tokens, done == 0, shared);
      accumulate(state, shared.tiles[tile.stage], shared);
      if (FAMILY != MXFP4) shared.tile_ring.release(tile);
      MARK(0, 7);
    }
    MARK(0, 8);
    finish(args, split, state, unit, shared);
  }
  merge(args, shared);
  MARK(0, 12);
#ifdef TRACE
  if (threadIdx.x == 0) for (int i = 0; i < 16; ++i) ((u64*)args.counters)[8192 + blockIdx.x * 16 + i] = ((u64*)(dynamic_shared() + SHARED_BYTES - 128))[i];
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) decode(const __grid_constant__ Arguments args) {
  Shared& shared = *(Shared*)dynamic_shared();
  MARK(0, 0);
#ifdef TRACE
  if (threadIdx.x > 0 && threadIdx.x < 15) ((u64*)(dynamic_shared() + SHARED_BYTES - 128))[threadIdx.x] = 0;
  if (threadIdx.x == 15) { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); ((u64*)(dynamic_shared() + SHARED_BYTES - 128))[15] = t; }
#endif
  // The last warps are the least likely to have requests to survey.
  if (threadIdx.x == THREADS - 32) shared.tile_ring.init();
  if (threadIdx.x == THREADS - 64) {
    shared.query_ring.init();
    shared.duties[0] = shared.duties[1] = NO_DUTY;
  }
  shared.survey.take(args);
  __syncthreads();
  MARK(0, 1);
  if (uniform(threadIdx.x / 128) == CONSUMERS / 128) {
    if (TRADES_REGISTERS) give_registers<PRODUCER_REGISTERS>();
    produce(args, shared);
  } else {
    if (TRADES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(args, shared);
  }
}
