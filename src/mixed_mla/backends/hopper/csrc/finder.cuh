// Where a tile's tokens are in the cache.
#pragma once
#include "request.cuh"
#include "roles.cuh"

// Lanes j and j + GROUP_TOKENS of a group find the place of the group's j-th token, and tell the others.
struct Finder {
  static constexpr u32 HIDDEN = ~MAGNITUDE_BITS | INF_BITS;  // marks: -inf
  static constexpr u32 BAD = NAN_BITS;
  static constexpr int HOLE = -1;  // in a list of slots

  const u8* list;  // the request's pages or slots
  int position, end;
  Index index;  // of the token at `position`: loaded a tile before it is used

  // With EXTRA: whether the tile is of the second cache, and what is left for that one.
  u32 far = false;
  int boundary, far_end;
  const u8* far_list;

  static DEVICE u32 token() { return group() + GROUPS * (in_group() % GROUP_TOKENS); }

  DEVICE Finder(const Arguments& args, const Request& request, int from, int tokens)
      : position(from + token()), end(from + tokens) {
    index = request.bad ? Index{Index::INVALID, -1} : Index{request.first + position};
    list = list_of(args, request);
    if constexpr (EXTRA) {
      far_list = list_of(source_of(args, 1), request);
      boundary = Request::whole_tiles(request.near);
      far_end = end - boundary;
      end = min(end, request.near);
      cross();
    }
    if (MODE != CONTIGUOUS && !request.bad) look_up(source(args).shapes);
  }

  static DEVICE const u8* list_of(const Arguments& args, const Request& request) {
    const IndexTensor& lists = args.shapes.indices;
    return args.indices + request.entry * lists.outer + request.list * lists.inner + request.first * lists.step;
  }

  // What describes the tile's cache.
  DEVICE const Arguments& source(const Arguments& args) const { return source_of(args, EXTRA ? uniform(far) : 0); }

  // To the second cache, if its turn has come.
  DEVICE void cross() {
    if (far || position < boundary) return;
    far = true;
    list = far_list;
    position -= boundary;
    end = far_end;
  }

  DEVICE void look_up(const Shapes& shapes) {
    u32 entry = MODE == PAGES ? shapes.page_size.quotient(position) : position;
    index.load(list + entry * shapes.indices.step, shapes.indices.wide, position < end);
  }

  // Returns the token's mark.
  DEVICE u32 find(const Shapes& shapes, u32& page, u32& in_page) const {
    int id = index.value(MODE != CONTIGUOUS && shapes.indices.wide);
    bool hidden = position >= end || (MODE == SLOTS && id == HOLE);
    u32 mark = 0;
    if (hidden) {
      mark = HIDDEN;
    } else if (u32(id) >= (MODE == PAGES ? shapes.pages : shapes.slots)) {
      mark = BAD;
    }
    if constexpr (MODE == PAGES) {
      page = mark ? 0 : id;
      in_page = mark ? 0 : shapes.page_size.remainder(position);
    } else {
      page = mark ? 0 : shapes.page_size.quotient(id);
      in_page = mark ? 0 : shapes.page_size.remainder(id);
    }
    return mark;
  }

  DEVICE void next_tile(const Arguments& args) {
    position += TILE;
    if constexpr (EXTRA) cross();
    if constexpr (MODE == CONTIGUOUS) {
      index.low += TILE;
    } else {
      look_up(source(args).shapes);
    }
  }
};
