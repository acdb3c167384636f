// A block's shared memory, and the rings through which its producers hand work to its consumers.
#pragma once
#include "schedule.cuh"

using QueryPanels = Panels<ROWS>;
constexpr int TILE_BYTES = TILE * Format::CHUNKS * 16;
constexpr int SCALE_ROW_BYTES = 48;  // 18 bytes at any offset in a chunk

// With two, the next split's query loads while this one's is in use.
constexpr int QUERIES = ROWS == 16 && BLOCKS_PER_SM == 1 ? 2 : 1;
// The warpgroups divide a tile's scores by columns, and exchange their sums. Where the tiles and the query
// leave no room for that, they divide them by rows.
constexpr bool SCORES_BY_ROWS = FAMILY == PLAIN && ROWS == 64;

template <int STAGES> struct Ring {
  u64 full[STAGES], empty[STAGES];

  DEVICE void init() {
    UNROLL for (int stage = 0; stage < STAGES; ++stage)
      barrier_init(full + stage, PRODUCERS + PRODUCERS / 32), barrier_init(empty + stage, CONSUMERS / 32);
  }
  struct Turn {
    u32 stage = 0, parity = 0;
    DEVICE void next() {
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  };
  DEVICE void wait_empty(Turn turn) { barrier_wait(empty + turn.stage, turn.parity ^ 1); }
  DEVICE void wait_full(Turn turn) { barrier_wait(full + turn.stage, turn.parity); }
  // Each producer arrives when its copies have landed, and each warp once more for its ordinary stores.
  DEVICE void fill(Turn turn) {
    arrive_after_copies(full + turn.stage);
    __syncwarp();
    if (lane() == 0) barrier_arrive(full + turn.stage);
  }
  DEVICE void release(Turn turn) {
    __syncwarp();
    if (lane() == 0) barrier_arrive(empty + turn.stage);
  }
};

enum Duty { NO_DUTY, AWAIT_AND_MERGE_SLICE, MERGE_SLICE, MERGE_ALL };

template <int STAGES> struct SharedWith {
  u8 q[QUERIES][QueryPanels::BYTES];
  u8 tiles[STAGES][TILE_BYTES];
  u8 p[TILE / 8][ROWS][16];                          // probabilities, as wgmma's B
  u8 widened[FAMILY == MXFP4 ? TILE * LATENT : 16];  // e5m2
  u8 scale_rows[STAGES][FAMILY == MXFP4 ? TILE * SCALE_ROW_BYTES : 16];
  u16 ratios[4][FAMILY == FP8_BLOCK ? TILE : 2];  // fp16: a group's scale over its token's largest
  float4 exchanged[ROWS / 16][SCORES_BY_ROWS ? 1 : CONSUMERS];
  // Added to a token's scores: 0, -inf if it is not there, NaN if its page is bad. The lowest 4 bits of a 0,
  // which add nothing, say where in its first chunk the token's row of scales starts.
  u32 marks[STAGES][TILE];
  float4 per_warp[ROWS];
  float gains[ROWS];  // from a raw product to a base-2 score
  float per_row[ROWS];
  Split splits[4];    // a ring beside q's, but longer: a split outlives its query
  Split unmerged[2];  // a request that this block continued, and one that it started
  Duty duties[2];
  Survey survey;
  Ring<STAGES> tile_ring;
  Ring<QUERIES> query_ring;
};

// As many tiles in flight as fit.
#ifndef MAX_STAGES
#define MAX_STAGES 6
#endif
template <int STAGES = MAX_STAGES> constexpr int stages_that_fit() {
  if constexpr (sizeof(SharedWith<STAGES>) <= SHARED_BYTES) return STAGES;
  else return stages_that_fit<STAGES - 1>();
}
constexpr int STAGES = stages_that_fit();
static_assert(STAGES >= 2);
using Shared = SharedWith<STAGES>;
using TileTurn = Ring<STAGES>::Turn;
using QueryTurn = Ring<QUERIES>::Turn;
