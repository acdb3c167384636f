// The tensor cores read 16-bit tokens from the tile as they are.
#pragma once
#include "formats/common.cuh"

template <Type TYPE> struct Plain : Common {
  static constexpr bool IN_FP16 = TYPE == FP16;
  static constexpr int LINES = PANELS;
  static_assert(TOKEN_BYTES == WIDTH * SHORT_BYTES, "a token is a short for each value");

  static DEVICE u32 offset(u32 token, u32 first, u32 low) {
    return TilePanels::offset(token, first / LINE_CHUNKS, low);
  }
  static DEVICE u32 skew(u32) { return 0; }
  static DEVICE u32 first_column(u32 warp, int strip) { return MMA_M * strip + WARP_M * warp; }
};
