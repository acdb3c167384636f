// Block scales that lie apart from the tokens. A tile's are copied to a buffer beside it, each token's to a row of
// its own, or all in one run as they lie in memory.
//
// A mark of 0 has low bits that add nothing to a score. They are those in which the offset of the token's scales
// differs from that of its row.
#pragma once
#include "arguments.cuh"
#include "sizes.cuh"

constexpr int SCALE_ROW_BYTES = 48;  // as in arguments.py
constexpr int SCALE_OFFSETS = 4096;
static_assert(!SCALES_APART || CHUNK_BYTES - 1 + SCALE_BYTES <= SCALE_ROW_BYTES,
              "a row holds a token's scales at any offset in a chunk");
static_assert(TILE * SCALE_ROW_BYTES <= SCALE_OFFSETS, "a mark has the bits of any offset");

DEVICE const u8* scale_row(const u8* rows, u32 token, u32 mark) {
  return rows + (token * SCALE_ROW_BYTES ^ mark % SCALE_OFFSETS);
}

// An asynchronous copy touches a whole chunk, however few bytes it takes. So one that the tensor ends in goes by bytes.
DEVICE void copy_scale_chunk(const Arguments& args, u8* to, const u8* from, u32 bytes) {
  if (bytes == 0 || from + CHUNK_BYTES <= args.scales + args.shapes.scales_extent) {
    copy16(to, from, bytes);
  } else {
    ROLLED for (u32 i = 0; i < bytes; ++i) {
      to[i] = from[i];
    }
  }
}
