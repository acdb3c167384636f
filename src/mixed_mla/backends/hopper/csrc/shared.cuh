// A block's shared memory.
#pragma once
#include "ring.cuh"
#include "scale_rows.cuh"
#include "schedule.cuh"

constexpr int TILE_BYTES = Format::DECODES ? TILE * TOKEN_BYTES : TilePanels::BYTES;
constexpr int UNUSED_BYTES = CHUNK_BYTES;  // of an array that the format has no use for: the next stays aligned

// A float4 holds a thread's sums of so many rows.
constexpr int SUMMED_ROWS = sizeof(float4) / sizeof(float);

// What a scorer makes of a tile, for the accumulators and for the scorer of the next tile.
struct alignas(LINE_BYTES) Handoff {
  static constexpr int RATIO_ROWS = Format::RATIOS ? Format::RATIOS : 1;

  // Probabilities, as wgmma's B. For a TAIL, they follow again in bf16, without the tokens' scales.
  u8 p[(TAIL ? 2 : 1) * TILE / MATRIX][ROWS][CHUNK_BYTES];
  u8 widened[Format::WIDENS ? TILE * LATENT : UNUSED_BYTES];
  u16 ratios[RATIO_ROWS][Format::RATIOS ? TILE : UNUSED_BYTES / SHORT_BYTES];  // fp16
  float4 per_warp[ROWS];  // after a split's last tile, the sums of the weights
  float shifts[ROWS];     // a weight is 2^(score - shift)
  float decays[ROWS];     // what all sums so far must shrink by,
  int decayed;            // if they must

  DEVICE float sum(u32 row) const {
    float4 all = per_warp[row];
    return (all.x + all.y) + (all.z + all.w);
  }
  DEVICE float lse(u32 row) const { return shifts[row] + __log2f(sum(row)); }
};

// One for each scorer and one for the accumulators, but where 16-bit tiles and their query leave no room.
constexpr int HANDOFFS = UPRIGHT && WIDTH > WIDEST_LATENT ? 1 : SCORERS + 1;
// There only two tiles fit, so each step of tokens is replaced as soon as it has been used.
constexpr int TILE_PARTS = UPRIGHT ? TILE_STEPS : 1;
constexpr int SPLITS = 4;

// A worker has two partials at most: of a request that it continues, and of one that it starts.
constexpr int OWN_PARTIALS = 2;
enum Duty { NO_DUTY, MERGE_SLICE, MERGE_ALL };

// Arrivals at the barriers. Each producer thread arrives when its copies have landed, and each warp once more for
// its ordinary stores. A tile that is widened is done with after that.
constexpr int ACCUMULATOR_WARPS = ACCUMULATORS * WARPS;
constexpr int TILE_WRITERS = WARPGROUP + WARPS;
constexpr int TILE_READERS = Format::WIDENS ? WARPS : ACCUMULATOR_WARPS;

template <int STAGES> struct SharedWith {
  u8 q[QueryPanels::BYTES];
  u8 tiles[STAGES][TILE_BYTES];
  Handoff handoffs[HANDOFFS];
  u8 scale_rows[STAGES][SCALES_APART ? TILE * SCALE_ROW_BYTES : UNUSED_BYTES];
  // Added to a token's scores: 0, -inf if it is not there, NaN if its page is bad. See also scale_rows.cuh.
  u32 marks[STAGES][TILE];
  // Each thread's, from scorer to scorer.
  float4 sums[UPRIGHT ? 1 : OWN_ROWS / SUMMED_ROWS][UPRIGHT ? 1 : WARPGROUP];
  float gains[UPRIGHT ? 1 : ROWS];  // from a raw product to a base-2 score
  Split splits[SPLITS];
  Split unmerged[OWN_PARTIALS];
  Duty duties[OWN_PARTIALS];
  u64 duties_found, splits_finished;  // barriers that open once
  Survey survey;
  Ring<SPLITS> split_ring;
  Ring<STAGES, TILE_PARTS> tile_ring;
  Ring<HANDOFFS> handoff_ring;

  // By the last consumer warps, which seldom have requests to survey.
  DEVICE void init() {
    auto leads = [](int from_the_end) { return threadIdx.x == CONSUMERS - from_the_end * WARP; };
    if (leads(1)) {
      split_ring.init(1, CONSUMER_WARPS);
      unmerged[1].parts = 0;
      unmerged[0].parts = 0;
    }
    if (leads(2)) tile_ring.init(TILE_WRITERS, TILE_READERS);
    if (leads(3)) handoff_ring.init(WARPS, ACCUMULATOR_WARPS);
    if (leads(4)) {
      barrier_init(&duties_found, OWN_PARTIALS);
      barrier_init(&splits_finished, ACCUMULATOR_WARPS);
    }
  }
};

// Tiles in flight: more only crowd the memory system, and make the first one land later. Narrow ones go by bytes.
constexpr int NARROWING = WIDEST_LATENT / LATENT;
constexpr int MOST_IN_FLIGHT = Format::DECODES ? 2 * NARROWING : NARROWING > 2 ? NARROWING : 2;
constexpr int MOST_STAGES = MOST_IN_FLIGHT > 2 ? 8 : 4;
template <int STAGES = MOST_STAGES> constexpr int stages_that_fit() {
  if constexpr (sizeof(SharedWith<STAGES>) <= SHARED_BYTES) {
    return STAGES;
  } else {
    return stages_that_fit<STAGES - 1>();
  }
}
constexpr int STAGES = stages_that_fit();
constexpr int IN_FLIGHT = STAGES < MOST_IN_FLIGHT ? STAGES : MOST_IN_FLIGHT;
static_assert(IN_FLIGHT > 1, "a tile is on its way while another is used");
static_assert(STAGES >= SCORERS && HANDOFFS >= SCORERS,
              "a scorer that skips the others' turns never gets a whole ring ahead, where a parity means the opposite");

using Shared = SharedWith<STAGES>;
using SplitTurn = Ring<SPLITS>::Turn;
using TileTurn = Ring<STAGES, TILE_PARTS>::Turn;
using HandoffTurn = Ring<HANDOFFS>::Turn;
