// The merge of partials. The first two warpgroups do it, after the block's last split.
#pragma once
#include "finish.cuh"

constexpr u32 MERGERS = 2 * WARPGROUP;

// A thread's part in one cell of the output: `count` partials, from `part` in steps of `lanes`.
template <int DEEP> struct Blend {
  static constexpr int SHALLOW = DEEP < 4 ? DEEP : 4;  // as far as most go
  uint4 y[DEEP] = {};
  float2 w[DEEP];

  DEVICE Blend() {
    UNROLL for (int i = 0; i < DEEP; ++i) w[i] = {-INF, 0};
  }
  template <class Step> static DEVICE void for_each(bool deep, Step step) {
    UNROLL for (int i = 0; i < SHALLOW; ++i) step(i);
    if (deep)
      UNROLL for (int i = SHALLOW; i < DEEP; ++i) step(i);
  }
  DEVICE void load(const Partials& partials, u32 cell, u32 part, u32 lanes, u32 count, bool deep) {
    const u8 *cells = (const u8*)(partials.all->cells + cell), *weights = (const u8*)&partials.all->weights[cell / 8 % 8][cell / ROW_CELLS];
    for_each(deep, [&](int i) {
      u32 offset = (i ? 2 * (part + i * lanes) : Partials::index(part)) * sizeof(Partial);
      if (i < count) w[i] = load_relaxed((const float2*)(weights + offset)), y[i] = load_relaxed((const uint4*)(cells + offset));
    });
  }
  DEVICE bool blank(bool deep) const {
    u32 top = 0;
    for_each(deep, [&](int i) {
      u32 words[6] = {y[i].x, y[i].y, y[i].z, y[i].w, __float_as_uint(w[i].x), __float_as_uint(w[i].y)};
      UNROLL for (int j = 0; j < 6; ++j) top = max(top, words[j]);
    });
    return top == BLANK;
  }

  // With the cell's other lanes. Returns the base-2 LSE.
  DEVICE float sum_up(u32 (&pairs)[4], u32 lanes, bool deep, bool fp16) const {
    float top = NO_SHIFT, sum = 0, x[8] = {};
    for_each(deep, [&](int i) { top = fmaxf(top, w[i].x); });
    ROLLED for (u32 step = 16; step * lanes >= 32; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    for_each(deep, [&](int i) {
      float weight = exp2_fast(w[i].x - top), factor = weight * w[i].y;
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

// The cells that a block merges: its own, or all.
struct Slice {
  u32 workers, size, begin, end;
  DEVICE Slice(const Split& split, u32 workers, bool all) : workers(workers) {
    u32 cells = uniform(split.rows) * ROW_CELLS;
    size = (cells + workers - 1) / workers, begin = all ? 0 : uniform(split.rank) * size, end = all ? cells : min(begin + size, cells);
  }
};

// A thread keeps WIDE cells in flight. Where there are many partials or the slice is small, lanes share a cell.
template <int WIDE, int DEEP> DEVICE void merge_slice(const Arguments& args, const Split& split, const Slice& slice, Shared& shared) {
  u32 n = slice.workers, end = slice.end;
  int to_hold = 32 - __clz((n - 1) / DEEP), to_fill = __clz(slice.size - 1) - __clz(MERGERS - 1);  // 32 * 8 is more than the SMs
  u32 spread = WIDE > 1 ? 0 : min(max(to_hold, to_fill), 5), lanes = 1 << spread, in_warp = 32 >> spread;
  u32 part = lane() >> (5 - spread), own = threadIdx.x / 32 * in_warp + (lane() & (in_warp - 1));
  u32 count = DEEP == 2 ? 2 : (n + lanes - 1 - part) >> spread;
  bool deep = n > 4 * lanes;
  Partials partials(args, split);
  ROLLED for (u32 base = slice.begin; base < end; base += WIDE * MERGERS >> spread) {
    auto cell = [&](int c) { return base + c * MERGERS + own; };
    Blend<DEEP> blends[WIDE];
    u16* places[WIDE];
    UNROLL for (int c = 0; c < WIDE; ++c) places[c] = place_of(args, split, cell(c) / ROW_CELLS, cell(c) / 32 % 2, cell(c) / 8 % 4, cell(c) % 8);
    pin(places);
    barrier_wait(&shared.splits_finished, 0);  // looking sooner would only slow this block's own stores
    ROLLED for (;; await_stores()) {
      bool blank = false;
      UNROLL for (int c = 0; c < WIDE; ++c) blends[c].load(partials, cell(c), part, lanes, cell(c) < end ? count : 0, deep);
      UNROLL for (int c = 0; c < WIDE; ++c) blank |= blends[c].blank(deep);
      if (!__ballot_sync(~0u, blank)) break;
    }
    UNROLL for (int c = 0; c < WIDE; ++c) {
      u32 pairs[4];
      float lse = blends[c].sum_up(pairs, lanes, deep, args.shapes.out_type == FP16);
      if (part || cell(c) >= end) continue;
      store_cell(places[c], pairs);
      if (args.lse && cell(c) % ROW_CELLS == 0) store_lse(args, split, cell(c) / ROW_CELLS, lse);
    }
  }
}

DEVICE void merge(const Arguments& args, Shared& shared) {
  ROLLED for (int i = 0; i < 2; ++i) {
    const Split& split = shared.unmerged[i];
    u32 workers = uniform(split.workers);
    if (!workers) continue;
    barrier_wait(&shared.duties_found, 0);
    int duty = uniform(shared.duties[i]);
    if (duty == NO_DUTY) continue;
    Slice slice(split, workers, duty == MERGE_ALL);
    if (workers == 2) merge_slice<ROWS == 64 ? 4 : 2, 2>(args, split, slice, shared);
    else merge_slice<1, 8>(args, split, slice, shared);
  }
}
