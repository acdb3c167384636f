// The producer's copies of a tile to shared memory. What is not there becomes zeros, so unused memory is never read.
#pragma once
#include "finder.cuh"
#include "shared.cuh"

constexpr int FIRST_CHUNKS = Format::CHUNKS - Format::SEPARABLE_CHUNKS;  // of a token: those that are never apart

DEVICE void prefetch_tile(const Arguments& args, const Finder& finder) {
  constexpr int LINES = (FIRST_CHUNKS + LINE_CHUNKS - 1) / LINE_CHUNKS;
  const Shapes& shapes = args.shapes;
  u32 page, in_page;
  if (finder.find(shapes, page, in_page)) return;
  const u8* latent = args.data + shapes.data(page, in_page);
  UNROLL for (int line = 0; line < LINES; line += TWINS) {
    u32 twin = line + 1 < LINES ? in_group() / GROUP_TOKENS : 0;  // neither may ask for a line past the token
    prefetch(latent + LINE_BYTES * (line + twin));
  }
  if (!shapes.rope_apart) prefetch(latent + CHUNK_BYTES * (Format::CHUNKS - 1));
}

// Token by token. Returns the mark of the Finder's.
template <class F = Format>
DEVICE u32 copy_tile(const Arguments& args, u32 page, u32 in_page, u32 mark, Shared& shared, TileTurn tile) {
  static_assert(GROUPS % LINE_CHUNKS == 0, "a thread's tokens have the same skew");
  static_assert(TILE_PARTS == 1 || TILE_PARTS == GROUP_TOKENS, "a thread has a token in each part of a tile");
  const Shapes& shapes = args.shapes;

  // A thread's chunks are `chunk` and those whole lines later. Those at the ends can lie outside the token.
  int chunk = int(in_group()) - int(F::skew(group()));
  auto below = [&](int i, int end) { return LINE_CHUNKS * (i + 1) <= end || chunk + LINE_CHUNKS * i < end; };
  u8* to = shared.tiles[tile.stage] + afresh(F::offset(group(), 0, chunk & LINE_CHUNKS - 1));
  int to_next_line = F::offset(0, LINE_CHUNKS, 0);
  int to_next_token = F::offset(GROUPS, 0, 0);
  if (chunk < 0) to -= to_next_line;

  const u8* own_latent = args.data + shapes.data(page, in_page);
  const u8* own_rotary = args.rope + shapes.rope(page, in_page);
  u64 own = u64(own_latent) | (mark != 0);  // rows are aligned, which leaves a bit to spare
  UNROLL for (int j = 0; j < GROUP_TOKENS; ++j) {
    u64 found = __shfl_sync(ALL_LANES, own, j, GROUP);
    int real = found & 1 ? 0 : CHUNK_BYTES;
    const u8* latent = (const u8*)(found & ~1ull) + CHUNK_BYTES * chunk;
    const u8* from[F::LINES];
    UNROLL for (int i = 0; i < F::LINES; ++i) {
      from[i] = latent + LINE_BYTES * i;
    }
    if (F::SEPARABLE_CHUNKS && shapes.rope_apart) {
      const u8* rotary = (const u8*)__shfl_sync(ALL_LANES, u64(own_rotary), j, GROUP);
      UNROLL for (int i = 0; i < F::LINES; ++i) {
        if (!below(i, FIRST_CHUNKS)) from[i] = rotary + CHUNK_BYTES * (chunk + LINE_CHUNKS * i - FIRST_CHUNKS);
      }
    }
    if (0 < j && j < TILE_PARTS) shared.tile_ring.wait_empty(tile, j);
    UNROLL for (int i = 0; i < F::LINES; ++i) {
      if ((i > 0 || chunk >= 0) && below(i, F::CHUNKS))
        copy16(to + j * to_next_token + i * to_next_line, from[i], real);
    }
  }
  if constexpr (SCALES_APART) {
    mark |= copy_scales(args, args.scales + shapes.scales(page, in_page), !mark,
                        shared.scale_rows[tile.stage] + Finder::token() * SCALE_ROW_BYTES);
  }
  return mark;
}

// As one run of bytes, by the thread that has the first token. Returns the mark of the Finder's.
DEVICE u32 copy_run(const Arguments& args, u32 page, u32 in_page, Shared& shared, u32 stage) {
  const Shapes& shapes = args.shapes;
  const u8* scales = args.scales + shapes.scales(page, in_page);
  u32 stride = shapes.scales.slot;
  u32 start = (u32(u64(scales)) - Finder::token() * stride) % CHUNK_BYTES;
  if (threadIdx.x == CONSUMERS) {
    u32 span = start + (TILE - 1) * stride + SCALE_BYTES;
    u32 whole = span & ~u32(CHUNK_BYTES - 1);
    copy_in_bulk(shared.tiles[stage], args.data + shapes.data(page, in_page), TILE_BYTES,
                 shared.tile_ring.full + stage);
    copy_in_bulk(shared.scale_rows[stage], scales - start, whole, shared.tile_ring.full + stage);
    if (span > whole) copy_scale_chunk(args, shared.scale_rows[stage] + whole, scales - start + whole, span - whole);
  }
  return (start + Finder::token() * stride) ^ Finder::token() * SCALE_ROW_BYTES;
}
