// A sink adds to a row's sum of weights, and to nothing else. It joins a request's whole result, so the tokens'
// probabilities and their own LSE keep their precision however large it is.
#pragma once
#include "cells.cuh"
#include "shared.cuh"

constexpr float LARGEST_SINK = 1e38f;  // as in contract.py

// Of one row. Scores and LSEs are in base 2.
struct Sink {
  float logit = -INF;

  Sink() = default;
  DEVICE Sink(const Arguments& args, const Split& split, u32 row) {
    if constexpr (SINKS) logit = __ldg(options_of(args).sinks + args.shapes.heads.remainder(split.first_row + row));
  }

  DEVICE float score() const { return __fmul_rn(logit > LARGEST_SINK ? LARGEST_SINK : logit, LOG2_E); }

  // The tokens' sum of weights 2^(score - shift), with this one's. It may be infinite, which makes the result 0.
  DEVICE float added_to(float sum, float shift) const { return SINKS ? sum + exp2_fast(score() - shift) : sum; }

  // What the caller gets for the tokens' own.
  DEVICE float lse(const Arguments& args, float own) const {
    if (!SINKS || options_of(args).lse_without_sinks || logit == -INF) return own;
    float top = fmaxf(own, score());
    return top + __log2f(exp2_fast(own - top) + exp2_fast(score() - top));
  }

  // Where one stretch is the whole request: by thread i of the scorer, for row i, once the sums are in the handoff.
  DEVICE void join(const Arguments& args, const Split& split, Handoff& handoff) const {
    if (!SINKS || uniform(split.parts > 1 || split.tokens > split.stretch(args.shapes))) return;
    sync(ONE_SCORER + scorer(), WARPGROUP);
    u32 row = in_warpgroup();
    if (row >= split.rows) return;
    if (args.lse) store_lse(args, split, row, lse(args, handoff.lse(row)));
    handoff.per_warp[row].x = added_to(handoff.per_warp[row].x, handoff.shifts[row]);
  }
};
