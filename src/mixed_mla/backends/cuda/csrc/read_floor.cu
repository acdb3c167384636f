// The memory floor: reads 16-byte cells and does nothing with them. Any grid and block size cover them all.
// LOAD is the cache policy: __ldg, or __ldcs (evict first).
#include "base.cuh"

struct Buffer {
  const uint4* cells;
  i64 count;
};

constexpr int IN_FLIGHT = 4;  // loads that a thread issues before it waits for one

__device__ u32 sink;

extern "C" __global__ void __launch_bounds__(1024, 2) read_floor(const Buffer buffer) {
  const i64 span = i64(IN_FLIGHT) * blockDim.x;
  u32 bits = 0;
  for (i64 first = blockIdx.x * span + threadIdx.x; first < buffer.count; first += gridDim.x * span) {
    uint4 cells[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * blockDim.x < buffer.count) cells[i] = LOAD(buffer.cells + first + i * blockDim.x);
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      bits ^= cells[i].x ^ cells[i].y ^ cells[i].z ^ cells[i].w;
    }
  }
  if (bits == 0x9E3779B9) sink = bits;  // keeps the loads alive
}
