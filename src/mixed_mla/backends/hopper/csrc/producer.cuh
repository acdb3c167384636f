// The last warpgroup of a block. It follows the schedule, announces each split and copies its tiles into shared
// memory, as far ahead as the rings allow. What is not there becomes zeros, so unused memory is never read.
//
// Eight lanes copy a 128-byte line of one token; a thread has a part in tokens group(), group() + 16 and so on.
#pragma once
#include "partials.cuh"

DEVICE u32 group() { return threadIdx.x % WARPGROUP / 8; }
DEVICE u32 in_group() { return threadIdx.x % 8; }

DEVICE void prefetch_query(const Arguments& args, const Split& split) {
  const Shapes& shapes = args.shapes;
  u32 thread = afresh(threadIdx.x) % WARPGROUP;
  ROLLED for (u32 row = thread / 8; row < split.rows; row += 16) {
    prefetch(args.q + split.offset(shapes, shapes.q, row) + (shapes.q_type >= E4M3 ? 64 : 128) * (thread % 8));
    prefetch(args.q_rope + split.offset(shapes, shapes.q_rope, row));
  }
}

// Lanes j and j + 4 of a group find the place of the group's j-th token, and tell the others.
struct Finder {
  static constexpr u32 HIDDEN = 0xFF800000, BAD = 0x7FC00000;  // marks
  const u8* list;  // the request's pages or slots
  int position, end;
  Index index;  // of the token at `position`: loaded a tile before it is used

  static DEVICE u32 token() { return group() + 16 * (in_group() % 4); }

  DEVICE Finder(const Arguments& args, const Request& request, int from, int tokens)
      : position(from + token()), end(from + tokens) {
    index = request.bad ? Index{-2, -1} : Index{request.first + position};
    const IndexTensor& lists = args.shapes.indices;
    list = args.indices + request.entry * lists.outer + request.list * lists.inner + request.first * lists.step;
    if (MODE != CONTIGUOUS && !request.bad) look_up(args.shapes);
  }
  DEVICE void look_up(const Shapes& shapes) {
    u32 entry = MODE == PAGES ? shapes.page_size.quotient(position) : position;
    index.load(list + entry * shapes.indices.step, shapes.indices.wide, position < end);
  }
  // Returns the token's mark.
  DEVICE u32 find(const Shapes& shapes, u32& page, u32& in_page) const {
    int id = index.value(MODE != CONTIGUOUS && shapes.indices.wide);
    bool hidden = position >= end || (MODE == SLOTS && id == -1);
    u32 mark = hidden ? HIDDEN : u32(id) >= (MODE == PAGES ? shapes.pages : shapes.slots) ? BAD : 0;
    page = mark ? 0 : MODE == PAGES ? id : shapes.page_size.quotient(id);
    in_page = mark ? 0 : shapes.page_size.remainder(MODE == PAGES ? position : id);
    return mark;
  }
  DEVICE void next_tile(const Shapes& shapes) {
    position += TILE;
    if (MODE == CONTIGUOUS) index.low += TILE;
    else look_up(shapes);
  }
};

DEVICE void prefetch_tile(const Arguments& args, const Finder& finder) {
  constexpr int LINES = ((Format::CHUNKS - Format::ROTARY_CHUNKS) * 16 + 127) / 128;
  const Shapes& shapes = args.shapes;
  u32 page, in_page;
  if (finder.find(shapes, page, in_page)) return;
  const u8* latent = args.data + shapes.data(page, in_page);
  UNROLL for (int line = 0; line < LINES; line += 2) prefetch(latent + 128 * (line + in_group() / 4));
  if (!shapes.rope_apart) prefetch(latent + 16 * (Format::CHUNKS - 1));
}

// An asynchronous copy touches a whole chunk, however few bytes it takes. So one that the tensor ends in goes by bytes.
DEVICE void copy_scale_chunk(const Arguments& args, u8* to, const u8* from, u32 bytes) {
  if (bytes == 0 || from + 16 <= args.scales + args.shapes.scales_extent) copy16(to, from, bytes);
  else ROLLED for (u32 i = 0; i < bytes; ++i) to[i] = from[i];
}

// An MXFP4 token's 18 scales start anywhere in a chunk. Returns that start.
DEVICE u32 copy_scales(const Arguments& args, const u8* row, bool real, u8* to) {
  u32 start = real ? u64(row) % 16 : 0, chunk = in_group() / 4;
  row -= u64(row) % 16;
  copy_scale_chunk(args, to + 16 * chunk, row + 16 * chunk, real ? min(start + 18 - 16 * chunk, 16u) : 0);
  if (start == 15 && chunk == 1) copy_scale_chunk(args, to + 32, row + 32, 1);
  return start;
}

// Returns the mark of the Finder's token.
DEVICE u32 copy_tile(const Arguments& args, u32 page, u32 in_page, u32 mark, Shared& shared, TileTurn tile) {
  constexpr int LATENT_CHUNKS = Format::CHUNKS - Format::ROTARY_CHUNKS;
  constexpr int LINES = FAMILY == FP8_BLOCK ? 6 : (Format::CHUNKS + 7) / 8;  // that a token can touch
  const Shapes& shapes = args.shapes;
  // A thread's chunks are `chunk`, chunk + 8 and so on. Only the first and the last can lie outside the token,
  // and only the last in its rotary part.
  int chunk = int(in_group()) - int(Format::skew(group())), last = chunk + 8 * (LINES - 1);
  bool apart = Format::ROTARY_CHUNKS && last >= LATENT_CHUNKS;
  u8* to = shared.tiles[tile.stage] + afresh(Format::offset(group(), 0, chunk & 7));
  int line_bytes = Format::offset(0, 8, 0), run_bytes = Format::offset(16, 0, 0);
  if (chunk < 0) to -= line_bytes;
  const u8* own_latent = args.data + shapes.data(page, in_page);
  const u8* own_rotary = args.rope + shapes.rope(page, in_page);
  u64 own = u64(own_latent) | (mark != 0);  // rows are aligned, which leaves a bit to spare
  UNROLL for (int j = 0; j < 4; ++j) {
    u64 found = __shfl_sync(~0u, own, j, 8);
    int real = found & 1 ? 0 : 16;
    const u8* latent = (const u8*)(found & ~1ull) + 16 * chunk;
    const u8* tail = latent + 128 * (LINES - 1);
    if (Format::ROTARY_CHUNKS && shapes.rope_apart) {
      const u8* rotary = (const u8*)__shfl_sync(~0u, u64(own_rotary), j, 8);
      if (apart) tail = rotary + 16 * (last - LATENT_CHUNKS);
    }
    if (0 < j && j < TILE_PARTS) shared.tile_ring.wait_empty(tile, j);
    UNROLL for (int i = 0; i < LINES; ++i)
      if (i == 0 ? chunk >= 0 : i < LINES - 1 || last < Format::CHUNKS)
        copy16(to + j * run_bytes + i * line_bytes, i < LINES - 1 ? latent + 128 * i : tail, real);
  }
  if (FAMILY == MXFP4)
    mark |= copy_scales(args, args.scales + shapes.scales(page, in_page), !mark,
                        shared.scale_rows[tile.stage] + Finder::token() * SCALE_ROW_BYTES);
  return mark;
}

// MXFP4 is bound by instructions, and this takes the fewest. The first thread has the first token.
DEVICE u32 copy_run(const Arguments& args, u32 page, u32 in_page, Shared& shared, u32 stage) {
  const Shapes& shapes = args.shapes;
  const u8* scales = args.scales + shapes.scales(page, in_page);
  u32 stride = shapes.scales.slot, start = (u32(u64(scales)) - Finder::token() * stride) % 16;
  if (threadIdx.x == CONSUMERS) {
    u32 span = start + (TILE - 1) * stride + 18, whole = span & ~15;
    copy_in_bulk(shared.tiles[stage], args.data + shapes.data(page, in_page), TILE_BYTES, shared.tile_ring.full + stage);
    copy_in_bulk(shared.scale_rows[stage], scales - start, whole, shared.tile_ring.full + stage);
    if (span > whole) copy_scale_chunk(args, shared.scale_rows[stage] + whole, scales - start + whole, span - whole);
  }
  return (start + Finder::token() * stride) ^ Finder::token() * SCALE_ROW_BYTES;
}

// The first split is worked out while the consumers take the survey, and seldom has to be revised. Memory is idle
// until then, so its first tile is asked for at once.
DEVICE void produce(const Arguments& args, Shared& shared) {
  Schedule schedule(args.shapes, args.shapes.team.value);
  TileTurn tile;
  SplitTurn turn;
  ROLLED for (u32 surveyed = false;; surveyed = true) {
    Work work = schedule.advance(args);
    const Split& split = work.split;
    Finder finder(args, work.request, work.from, split.tokens);
    prefetch_query(args, split);
    if (!uniform(surveyed)) {
      prefetch_tile(args, finder);
      sync(WHOLE_BLOCK, THREADS);
      if (uniform(schedule.revise(args, shared.survey))) continue;
    }
    shared.split_ring.wait_empty(turn);
    if (threadIdx.x == THREADS - 1) {
      shared.splits[turn.stage] = split;
      if (split.workers > 1) shared.unmerged[split.rank == 0] = split;
      barrier_arrive(shared.split_ring.full + turn.stage);
    }
    if (!split.workers) break;
    turn.next();
    ROLLED for (int left = max(split.tokens, 1); left > 0; left -= TILE, tile.next()) {
      u32 page, in_page, mark = finder.find(args.shapes, page, in_page);
      finder.next_tile(args.shapes);
      if (IN_FLIGHT < STAGES) shared.tile_ring.wait_full(tile.before(IN_FLIGHT));
      shared.tile_ring.wait_empty(tile);
      bool run = FAMILY == MXFP4 && MODE != SLOTS && args.shapes.in_bulk && left >= TILE && uniform(mark) == 0;
      mark = run ? copy_run(args, page, in_page, shared, tile.stage) : copy_tile(args, page, in_page, mark, shared, tile);
      if (in_group() < 4) shared.marks[tile.stage][Finder::token()] = mark;
      if (left <= TILE && split.workers > 1) blank_partial(args, split);
      arrive_after_copies(shared.tile_ring.full + tile.stage);
      shared.tile_ring.publish(tile);  // the marks
    }
  }
  find_duties(args, shared);
  wait_for_copies();
}
