// How the workers that share a request combine their partials, with no second launch and no wait that can hang.
//
// Each writes its partial and arrives at the request's counter. Once all have, each merges a slice. A block may
// wait for that only if every block of the launch has started, since all arrive before any waits. If not, as
// when other work holds some SMs, it says so and leaves, and the last to arrive merges every slice. A slice
// is summed in the same order whoever does it.
#pragma once
#include "softmax.cuh"

constexpr u32 COUNTER_STRIDE = 8;  // a 32-byte sector each
constexpr u32 LEFT = 1 << 16;      // in a counter, above the arrivals

// It wraps to 0 as the last block starts.
DEVICE u32* started(const Arguments& args) { return args.counters; }

struct Partials {
  u32* counter;
  float *values, *lses;  // [2 * workers][ROWS][512] and [2 * workers][ROWS], base 2, from the first worker's on

  DEVICE Partials(const Arguments& args, const Split& split) {
    u32 first = args.shapes.crew.remainder(blockIdx.x) * args.shapes.workers.value + split.first_worker;
    counter = args.counters + (1 + first) * COUNTER_STRIDE;
    values = args.scratch + 2 * first * ROWS * LATENT;
    lses = args.scratch + 2 * gridDim.x * ROWS * LATENT + 2 * first * ROWS;
  }
  // A worker writes two at most: one for a request that it continues, one for a request that it starts.
  static DEVICE u32 index(u32 rank) { return 2 * rank + (rank == 0); }
};

DEVICE void store_lse(const Arguments& args, const Split& split, u32 row, float base_2) {
  const Shapes& shapes = args.shapes;
  if (args.lse) args.lse[(split.entry * shapes.q_len + split.first_query) * shapes.heads.value + split.first_row + row] = base_2 * LN_2;
}

// One thread, once the block's partial is written.
DEVICE Duty arrive(u32* counter, u32 workers, bool may_wait) {
  u32 mine = may_wait ? 1 : 1 + LEFT, all = add_synchronizing(counter, mine) + mine;
  if (all % LEFT < workers) return may_wait ? AWAIT_AND_MERGE_SLICE : NO_DUTY;
  clear(counter);
  return all >= LEFT ? MERGE_ALL : MERGE_SLICE;
}

// A cell is 4 columns of a row. A thread keeps WIDE cells of DEEP partials in flight, and where the slice is
// small, several lanes share a cell.
template <int WIDE, int DEEP> DEVICE void merge_slice(const Arguments& args, const Split& split, u32 rank) {
  constexpr u32 ROW_CELLS = LATENT / 4;
  Partials partials(args, split);
  u32 n = split.workers, cells = split.rows * ROW_CELLS, slice = (cells + n - 1) / n, end = min((rank + 1) * slice, cells);
  u32 spread = WIDE > 1 ? 0 : min(max(__clz(slice - 1) - 24, 0), 5), lanes = 1 << spread, part = thread() & (lanes - 1);
  ROLLED for (u32 base = rank * slice; base < end; base += WIDE * CONSUMERS >> spread) {
    float top[WIDE], sum[WIDE] = {};
    float4 x[WIDE] = {};
    auto cell = [&](int c) { return base + c * CONSUMERS + (thread() >> spread); };
    UNROLL for (int c = 0; c < WIDE; ++c) top[c] = NO_SHIFT;
    ROLLED for (u32 done = 0; done < n; done += DEEP * lanes) {
      float lse[WIDE][DEEP];
      float4 y[WIDE][DEEP];
      u32 first = done + part * DEEP;
      UNROLL for (int c = 0; c < WIDE; ++c) {
        const float* lses = partials.lses + 2 * first * ROWS + cell(c) / ROW_CELLS;
        const float4* values = (const float4*)partials.values + 2 * first * ROWS * ROW_CELLS + cell(c);
        UNROLL for (int i = 0; i < DEEP; ++i) {
          u32 index = i ? 2 * i : first == 0;  // Partials::index(), as a constant offset
          bool real = cell(c) < end && first + i < n;
          lse[c][i] = real ? __ldcg(lses + index * ROWS) : -INF;
          y[c][i] = real ? __ldcg(values + index * ROWS * ROW_CELLS) : float4{};
        }
      }
      UNROLL for (int c = 0; c < WIDE; ++c) {
        float old = top[c];
        UNROLL for (int i = 0; i < DEEP; ++i) top[c] = fmaxf(top[c], lse[c][i]);
        ROLLED for (u32 step = 1; step < lanes; step *= 2) top[c] = fmaxf(top[c], __shfl_xor_sync(~0u, top[c], step));
        float decay = exp2_fast(old - top[c]);
        sum[c] *= decay, x[c] = x[c] * decay;
        UNROLL for (int i = 0; i < DEEP; ++i) {
          float weight = exp2_fast(lse[c][i] - top[c]);
          sum[c] += weight, x[c] = x[c] + y[c][i] * weight;
        }
      }
    }
    UNROLL for (int c = 0; c < WIDE; ++c) {
      ROLLED for (u32 step = 1; step < lanes; step *= 2) {
        auto other = [&](float value) { return __shfl_xor_sync(~0u, value, step); };
        sum[c] += other(sum[c]), x[c] = x[c] + float4{other(x[c].x), other(x[c].y), other(x[c].z), other(x[c].w)};
      }
      if (part || cell(c) >= end) continue;
      u32 row = cell(c) / ROW_CELLS, column = cell(c) % ROW_CELLS;
      float4 result = x[c] * (sum[c] == 0 ? 0 : __fdividef(1, sum[c]));
      bool fp16 = args.shapes.out_type == FP16;
      ((uint2*)(args.out + split.offset(args.shapes, args.shapes.out, row)))[column] = {pack(fp16, result.x, result.y), pack(fp16, result.z, result.w)};
      if (column == 0) store_lse(args, split, row, top[c] + __log2f(sum[c]));
    }
  }
}

// After the block's last split.
DEVICE void merge(const Arguments& args, Shared& shared) {
  if (thread() == 0)
    ROLLED for (int i = 0; i < 2; ++i) {
      if (shared.duties[i] != AWAIT_AND_MERGE_SLICE) continue;
      const u32* counter = Partials(args, shared.unmerged[i]).counter;
      for (u32 count = 1; count && count < shared.unmerged[i].workers;) count = load_acquire(counter) % LEFT;
    }
  sync_consumers();
  MARK(0, 11);
  ROLLED for (int i = 0; i < 2; ++i) {
    if (shared.duties[i] == NO_DUTY) continue;
    const Split& split = shared.unmerged[i];
    bool all = shared.duties[i] == MERGE_ALL;
    ROLLED for (int rank = all ? 0 : split.rank; rank < (all ? split.workers : split.rank + 1); ++rank)
      if (split.workers <= 2) merge_slice<4, 2>(args, split, rank);
      else if (split.workers <= 4) merge_slice<2, 4>(args, split, rank);
      else merge_slice<1, 9>(args, split, rank);
  }
}
