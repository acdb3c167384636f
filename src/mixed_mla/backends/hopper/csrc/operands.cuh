// How wgmma finds a matrix in shared memory. A chunk is 16 bytes, and a step is one wgmma's 16 values of k.
#pragma once
#include "arguments.cuh"

// Addresses count chunks, so adding n to a descriptor moves it n chunks on.
DEVICE u64 descriptor(const void* start, u32 leading_bytes, u32 stride_bytes, bool swizzled) {
  u32 low = (shared_address(start) & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16;
  return u64(stride_bytes >> 4 | u32(swizzled) << 30) << 32 | low;
}
DEVICE u64 advance(u64 descriptor, u32 bytes) { return join(u32(descriptor) + (bytes >> 4), descriptor >> 32); }

// COUNT rows of 576 16-bit values, as 9 panels of 64 columns. In a panel, a row is one 128-byte line whose
// chunks are shuffled by the row's number. It starts on a multiple of 1,024 bytes.
template <int COUNT> struct Panels {
  static constexpr int PANEL_BYTES = COUNT * 128, BYTES = 9 * PANEL_BYTES;
  static DEVICE u32 offset(u32 row, u32 panel, u32 chunk) { return panel * PANEL_BYTES + row * 128 + (chunk ^ row % 8) * 16; }
  static DEVICE u32 step_offset(u32 step) { return step / 4 * PANEL_BYTES + step % 4 * 32; }
  static DEVICE u64 operand(const u8* start) { return descriptor(start, PANEL_BYTES, 1024, true); }
};
