// Block scales that lie apart from the tokens. A tile's are copied to a buffer beside it, each token's to a row of
// its own, or all in one run as they lie in memory.
//
// A mark of 0 has low bits that add nothing to a score. They are those in which the offset of the token's scales
// differs from that of its row.
#pragma once
#include "arguments.cuh"
#include "roles.cuh"

constexpr int SCALE_ROW_BYTES = (SCALE_BYTES + 2 * CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES;  // as in arguments.py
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

// A token's scales start anywhere in a chunk. Twins take their chunks in turn. Returns that start.
DEVICE u32 copy_scales(const Arguments& args, const u8* row, bool real, u8* to) {
  constexpr int CHUNKS = (CHUNK_BYTES - 1 + SCALE_BYTES + CHUNK_BYTES - 1) / CHUNK_BYTES;  // that they can touch
  u32 start = real ? u64(row) % CHUNK_BYTES : 0;
  row -= u64(row) % CHUNK_BYTES;
  UNROLL for (int first = 0; first < CHUNKS; first += TWINS) {
    u32 chunk = first + in_group() / GROUP_TOKENS;
    int left = start + SCALE_BYTES - CHUNK_BYTES * chunk;
    if (CHUNK_BYTES * (first + 1) < SCALE_BYTES || left > 0)
      copy_scale_chunk(args, to + CHUNK_BYTES * chunk, row + CHUNK_BYTES * chunk, real ? min(left, CHUNK_BYTES) : 0);
  }
  return start;
}
