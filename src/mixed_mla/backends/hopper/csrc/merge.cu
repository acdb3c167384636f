// The public merge: combines results over disjoint sets of tokens. A block takes a row.
#include "base.cuh"

constexpr int THREADS = 128;

struct MergeArguments {  // `MERGE` in codec.py
  const void* outs;
  const float* lses;
  void* out;
  float* lse;
  i64 parts, rows, width;
  Type type;
};

extern "C" __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ MergeArguments args) {
  auto lse_of = [&](i64 part) {  // FlashMLA marks an empty part with +inf
    float lse = __ldg(args.lses + part * args.rows + blockIdx.x);
    return lse == INF ? -INF : lse;
  };
  float top = -3e38f, sum = 0;
  for (i64 part = 0; part < args.parts; ++part) top = fmaxf(top, lse_of(part));
  for (i64 part = 0; part < args.parts; ++part) sum += expf(lse_of(part) - top);
  if (threadIdx.x == 0) args.lse[blockIdx.x] = top + logf(sum);

  for (i64 base = threadIdx.x; base < args.width; base += 4 * THREADS) {
    float x[4] = {};
    for (i64 part = 0; part < args.parts; ++part) {
      if (lse_of(part) == -INF) continue;
      float weight = __fdividef(expf(lse_of(part) - top), sum);
      UNROLL for (int i = 0; i < 4; ++i) {
        i64 at = (part * args.rows + blockIdx.x) * args.width + min(base + i * THREADS, args.width - 1);
        x[i] += weight * (args.type == FP32 ? ((const float*)args.outs)[at] : unpack(args.type == FP16, ((const u16*)args.outs)[at], 0));
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      i64 at = blockIdx.x * args.width + base + i * THREADS;
      if (base + i * THREADS >= args.width) break;
      if (args.type == FP32) ((float*)args.out)[at] = x[i];
      else ((u16*)args.out)[at] = pack(args.type == FP16, x[i], 0);
    }
  }
}
