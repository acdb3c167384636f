// A block's warpgroups form a pipeline. The producer copies tiles. The scorers take them in turn, and make
// probabilities. The accumulators weigh the values by those, and share the columns.
#pragma once
#include "sizes.cuh"

static_assert(ROWS == 16 || ROWS == 32 || ROWS == 64, "sm90.cuh has a wgmma for each of these N");
constexpr bool FEWEST_ROWS = ROWS == 16;
constexpr bool MOST_ROWS = ROWS == 64;

// Few rows leave most of the work in decoding, which is the scorers'; many fill the accumulators' registers.
constexpr int CONSUMER_GROUPS = 3;
constexpr int SCORERS = MOST_ROWS ? 1 : 2;
constexpr int ACCUMULATORS = CONSUMER_GROUPS - SCORERS;
constexpr int CONSUMERS = CONSUMER_GROUPS * WARPGROUP;
constexpr int CONSUMER_WARPS = CONSUMER_GROUPS * WARPS;
constexpr int THREADS = CONSUMERS + WARPGROUP;

// The role that has two warpgroups comes first, and those also do the merge. The producer comes last.
constexpr int FIRST_SCORER = SCORERS > 1 ? 0 : ACCUMULATORS;
constexpr int FIRST_ACCUMULATOR = SCORERS > 1 ? SCORERS : 0;
constexpr int MERGER_GROUPS = 2;
constexpr int PRODUCER = CONSUMER_GROUPS;

// Every tile waits for a lone scorer. Where tokens share a scale, it takes a shorter way: see score_with_one_gain.
constexpr bool ONE_GAIN = MOST_ROWS && ONE_SCALE;

enum Barrier { WHOLE_BLOCK, ALL_SCORERS, ALL_PRODUCERS, ALL_ACCUMULATORS, ONE_SCORER };  // the last plus its number

DEVICE u32 warpgroup() { return uniform(threadIdx.x / WARPGROUP); }
DEVICE u32 in_warpgroup() { return threadIdx.x % WARPGROUP; }
DEVICE u32 warp() { return threadIdx.x / WARP % WARPS; }
DEVICE u32 quad() { return lane() / QUAD; }
DEVICE u32 in_quad() { return lane() % QUAD; }
DEVICE int scorer() { return SCORERS > 1 ? warpgroup() - FIRST_SCORER : 0; }

// A group of the producer's lanes copies a line of one token. It has tokens group(), group() + GROUPS and so on.
// Two of its lanes, twins, look after each of those.
constexpr int GROUP = LINE_CHUNKS;
constexpr int GROUPS = WARPGROUP / GROUP;
constexpr int GROUP_TOKENS = TILE / GROUPS;
constexpr int TWINS = 2;
static_assert(GROUP == TWINS * GROUP_TOKENS);

DEVICE u32 group() { return threadIdx.x % WARPGROUP / GROUP; }
DEVICE u32 in_group() { return threadIdx.x % GROUP; }

// Registers of a thread. The warpgroups trade those that the launch gave them.
struct Registers {
  int producer, scorer, accumulator;
};
constexpr Registers registers_for(int rows) {
  if (rows == 16) return {128, 128, 128};
  if (rows == 32) return {72, 128, 184};
  // With fewer, these accumulators spill or their wgmmas are made serial.
  if (ONE_GAIN || ELEMENT_BITS == 6) return {40, 120, 176};
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1300
  // So do MXFP4's, with these compilers.
  if (ELEMENT_BITS == 4 && LATENT == WIDEST_LATENT) return {40, 120, 176};
#endif
  if (SCALE_BYTES >= 2 * CHUNK_BYTES) return {40, 136, 168};  // the scorer keeps a quarter of each token's
  return {56, 120, 168};
}
constexpr Registers REGISTERS = registers_for(ROWS);
constexpr int SM_REGISTERS = 65536;
constexpr int REGISTERS_AT_ONCE = 8;
constexpr int LAUNCH_REGISTERS = SM_REGISTERS / THREADS / REGISTERS_AT_ONCE * REGISTERS_AT_ONCE;
static_assert(REGISTERS.producer + SCORERS * REGISTERS.scorer + ACCUMULATORS * REGISTERS.accumulator <=
                  THREADS / WARPGROUP * LAUNCH_REGISTERS,
              "a warpgroup would wait for ever for registers that no other gives");

template <int COUNT> DEVICE void keep_registers() {
  if constexpr (COUNT < LAUNCH_REGISTERS) give_registers<COUNT>();
  if constexpr (COUNT > LAUNCH_REGISTERS) take_registers<COUNT>();
}
