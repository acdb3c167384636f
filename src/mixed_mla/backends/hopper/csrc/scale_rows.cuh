// Block scales that lie apart from the tokens. A tile's are copied to a buffer beside it, each token's to a row of
// its own, or all in one run as they lie in memory.
//
// A mark of 0 has low bits that add nothing to a score. They are those in which the offset of the token's scales
// differs from that of its row.
#pragma once
#include "arguments.cuh"
#include "roles.cuh"

constexpr int SCALE_ROW_BYTES = SCALE_BYTES > CHUNK_BYTES ? 48 : 32;  // as in arguments.py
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

// A token's scales start anywhere in a chunk. Twins copy a chunk of them each. Returns that start.
DEVICE u32 copy_scales(const Arguments& args, const u8* row, bool real, u8* to) {
  constexpr int MOST_BYTES = CHUNK_BYTES + 2;
  static_assert(SCALE_BYTES <= MOST_BYTES, "one byte at most reaches a third chunk");
  u32 start = real ? u64(row) % CHUNK_BYTES : 0;
  u32 chunk = in_group() / GROUP_TOKENS;
  row -= u64(row) % CHUNK_BYTES;
  u32 left = start + SCALE_BYTES - CHUNK_BYTES * chunk;
  bool reached = SCALE_BYTES >= CHUNK_BYTES || int(left) > 0;
  copy_scale_chunk(args, to + CHUNK_BYTES * chunk, row + CHUNK_BYTES * chunk,
                   real && reached ? min(left, u32(CHUNK_BYTES)) : 0);
  if (SCALE_BYTES == MOST_BYTES && start == CHUNK_BYTES - 1 && chunk == 1) {
    copy_scale_chunk(args, to + 2 * CHUNK_BYTES, row + 2 * CHUNK_BYTES, 1);
  }
  return start;
}
