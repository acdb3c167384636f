// How the workers that share a request combine their partials, with no second launch and no wait that can hang.
//
// Each writes its partial and arrives at the request's counter. Once all have, each merges a slice. A block may
// wait for that only if every block of the launch has started, since all arrive before any waits. If not, as
// when other work holds some SMs, it says so and leaves, and the last to arrive merges every slice. A slice
// is summed in the same order whoever does it.
#pragma once
#include "softmax.cuh"
#include "values.cuh"

constexpr u32 COUNTER_STRIDE = 8;  // a 32-byte sector each
constexpr u32 LEFT = 1 << 16;      // in a counter, above the arrivals
constexpr u32 MERGERS = 2 * WARPGROUP;

// It wraps to 0 as the last block starts.
DEVICE u32* started(const Arguments& args) { return args.counters; }

// A cell is what a thread has of one row on one side: 4 pairs of columns. Eight are a warp's, and share a unit.
constexpr u32 ROW_CELLS = LATENT / 8;
struct Partial {
  uint4 cells[ROWS * ROW_CELLS];         // fp16
  float2 weights[ROW_CELLS / 8][ROWS];  // the row's base-2 LSE, and the cells' unit
};

struct Partials {
  u32* counter;
  Partial* all;  // two for each worker, from the split's first on

  DEVICE Partials(const Arguments& args, const Split& split) {
    u32 first = args.shapes.crew.remainder(blockIdx.x) * args.shapes.workers.value + split.first_worker;
    counter = args.counters + (1 + first) * COUNTER_STRIDE;
    all = (Partial*)args.partials + 2 * first;
  }
  // A worker writes two at most: one for a request that it continues, one for a request that it starts.
  static DEVICE u32 index(u32 rank) { return 2 * rank + (rank == 0); }
};

// Where a cell's first pair belongs in a row of the output. 16-bit formats trade columns to make neighbours.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 row, u32 side, u32 warp, u32 quad) {
  u32 in_sixteen = FAMILY == PLAIN ? quad % 2 * 8 + quad / 2 * 2 : 2 * quad;
  return (u16*)(args.out + split.offset(args.shapes, args.shapes.out, row)) + first_column(side, warp, 0) + in_sixteen;
}
DEVICE void store_cell(u16* place, const u32 (&pairs)[4]) {
  UNROLL for (int m = 0; m < 4; ++m) *(u32*)(place + first_column(0, 0, m)) = pairs[m];
}
DEVICE void store_lse(const Arguments& args, const Split& split, u32 row, float base_2) {
  const Shapes& shapes = args.shapes;
  args.lse[(split.entry * shapes.q_len + split.first_query) * shapes.heads.value + split.first_row + row] = base_2 * LN_2;
}

// One thread, once the block's partial is written.
DEVICE Duty arrive(u32* counter, u32 workers, bool may_wait) {
  u32 mine = may_wait ? 1 : 1 + LEFT, all = add_synchronizing(counter, mine) + mine;
  if (all % LEFT < workers) return may_wait ? AWAIT_AND_MERGE_SLICE : NO_DUTY;
  clear(counter);
  return all >= LEFT ? MERGE_ALL : MERGE_SLICE;
}

// A running weighted sum of one cell of several partials.
struct Blend {
  float top = NO_SHIFT, sum = 0, x[8] = {};

  // `lanes` neighbours share the cell, and keep the same top.
  template <int DEEP> DEVICE void add(const uint4 (&cells)[DEEP], const float2 (&weights)[DEEP], u32 count, u32 lanes) {
    float old = top;
    UNROLL for (int i = 0; i < DEEP; ++i) top = fmaxf(top, weights[i].x);
    ROLLED for (u32 step = 1; step < lanes; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    float decay = exp2_fast(old - top);
    sum *= decay;
    UNROLL for (int j = 0; j < 8; ++j) x[j] *= decay;
    UNROLL for (int i = 0; i < DEEP; ++i) {
      if (i == DEEP / 2 && DEEP > 4 && count <= i) break;
      float weight = exp2_fast(weights[i].x - top), factor = weight * weights[i].y;
      u32 pairs[4] = {cells[i].x, cells[i].y, cells[i].z, cells[i].w};
      sum += weight;
      UNROLL for (int j = 0; j < 8; ++j) x[j] = fmaf(unpack(true, pairs[j / 2], j % 2), factor, x[j]);
    }
  }
  DEVICE void gather(u32 lanes) {
    ROLLED for (u32 step = 1; step < lanes; step *= 2) {
      sum += __shfl_xor_sync(~0u, sum, step);
      UNROLL for (int j = 0; j < 8; ++j) x[j] += __shfl_xor_sync(~0u, x[j], step);
    }
  }
  DEVICE void store(u16* place, bool fp16) const {
    float gain = sum == 0 ? 0 : __fdividef(1, sum);
    u32 pairs[4];
    UNROLL for (int m = 0; m < 4; ++m) pairs[m] = pack(fp16, x[2 * m] * gain, x[2 * m + 1] * gain);
    store_cell(place, pairs);
  }
};

// A thread keeps WIDE cells of DEEP partials in flight, and where the slice is small, several lanes share a cell.
// The first addresses are ready before `await()`, which returns the block's duty.
template <int WIDE, int DEEP, class Await> DEVICE void merge_slices(const Arguments& args, const Split& split, Await await) {
  const Partial* all = Partials(args, split).all;
  u32 n = split.workers, cells = split.rows * ROW_CELLS, slice = (cells + n - 1) / n;
  u32 spread = WIDE > 1 ? 0 : min(max(__clz(slice - 1) - 24, 0), 5), lanes = 1 << spread, part = threadIdx.x & (lanes - 1);
  u32 base = split.rank * slice, end = min(base + slice, cells);
  ROLLED for (bool awaited = false; !awaited || base < end;) {
    auto cell = [&](int c) { return base + c * MERGERS + (threadIdx.x >> spread); };
    const uint4* values[WIDE];
    const float2* weights[WIDE];
    u16* places[WIDE];
    UNROLL for (int c = 0; c < WIDE; ++c) {
      u32 row = cell(c) / ROW_CELLS, eight = cell(c) / 8 % 8;
      values[c] = all[2 * part].cells + cell(c), weights[c] = all[2 * part].weights[eight] + row;
      places[c] = place_of(args, split, row, eight / 4, eight % 4, cell(c) % 8);
    }
    pin(values), pin(weights), pin(places);
    if (!awaited) {
      Duty duty = await();
      awaited = true;
      if (duty == NO_DUTY) return;
      if (duty == MERGE_ALL) {
        base = 0, end = cells;
        continue;
      }
    }
    Blend blends[WIDE];
    ROLLED for (u32 done = 0; done < (WIDE > 1 ? 1 : n); done += DEEP * lanes) {
      uint4 y[WIDE][DEEP];
      float2 w[WIDE][DEEP];
      UNROLL for (int c = 0; c < WIDE; ++c)
        UNROLL for (int i = 0; i < DEEP; ++i) {
          u32 later = done + i * lanes, offset = (2 * later + (i == 0 && later + part == 0)) * sizeof(Partial);  // Partials::index()
          bool real = cell(c) < end && later + part < n;
          w[c][i] = real ? __ldcg((const float2*)((const u8*)weights[c] + offset)) : float2{-INF, 0};
          y[c][i] = real ? __ldcg((const uint4*)((const u8*)values[c] + offset)) : uint4{};
        }
      UNROLL for (int c = 0; c < WIDE; ++c) blends[c].add(y[c], w[c], (n - done + lanes - 1) >> spread, lanes);
    }
    UNROLL for (int c = 0; c < WIDE; ++c) {
      blends[c].gather(lanes);
      if (part || cell(c) >= end) continue;
      blends[c].store(places[c], args.shapes.out_type == FP16);
      if (args.lse && cell(c) % ROW_CELLS == 0) store_lse(args, split, cell(c) / ROW_CELLS, blends[c].top + __log2f(blends[c].sum));
    }
    base += WIDE * MERGERS >> spread;
  }
}

// After the block's last split. The first accumulator thread waits for the other workers.
template <bool ACCUMULATOR> DEVICE void merge(const Arguments& args, Shared& shared) {
  ROLLED for (int i = 0; i < 2; ++i) {
    const Split& split = shared.unmerged[i];
    u32 workers = uniform(split.workers);
    if (!workers) continue;
    auto await = [&] {
      if (ACCUMULATOR && threadIdx.x == FIRST_ACCUMULATOR * WARPGROUP && shared.duties[i] == AWAIT_AND_MERGE_SLICE) {
        const u32* counter = Partials(args, split).counter;
        for (u32 count = 1; count && count < workers;) count = load_acquire(counter) % LEFT;
      }
      sync(BEFORE_MERGE, SCORERS > 1 ? MERGERS + ACCUMULATORS * WARPGROUP : MERGERS);
      MARK(12, threadIdx.x == 0);
      return Duty(uniform(shared.duties[i]));
    };
    if (ACCUMULATOR && SCORERS > 1) await();
    else if (workers <= 2) merge_slices<ROWS == 16 ? 2 : 4, 2>(args, split, await);
    else if (workers <= 4) merge_slices<2, 4>(args, split, await);
    else merge_slices<1, 8>(args, split, await);
  }
}
