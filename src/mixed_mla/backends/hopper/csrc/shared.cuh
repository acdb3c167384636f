// A block's shared memory, and the rings through which its warpgroups hand work on.
#pragma once
#include "schedule.cuh"

using QueryPanels = Panels<ROWS>;
constexpr int TILE_BYTES = TILE * Format::CHUNKS * 16;
constexpr int SCALE_ROW_BYTES = 48;  // 18 bytes at any offset in a chunk

enum Barrier { WHOLE_BLOCK, ALL_SCORERS, ALL_PRODUCERS, ALL_ACCUMULATORS, ONE_SCORER };  // the last plus its number

DEVICE void arrive_as_warp(u64* barrier) {
  __syncwarp();
  if (lane() == 0) barrier_arrive(barrier);
}

// A stage is published whole, and released in PARTS.
template <int STAGES, int PARTS = 1> struct Ring {
  u64 full[STAGES], empty[PARTS][STAGES];

  DEVICE void init(int to_fill, int to_empty) {  // arrivals
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(full + stage, to_fill);
      UNROLL for (int part = 0; part < PARTS; ++part) barrier_init(empty[part] + stage, to_empty);
    }
  }
  struct Turn {
    u32 stage = 0, parity = 0;
    DEVICE void next() {
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    DEVICE Turn before(u32 turns) const { return {(stage + STAGES - turns) % STAGES, parity ^ (stage < turns)}; }
  };
  DEVICE void wait_empty(Turn turn, int part = 0) { barrier_wait(empty[part] + turn.stage, turn.parity ^ 1); }
  DEVICE void wait_full(Turn turn) { barrier_wait(full + turn.stage, turn.parity); }
  DEVICE void publish(Turn turn) { arrive_as_warp(full + turn.stage); }
  DEVICE void release(Turn turn, int part = PARTS - 1) { arrive_as_warp(empty[part] + turn.stage); }
};

// What a scorer makes of a tile, for the accumulators and for the scorer of the next tile.
struct alignas(128) Handoff {
  u8 p[TILE / 8][ROWS][16];                          // probabilities, as wgmma's B
  u8 widened[FAMILY == MXFP4 ? TILE * LATENT : 16];  // e5m2
  u16 ratios[4][FAMILY == FP8_BLOCK ? TILE : 2];     // fp16: a group's scale over its token's largest
  float4 per_warp[ROWS];                             // after a split's last tile, the sums of the weights
  float shifts[ROWS];                                // a weight is 2^(score - shift)
  float decays[ROWS];                                // what all sums so far must shrink by,
  int decayed;                                       // if they must
};

enum Duty { NO_DUTY, MERGE_SLICE, MERGE_ALL };

// One for each scorer and one for the accumulators, but where 16-bit tiles and their query leave no room.
constexpr int HANDOFFS = UPRIGHT ? 1 : SCORERS + 1;
// There only two tiles fit, so each run of 16 tokens is replaced as soon as it has been used.
constexpr int TILE_PARTS = UPRIGHT ? 4 : 1;
constexpr int SPLITS = 4;

template <int STAGES> struct SharedWith {
  u8 q[QueryPanels::BYTES];
  u8 tiles[STAGES][TILE_BYTES];
  Handoff handoffs[HANDOFFS];
  u8 scale_rows[STAGES][FAMILY == MXFP4 ? TILE * SCALE_ROW_BYTES : 16];
  // Added to a token's scores: 0, -inf if it is not there, NaN if its page is bad. The lowest 12 bits of a 0,
  // which add nothing, are those in which the offset of the token's scales differs from token * SCALE_ROW_BYTES.
  u32 marks[STAGES][TILE];
  float4 sums[UPRIGHT ? 1 : ROWS / 16][UPRIGHT ? 1 : WARPGROUP];  // each thread's, from scorer to scorer
  float gains[ROWS];                                              // from a raw product to a base-2 score
  Split splits[SPLITS];
  Split unmerged[2];  // a request that this block continued, and one that it started
  Duty duties[2];
  u64 duties_found, splits_finished;  // barriers that open once
  Survey survey;
  Ring<SPLITS> split_ring;
  Ring<STAGES, TILE_PARTS> tile_ring;
  Ring<HANDOFFS> handoff_ring;

  DEVICE void init() {  // by warps that seldom have requests to survey
    if (threadIdx.x == CONSUMERS - 32) split_ring.init(1, CONSUMERS / 32), unmerged[0].workers = unmerged[1].workers = 0;
    // Each producer thread arrives when its copies have landed, and each warp once more for its ordinary stores.
    // MXFP4 is done with when it has been widened.
    if (threadIdx.x == CONSUMERS - 64) tile_ring.init(WARPGROUP + 4, FAMILY == MXFP4 ? 4 : 4 * ACCUMULATORS);
    if (threadIdx.x == CONSUMERS - 96) handoff_ring.init(4, 4 * ACCUMULATORS);
    if (threadIdx.x == CONSUMERS - 128) barrier_init(&duties_found, 2), barrier_init(&splits_finished, 4 * ACCUMULATORS);
  }
};

template <int STAGES = 4> constexpr int stages_that_fit() {
  if constexpr (sizeof(SharedWith<STAGES>) <= SHARED_BYTES) return STAGES;
  else return stages_that_fit<STAGES - 1>();
}
constexpr int STAGES = stages_that_fit();
constexpr int IN_FLIGHT = 2;  // tiles: more only crowd the memory system, and make the first one land later
// A scorer skips the others' turns. That must not take it a whole ring ahead, where a parity means the opposite.
static_assert(STAGES >= 2 && STAGES >= SCORERS && HANDOFFS >= SCORERS);
using Shared = SharedWith<STAGES>;
using SplitTurn = Ring<SPLITS>::Turn;
using TileTurn = Ring<STAGES, TILE_PARTS>::Turn;
using HandoffTurn = Ring<HANDOFFS>::Turn;
