// Where a pass is cut among workers.
#pragma once
#include "split.cuh"

// Workers take `size` steps each. A pass's tiles start at step `start`, which is worker `first`'s.
struct Span {
  u32 start, tiles, size, first;

  DEVICE u32 owner(u32 tile) const { return first + (start - first * size + tile) / size; }
  DEVICE int tiles_before(u32 worker) const { return worker * size - start; }
};

// A worker's tiles. It has none unless `from` is below `to`, which may lie past the end.
struct Cut {
  int from, to;
};

DEVICE Cut cut_anywhere(const Span& span, u32 worker, Split& split) {
  u32 last = span.owner(span.tiles - 1);
  if (worker < span.first || worker > last) return {};
  int before = span.tiles_before(worker);
  split.parts = last - span.first + 1;
  split.rank = worker - span.first;
  return {max(before, 0), before + int(span.size)};
}

// With INVARIANT, a request's length alone cuts it into pieces. Each is a stretch, and they are joined in order, so
// the bits are the same whoever takes which.
constexpr u32 SHORTEST_PIECE = 64;  // tiles
constexpr u32 USUAL_PIECES = 32;    // there are more only if they would be longer than a stretch may be

// Where several workers have pieces of a pass, all their partials wait in a pool. That has a place for each grain of
// the line, and one for each worker, since a pass's last piece may be short. So a pass whose pieces are shorter than a
// grain stays with one worker.
constexpr u32 GRAINS = 8;  // of a worker's steps
constexpr u32 POOLED = GRAINS + 1;

DEVICE u32 divide_up(u32 x, u32 by) { return (x + by - 1) / by; }

DEVICE Cut cut_at_pieces(const Shapes& shapes, const Span& span, u32 worker, Split& split) {
  u32 piece = min(max(divide_up(span.tiles, USUAL_PIECES), SHORTEST_PIECE), u32(shapes.stretch) / TILE);
  u32 pieces = divide_up(span.tiles, piece);
  u32 grain = divide_up(span.size, GRAINS);
  u32 last = piece < grain ? span.first : span.owner((pieces - 1) * piece);
  if (worker < span.first || worker > last) return {};
  split.piece = piece * TILE;
  split.parts = 1;
  if (last == span.first) return {0, int(span.tiles)};
  int before = span.tiles_before(worker);
  split.parts = pieces;
  split.rank = divide_up(max(before, 0), piece);
  split.first_piece = POOLED * (split.leader - span.first) + span.start / grain + span.first;
  return {int(split.rank * piece), int(divide_up(before + span.size, piece) * piece)};
}
