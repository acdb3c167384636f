// A sink adds to a row's sum of weights, and to nothing else. It joins the sums of the request's first stretch as they
// are handed over, so the tokens' probabilities keep their precision however large it is.
#pragma once
#include "shared.cuh"

constexpr float LARGEST_SINK = 1e38f;  // as in contract.py
constexpr int DROWNED = 126;           // a sum of 2 to this power stands for a sink that leaves the tokens no weight

// Thread i of a scorer has that of row i.
struct Sink {
  float logit = -INF;

  DEVICE Sink(const Arguments& args, const Split& split, bool first_stretch) {
    if (SINKS && first_stretch && split.rank == 0 && in_warpgroup() < ROWS) {
      logit = __ldg(options_of(args).sinks + args.shapes.heads.remainder(split.first_row + in_warpgroup()));
    }
  }

  // Once the scorer has left the sums and the shifts there.
  DEVICE void join(Handoff& handoff) const {
    if constexpr (!SINKS) return;
    sync(ONE_SCORER + scorer(), WARPGROUP);
    if (logit == -INF) return;
    u32 row = in_warpgroup();
    float score = (logit > LARGEST_SINK ? LARGEST_SINK : logit) * LOG2_E;
    float above = score - handoff.shifts[row];
    if (above > DROWNED) {
      handoff.shifts[row] = score - DROWNED;
      handoff.per_warp[row] = handoff.per_warp[row] * 0;  // a NaN stays
      handoff.per_warp[row].x += power_of_two(DROWNED);
    } else {
      handoff.per_warp[row].x += exp2_fast(above);
    }
  }
};
