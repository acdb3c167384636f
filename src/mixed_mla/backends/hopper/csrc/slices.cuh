// The merge of partials. The first two warpgroups do it, after the block's last split.
#pragma once
#include "finish.cuh"

// A thread's part in one cell of the output: up to DEEP partials, from `part` in steps of `lanes`.
template <int DEEP> struct Blend {
  static constexpr int SHALLOW = DEEP < 4 ? DEEP : 4;  // as far as most go
  const uint4* cells[DEEP];
  const float2* weights[DEEP];
  u16* place;
  uint4 y[DEEP] = {};
  float2 w[DEEP] = {};

  DEVICE void locate(const Arguments& args, const Split& split, u32 cell, u32 part, u32 lanes) {
    u32 row = cell / ROW_CELLS, eight = cell / 8 % 8;
    UNROLL for (int i = 0; i < DEEP; ++i) {
      const Partial& partial = Partials(args, split).of(min(part + i * lanes, split.workers - 1u));
      cells[i] = partial.cells + cell, weights[i] = partial.weights[eight] + row;
    }
    place = place_of(args, split, row, eight / 4, eight % 4, cell % 8);
    pin(cells), pin(weights), pin(place);
  }

  template <class Step> static DEVICE void for_each(bool deep, Step step) {
    UNROLL for (int i = 0; i < SHALLOW; ++i) step(i);
    if (deep)
      UNROLL for (int i = SHALLOW; i < DEEP; ++i) step(i);
  }
  DEVICE void load(bool deep) {
    for_each(deep, [&](int i) { w[i] = load_relaxed(weights[i]), y[i] = load_relaxed(cells[i]); });
  }
  DEVICE bool blank(bool deep) const {
    u32 top = 0;
    for_each(deep, [&](int i) {
      u32 words[6] = {y[i].x, y[i].y, y[i].z, y[i].w, __float_as_uint(w[i].x), __float_as_uint(w[i].y)};
      UNROLL for (int j = 0; j < 6; ++j) top = max(top, words[j]);
    });
    return top == BLANK;
  }

  // Of the thread's first `count` partials, and those of the cell's other lanes. Returns the base-2 LSE.
  DEVICE float sum_up(u32 (&pairs)[4], u32 count, u32 lanes, bool deep, bool fp16) const {
    float top = NO_SHIFT, sum = 0, x[8] = {};
    for_each(deep, [&](int i) { top = fmaxf(top, w[i].x); });
    ROLLED for (u32 step = 16; step * lanes >= 32; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    for_each(deep, [&](int i) {
      float weight = i < count ? exp2_fast(w[i].x - top) : 0, factor = weight * w[i].y;
      u32 four[4] = {y[i].x, y[i].y, y[i].z, y[i].w};
      sum += weight;
      UNROLL for (int j = 0; j < 8; ++j) x[j] = fmaf(unpack(true, four[j / 2], j % 2), factor, x[j]);
    });
    ROLLED for (u32 step = 16; step * lanes >= 32; step /= 2) {
      sum += __shfl_xor_sync(~0u, sum, step);
      UNROLL for (int j = 0; j < 8; ++j) x[j] += __shfl_xor_sync(~0u, x[j], step);
    }
    float gain = sum == 0 ? 0 : __fdividef(1, sum);
    UNROLL for (int m = 0; m < 4; ++m) pairs[m] = pack(fp16, x[2 * m] * gain, x[2 * m + 1] * gain);
    return top + __log2f(sum);
  }
};

// A thread keeps WIDE cells in flight. Where there are many partials or the slice is small, lanes share a cell.
// `await()` returns the block's duty. The first round works out its addresses before that.
template <int WIDE, int DEEP, class Await> DEVICE void merge_slices(const Arguments& args, const Split& split, Await await) {
  u32 n = uniform(split.workers), cells = uniform(split.rows) * ROW_CELLS, slice = (cells + n - 1) / n;
  int to_hold = 32 - __clz((n - 1) / DEEP), to_fill = __clz(slice - 1) - __clz(MERGERS - 1);  // 32 * 8 is more than the SMs
  u32 spread = WIDE > 1 ? 0 : min(max(to_hold, to_fill), 5), lanes = 1 << spread, in_warp = 32 >> spread;
  u32 part = lane() >> (5 - spread), own = threadIdx.x / 32 * in_warp + (lane() & (in_warp - 1));
  u32 base = uniform(split.rank) * slice, end = min(base + slice, cells), count = (n + lanes - 1 - part) >> spread;
  bool deep = n > 4 * lanes;
  ROLLED for (bool awaited = false; !awaited || base < end; awaited = true) {
    auto cell = [&](int c) { return base + c * MERGERS + own; };
    Blend<DEEP> blends[WIDE];
    u32 pairs[WIDE][4];
    float lses[WIDE];
    UNROLL for (int c = 0; c < WIDE; ++c) blends[c].locate(args, split, cell(c), part, lanes);
    if (!awaited) {
      Duty duty = await();
      if (duty == NO_DUTY) return;
      if (duty == MERGE_ALL) {
        base = 0, end = cells;
        continue;
      }
    }
    // A first sum is made even of blanks: it brings its instructions in while there is time.
    ROLLED for (bool first = true;; first = false, await_stores()) {
      bool blank = false;
      UNROLL for (int c = 0; c < WIDE; ++c)
        if (cell(c) < end) blends[c].load(deep);
      UNROLL for (int c = 0; c < WIDE; ++c) blank |= blends[c].blank(deep);
      blank = __ballot_sync(~0u, blank);
      if (blank && !first) continue;
      UNROLL for (int c = 0; c < WIDE; ++c)
        lses[c] = blends[c].sum_up(pairs[c], count, lanes, deep, args.shapes.out_type == FP16);
      pin(pairs), pin(lses);
      if (!blank) break;
    }
    UNROLL for (int c = 0; c < WIDE; ++c) {
      if (part || cell(c) >= end) continue;
      store_cell(blends[c].place, pairs[c]);
      if (args.lse && cell(c) % ROW_CELLS == 0) store_lse(args, split, cell(c) / ROW_CELLS, lses[c]);
    }
    base += WIDE * MERGERS >> spread;
  }
}

DEVICE void merge(const Arguments& args, Shared& shared) {
  bool told = false;
  ROLLED for (int i = 0; i < 2; ++i) {
    const Split& split = shared.unmerged[i];
    u32 workers = uniform(split.workers);
    if (!workers) continue;
    auto await = [&] {
      if (!told) sync(BEFORE_MERGE, MERGERS + WARPGROUP), told = true;
      return Duty(uniform(shared.duties[i]));
    };
    if (workers <= 2) merge_slices<ROWS == 64 ? 4 : 2, 2>(args, split, await);
    else merge_slices<1, 8>(args, split, await);
  }
}
