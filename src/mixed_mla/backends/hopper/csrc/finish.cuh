// The end of a split: the output if the request is this worker's alone, and a partial if not.
#pragma once
#include "partials.cuh"
#include "values.cuh"

// Two neighbouring columns of the thread's row r, among those of state.out[m]; in_sixteen() is the first.
DEVICE u32 in_sixteen() { return FAMILY == PLAIN ? quad() % 2 * 8 + quad() / 2 * 2 : 2 * quad(); }
DEVICE float2 neighbours(const State& state, int m, int r, float gain) {
  float first = state.out[m][r / 2 * 4 + r % 2] * gain, second = state.out[m][r / 2 * 4 + r % 2 + 2] * gain;
  if (FAMILY != PLAIN) return {first, second};
  float other = __shfl_xor_sync(~0u, quad() % 2 ? first : second, 4);
  return quad() % 2 ? float2{other, second} : float2{first, other};
}

DEVICE void finish(const Arguments& args, const Split& split, const State& state, float unit, Shared& shared) {
  bool alone = split.workers == 1;
  u32 unstarted = thread() == 0 && !alone ? load_relaxed(started(args)) : 0;
  over_tokens(state.sums, shared, [](float a, float b) { return a + b; });
  auto sum_of = [&](u32 row) {
    float4 all = shared.per_warp[row];
    return (all.x + all.y) + (all.z + all.w);
  };
  auto for_pairs = [&](auto place, auto store) {
    UNROLL for (int r = 0; r < ROWS / 4; ++r) {
      float sum = sum_of(row(r)), gain = sum == 0 ? 0 : __fdividef(unit, sum);
      auto to = place(row(r)) + in_sixteen();
      UNROLL for (int m = 0; m < 4; ++m) {
        float2 x = neighbours(state, m, r, gain);
        if (row(r) < split.rows) store(to + first_column(m), x);
      }
    }
  };
  auto for_lses = [&](auto store) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      if (thread() % 128 < 4 && own_row(r) < split.rows) store(own_row(r), state.shifts[r] + __log2f(sum_of(own_row(r))));
  };
  if (alone) {
    for_pairs([&](u32 row) { return (u16*)(args.out + split.offset(args.shapes, args.shapes.out, row)); },
              [&](u16* to, float2 x) { *(u32*)to = pack(args.shapes.out_type == FP16, x.x, x.y); });
    if (args.lse) for_lses([&](u32 row, float lse) { store_lse(args, split, row, lse); });
    return;
  }
  Partials partials(args, split);
  u32 first_row = Partials::index(split.rank) * ROWS;
  for_pairs([&](u32 row) { return partials.values + (first_row + row) * LATENT; },
            [](float* to, float2 x) { *(float2*)to = x; });
  for_lses([&](u32 row, float lse) { partials.lses[first_row + row] = lse; });
  sync_consumers();
  MARK(0, 9);
  if (thread() == 0) {
    shared.unmerged[split.rank == 0] = split;
    shared.duties[split.rank == 0] = arrive(partials.counter, split.workers, unstarted == 0);
  }
  MARK(0, 10);
}
