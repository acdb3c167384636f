// A ring of stages in shared memory, through which warpgroups hand work on.
#pragma once
#include "sizes.cuh"

DEVICE void arrive_as_warp(u64* barrier) {
  __syncwarp();
  if (lane() == 0) barrier_arrive(barrier);
}

// A stage is published whole, and released in PARTS.
template <int STAGES, int PARTS = 1> struct Ring {
  u64 full[STAGES], empty[PARTS][STAGES];

  struct Turn {
    u32 stage = 0;
    u32 parity = 0;

    DEVICE void next() {
      if (++stage == STAGES) {
        stage = 0;
        parity ^= 1;
      }
    }
    DEVICE Turn before(u32 turns) const { return {(stage + STAGES - turns) % STAGES, parity ^ (stage < turns)}; }
  };

  // With the arrivals that fill a stage, and those that empty a part of it.
  DEVICE void init(int writers, int readers) {
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(full + stage, writers);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        barrier_init(empty[part] + stage, readers);
      }
    }
  }
  DEVICE void wait_empty(Turn turn, int part = 0) { barrier_wait(empty[part] + turn.stage, turn.parity ^ 1); }
  DEVICE void wait_full(Turn turn) { barrier_wait(full + turn.stage, turn.parity); }
  DEVICE void publish(Turn turn) { arrive_as_warp(full + turn.stage); }
  DEVICE void release(Turn turn, int part = PARTS - 1) { arrive_as_warp(empty[part] + turn.stage); }
};
