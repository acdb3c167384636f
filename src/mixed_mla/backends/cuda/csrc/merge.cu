// The public merge: combines results over disjoint sets of tokens. A block takes a row.
#include "base.cuh"

constexpr int AT_ONCE = 4;        // columns of a thread, whose loads are in flight together
constexpr float NO_TOP = -3e38f;  // finite, so that a row with no part subtracts no -inf from -inf

struct MergeArguments {
  const void* outs;
  const float* lses;
  void* out;
  float* lse;
  i64 parts, rows, width;
  Type type;

  // FlashMLA marks an empty part with +inf.
  DEVICE float lse_of(i64 part) const {
    float own = __ldg(lses + part * rows + blockIdx.x);
    return own == INF ? -INF : own;
  }
  DEVICE float load(i64 part, i64 column) const {
    i64 at = (part * rows + blockIdx.x) * width + column;
    return type == FP32 ? ((const float*)outs)[at] : unpack(type == FP16, ((const u16*)outs)[at], 0);
  }
  DEVICE void store(i64 column, float x) const {
    i64 at = blockIdx.x * width + column;
    if (type == FP32) {
      ((float*)out)[at] = x;
    } else {
      ((u16*)out)[at] = pack(type == FP16, x, 0);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ MergeArguments args) {
  float top = NO_TOP;
  for (i64 part = 0; part < args.parts; ++part) {
    top = fmaxf(top, args.lse_of(part));
  }
  float sum = 0;
  for (i64 part = 0; part < args.parts; ++part) {
    sum += expf(args.lse_of(part) - top);
  }
  if (threadIdx.x == 0) args.lse[blockIdx.x] = top + logf(sum);

  for (i64 base = threadIdx.x; base < args.width; base += AT_ONCE * THREADS) {
    float x[AT_ONCE] = {};
    for (i64 part = 0; part < args.parts; ++part) {
      if (args.lse_of(part) == -INF) continue;
      float weight = __fdividef(expf(args.lse_of(part) - top), sum);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        x[i] += weight * args.load(part, min(base + i * THREADS, args.width - 1));
      }
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (base + i * THREADS < args.width) args.store(base + i * THREADS, x[i]);
    }
  }
}
