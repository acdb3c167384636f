// The merge of partials. The first warpgroups do it, after the block's last split.
#pragma once
#include "partials.cuh"
#include "sinks.cuh"
#include "softmax.cuh"

constexpr u32 MERGERS = MERGER_GROUPS * WARPGROUP;

// Partials that a thread takes of a cell.
constexpr int USUAL_DEPTH = 4;  // as far as most go
constexpr int FULL_DEPTH = 8;   // times a warp's lanes, that is more than the SMs
// Cells that a thread keeps in flight where there are only two partials.
constexpr int WIDTH_FOR_TWO = MOST_ROWS ? 4 : 2;

// A thread's part in one cell of the output: `count` partials, from `part` in steps of `lanes`.
template <int DEEP> struct Blend {
  static constexpr int SHALLOW = DEEP < USUAL_DEPTH ? DEEP : USUAL_DEPTH;

  StoredCell y[DEEP] = {};
  float2 w[DEEP];

  DEVICE Blend() {
    UNROLL for (int i = 0; i < DEEP; ++i) {
      w[i] = {-INF, 0};
    }
  }

  template <class Step> static DEVICE void for_each(bool deep, Step step) {
    UNROLL for (int i = 0; i < SHALLOW; ++i) {
      step(i);
    }
    if (deep) {
      UNROLL for (int i = SHALLOW; i < DEEP; ++i) {
        step(i);
      }
    }
  }

  DEVICE void load(const Partials& partials, u32 cell, u32 part, u32 lanes, u32 count, bool deep) {
    const u8* cells = (const u8*)(partials.all->cells + cell);
    const u8* weights = (const u8*)&partials.all->weights[cell / SET_CELLS % ROW_SETS][cell / ROW_CELLS];
    for_each(deep, [&](int i) {
      u32 offset = (i ? OWN_PARTIALS * (part + i * lanes) : Partials::index(part)) * sizeof(Partial);
      if (i < count) {
        w[i] = load_relaxed((const float2*)(weights + offset));
        y[i] = load_relaxed((const StoredCell*)(cells + offset));
      }
    });
  }

  DEVICE bool blank(bool deep) const {
    u32 top = 0;
    for_each(deep, [&](int i) {
      UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
        top = max(top, pair_of(y[i], m));
      }
      top = max(max(top, __float_as_uint(w[i].x)), __float_as_uint(w[i].y));
    });
    return top == BLANK;
  }

  // With the cell's other lanes. Returns the tokens' base-2 LSE.
  DEVICE float sum_up(Cell& pairs, u32 lanes, bool deep, bool fp16, Sink sink) const {
    float top = NO_SHIFT;
    float sum = 0;
    float x[CELL_COLUMNS] = {};
    for_each(deep, [&](int i) { top = fmaxf(top, w[i].x); });
    ROLLED for (u32 step = WARP / 2; step * lanes >= WARP; step /= 2) {
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
    }
    for_each(deep, [&](int i) {
      float weight = exp2_fast(w[i].x - top);
      float factor = weight * w[i].y;
      sum += weight;
      UNROLL for (int j = 0; j < CELL_COLUMNS; ++j) {
        x[j] = fmaf(unpack(true, pair_of(y[i], j / 2), j % 2), factor, x[j]);
      }
    });
    ROLLED for (u32 step = WARP / 2; step * lanes >= WARP; step /= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, step);
      UNROLL for (int j = 0; j < CELL_COLUMNS; ++j) {
        x[j] += __shfl_xor_sync(ALL_LANES, x[j], step);
      }
    }
    float gain = sum == 0 ? 0 : __fdividef(1, sink.added_to(sum, top));
    UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
      pairs[m] = pack(fp16, x[2 * m] * gain, x[2 * m + 1] * gain);
    }
    return top + __log2f(sum);
  }
};

// The cells that a block merges: its own, or all.
struct Slice {
  u32 workers, size, begin, end;

  DEVICE Slice(const Split& split, u32 workers, bool all) : workers(workers) {
    u32 cells = uniform(split.rows) * ROW_CELLS;
    size = (cells + workers - 1) / workers;
    begin = all ? 0 : uniform(split.rank) * size;
    end = all ? cells : min(begin + size, cells);
  }
};

// A thread keeps WIDE cells in flight. Where there are many partials or the slice is small, 2^spread lanes share a
// cell: enough to hold the partials, and to give every thread work.
template <int WIDE, int DEEP>
DEVICE void merge_slice(const Arguments& args, const Split& split, const Slice& slice, Shared& shared) {
  constexpr int WHOLE_WARP = 5;
  static_assert(1 << WHOLE_WARP == WARP);
  u32 n = slice.workers;
  u32 end = slice.end;
  int to_hold = WORD_BITS - __clz((n - 1) / DEEP);
  int to_fill = __clz(slice.size - 1) - __clz(MERGERS - 1);
  u32 spread = WIDE > 1 ? 0 : min(max(to_hold, to_fill), WHOLE_WARP);
  u32 lanes = 1 << spread;
  u32 in_warp = WARP >> spread;
  u32 part = lane() >> (WHOLE_WARP - spread);
  u32 own = threadIdx.x / WARP * in_warp + (lane() & (in_warp - 1));
  u32 count = WIDE > 1 ? DEEP : (n + lanes - 1 - part) >> spread;
  bool deep = n > USUAL_DEPTH * lanes;
  Partials partials(args, split);

  ROLLED for (u32 base = slice.begin; base < end; base += WIDE * MERGERS >> spread) {
    auto cell = [&](int c) { return base + c * MERGERS + own; };
    Blend<DEEP> blends[WIDE];
    u16* places[WIDE];
    Sink sinks[WIDE];
    UNROLL for (int c = 0; c < WIDE; ++c) {
      places[c] = place_of(args, split, cell(c));
      sinks[c] = Sink(args, split, cell(c) / ROW_CELLS);
    }
    pin(places);
    barrier_wait(&shared.splits_finished, 0);  // looking sooner would only slow this block's own stores
    ROLLED for (;; await_stores()) {
      bool blank = false;
      UNROLL for (int c = 0; c < WIDE; ++c) {
        blends[c].load(partials, cell(c), part, lanes, cell(c) < end ? count : 0, deep);
      }
      UNROLL for (int c = 0; c < WIDE; ++c) {
        blank |= blends[c].blank(deep);
      }
      if (!__ballot_sync(ALL_LANES, blank)) break;
    }
    UNROLL for (int c = 0; c < WIDE; ++c) {
      Cell pairs;
      float lse = blends[c].sum_up(pairs, lanes, deep, args.shapes.out_type == FP16, sinks[c]);
      if (part || cell(c) >= end) continue;
      store_cell(places[c], pairs);
      if (args.lse && cell(c) % ROW_CELLS == 0) store_lse(args, split, cell(c) / ROW_CELLS, sinks[c].lse(args, lse));
    }
  }
}

DEVICE void merge(const Arguments& args, Shared& shared) {
  ROLLED for (int i = 0; i < OWN_PARTIALS; ++i) {
    const Split& split = shared.unmerged[i];
    u32 workers = uniform(split.parts);
    if (!workers) continue;
    barrier_wait(&shared.duties_found, 0);
    int duty = uniform(shared.duties[i]);
    if (duty == NO_DUTY) continue;
    Slice slice(split, workers, duty == MERGE_ALL);
    if (workers == 2) {
      merge_slice<WIDTH_FOR_TWO, 2>(args, split, slice, shared);
    } else {
      merge_slice<1, FULL_DEPTH>(args, split, slice, shared);
    }
  }
}
