// As much of CUDA C++ as the kernels use.
#pragma once
#include <math.h>

#include "machine.h"

#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define threadIdx machine::thread_index
#define blockIdx machine::block_index
#define gridDim machine::grid_size

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <class A, class B> auto min(A a, B b) { return std::min<decltype(a + b)>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<decltype(a + b)>(a, b); }
template <class T> T __ldg(const T* at) { return *at; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 8 * sizeof x; }
inline float __fdividef(float a, float b) { return a / b; }
#define __log2f(x) ((x) >= 0 ? log2f(x) : NAN)  // like a card's, a NaN carries no bits of the input
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_ru(float a, float b) { return a + b < double(a) + b ? nextafterf(a + b, INFINITY) : a + b; }

inline void __syncthreads() { machine::meet(machine::block->barriers[0], machine::block->threads.size()); }
inline void __syncwarp() { machine::exchange(0); }
template <class T> T __shfl_sync(unsigned, T x, int lane, int width = machine::LANES) {
  return machine::exchange(x)(machine::lane() / width * width + lane % width);
}
template <class T> T __shfl_xor_sync(unsigned, T x, int mask) { return machine::exchange(x)(machine::lane() ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T x, unsigned by) {
  return machine::exchange(x)(machine::lane() - (machine::lane() >= by ? by : 0));
}
template <class Combine> unsigned over_warp(unsigned x, Combine combine) {
  auto of = machine::exchange(x);
  x = of(0);
  for (int lane = 1; lane < machine::LANES; ++lane) {
    x = combine(x, of(lane));
  }
  return x;
}
inline unsigned __reduce_add_sync(unsigned, unsigned x) { return over_warp(x, std::plus<>()); }
inline unsigned __reduce_max_sync(unsigned, unsigned x) { return over_warp(x, max<unsigned, unsigned>); }
inline unsigned __ballot_sync(unsigned, bool x) { return over_warp(unsigned(x) << machine::lane(), std::plus<>()); }
