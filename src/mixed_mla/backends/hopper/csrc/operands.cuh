// How wgmma finds a matrix in shared memory.
#pragma once
#include "sizes.cuh"

// A descriptor's address and strides count chunks, so adding n to it moves it n chunks on.
constexpr int CHUNK_SHIFT = 4;
static_assert(1 << CHUNK_SHIFT == CHUNK_BYTES);

DEVICE u64 descriptor(const void* start, u32 leading_bytes, u32 stride_bytes, bool swizzled) {
  constexpr u32 ADDRESS_MASK = 0x3FFFF;
  constexpr int LEADING_BIT = 16;  // of the low word
  constexpr int SWIZZLE_BIT = 30;  // of the high word
  u32 low = (shared_address(start) & ADDRESS_MASK) >> CHUNK_SHIFT | leading_bytes >> CHUNK_SHIFT << LEADING_BIT;
  return u64(stride_bytes >> CHUNK_SHIFT | u32(swizzled) << SWIZZLE_BIT) << WORD_BITS | low;
}

DEVICE u64 advance(u64 descriptor, u32 bytes) {
  return join(u32(descriptor) + (bytes >> CHUNK_SHIFT), descriptor >> WORD_BITS);
}

constexpr int PANEL_COLUMNS = LINE_BYTES / SHORT_BYTES;
constexpr int PANEL_STEPS = PANEL_COLUMNS / STEP;
constexpr int WHOLE_PANELS = WIDTH / PANEL_COLUMNS;
constexpr int PANELS = (WIDTH + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr int LATENT_PANELS = LATENT / PANEL_COLUMNS;
constexpr int STEP_BYTES = STEP * SHORT_BYTES;
constexpr int STEP_CHUNKS = STEP_BYTES / CHUNK_BYTES;
constexpr int SWIZZLE_BYTES = MATRIX * LINE_BYTES;
static_assert(LATENT % PANEL_COLUMNS == 0 && ROTARY % STEP == 0 && ROTARY <= PANEL_COLUMNS,
              "a row's latent values are whole panels, and its rotary ones whole steps of one more");

// COUNT rows of WIDTH shorts, in panels of columns. In a panel, a row is one line whose chunks are shuffled by the
// row's number. It starts on a multiple of SWIZZLE_BYTES.
template <int COUNT> struct Panels {
  static constexpr int PANEL_BYTES = COUNT * LINE_BYTES;
  static constexpr int BYTES = PANELS * PANEL_BYTES;
  static_assert(PANEL_BYTES % SWIZZLE_BYTES == 0, "each panel starts the shuffle anew");

  static DEVICE u32 offset(u32 row, u32 panel, u32 chunk) {
    return panel * PANEL_BYTES + row * LINE_BYTES + (chunk ^ row % MATRIX) * CHUNK_BYTES;
  }
  static DEVICE u32 step_offset(u32 step) { return step / PANEL_STEPS * PANEL_BYTES + step % PANEL_STEPS * STEP_BYTES; }
  static DEVICE u64 operand(const u8* start) { return descriptor(start, PANEL_BYTES, SWIZZLE_BYTES, true); }
};
using QueryPanels = Panels<ROWS>;
using TilePanels = Panels<TILE>;
