// A request's queries and tokens, as the index tensors give them.
#pragma once
#include "arguments.cuh"
#include "sizes.cuh"

constexpr u32 MAX_LENGTH = 1 << 30;
static_assert(!EXTRA || MODE == SLOTS, "only lists of slots are followed by a second cache's");

// Whatever the tensors hold, a request's ranges lie inside them.
struct Request {
  int entry, first_query, q_len;  // its place in q
  int list;                       // under Sparse, which of the entry's lists
  int first, length;              // its first slot, or the first index of its pages
  bool bad;                       // a value was out of range: it gets one token, of NaN
  int near;                       // with EXTRA, the first cache's tokens. The second's start at the next tile

  Request() = default;
  DEVICE Request(const Arguments& args, int number) {
    read(args, number);
    if constexpr (EXTRA) {
      Request far;
      far.read(source_of(args, 1), number);
      u32 both = whole_tiles(length) + far.length;
      bad |= far.bad || both > MAX_LENGTH;
      near = bad ? 1 : length;
      length = bad ? 1 : both;
    }
  }
  static DEVICE u32 whole_tiles(u32 tokens) { return (tokens + TILE - 1) / TILE * TILE; }

  DEVICE void read(const Arguments& args, int number) {
    const Shapes& shapes = args.shapes;
    entry = MODE == SLOTS ? shapes.lists.quotient(number) : number;
    list = MODE == SLOTS ? shapes.lists.remainder(number) : 0;
    first_query = list;
    bool spans = MODE == CONTIGUOUS || (MODE == PAGES && shapes.indptr.given);
    bool packed = MODE != SLOTS && shapes.q_indptr.given;

    // All loads start before any is waited for.
    Index span[2], queries[2];
    Index count = shapes.lengths.load(args.lengths, entry, list);
    UNROLL for (int i = 0; i < 2 && MODE != SLOTS; ++i) {
      span[i] = shapes.indptr.load(args.indptr, number + i);
      queries[i] = shapes.q_indptr.load(args.q_indptr, number + i);
    }
    first = span[0].value(shapes.indptr.wide);
    int end = spans ? span[1].value(shapes.indptr.wide) : shapes.list_length;
    int given = count.value(shapes.lengths.wide);
    if (packed) first_query = queries[0].value(shapes.q_indptr.wide);
    int end_query = packed ? queries[1].value(shapes.q_indptr.wide) : first_query + queries_of_each(shapes);

    q_len = 0 <= first_query && first_query <= end_query && end_query <= shapes.queries ? end_query - first_query : 0;
    bad = first < 0 || end < first || end > (MODE == CONTIGUOUS ? shapes.slots : shapes.list_length);
    u32 page = MODE == PAGES ? shapes.page_size.value : 1;
    i64 room = u64(u32(end) - u32(first)) * page;
    i64 wanted = shapes.lengths.given ? given : room;
    if (MODE == PAGES && shapes.last_page) wanted = with_last_page(room, page, given);
    bad |= u64(wanted) > u64(room) || u64(wanted) > MAX_LENGTH;
    length = bad ? 1 : wanted;
  }
  static DEVICE int queries_of_each(const Shapes& shapes) { return MODE == SLOTS ? 1 : shapes.q_len; }
  // The length, where only the tokens of the last page are given.
  static DEVICE i64 with_last_page(i64 room, u32 page, int given) {
    if (room == 0) return 0;
    return given < 0 ? -1 : room - page + given;
  }

  // Every lane gets that lane's.
  DEVICE void take_from(u32 owner) {
    auto take = [&](int& x) { x = __shfl_sync(ALL_LANES, x, owner); };
    take(entry);
    if constexpr (MODE == SLOTS) take(list);
    take(first_query);
    take(q_len);
    take(first);
    if constexpr (EXTRA) take(near);
    length = bad ? -1 : length;
    take(length);
    bad = length < 0;
    length = bad ? 1 : length;
  }
  DEVICE u32 tiles() const { return (length + TILE - 1u) / TILE; }
  DEVICE u32 rows(const Shapes& shapes) const { return q_len * shapes.heads.value; }
  // A request with no tokens takes no pass: see empties.cuh.
  DEVICE u32 passed_rows(const Shapes& shapes) const { return length ? rows(shapes) : 0; }
  DEVICE u32 passes(const Shapes& shapes, const Grid& grid) const {
    return grid.crew.quotient((passed_rows(shapes) + ROWS - 1) / ROWS + grid.crew.value - 1);
  }
};
