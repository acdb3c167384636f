// Who reads which tokens. The grid depends on shapes and the SM count alone; the lengths are read here.
//
// A request's rows are its queries times its heads. A block takes ROWS of them. A worker is a crew of
// neighbouring blocks, which take different rows over the same tokens at the same time, and so share one read
// from memory. A request with more rows than a crew holds takes several passes.
#pragma once
#include "formats.cuh"

constexpr u32 MAX_LENGTH = 1 << 30;

// Whatever the tensors hold, a request's ranges lie inside them.
struct Request {
  int entry, first_query, q_len;  // its place in q
  int list;                       // under Sparse, which of the entry's lists
  int first, length;              // its first slot, or the first index of its pages
  bool bad;                       // a value was out of range: it gets one token, of NaN

  Request() = default;
  DEVICE Request(const Arguments& args, int number) {
    const Shapes& shapes = args.shapes;
    entry = MODE == SLOTS ? shapes.lists.quotient(number) : number;
    first_query = list = MODE == SLOTS ? shapes.lists.remainder(number) : 0;
    bool spans = MODE == CONTIGUOUS || (MODE == PAGES && shapes.indptr.given), packed = MODE != SLOTS && shapes.q_indptr.given;
    Index span[2], queries[2], count = shapes.lengths.load(args.lengths, entry, list);
    UNROLL for (int i = 0; i < 2 && MODE != SLOTS; ++i)
      span[i] = shapes.indptr.load(args.indptr, number + i), queries[i] = shapes.q_indptr.load(args.q_indptr, number + i);
    first = span[0].value(shapes.indptr.wide);
    int end = spans ? span[1].value(shapes.indptr.wide) : shapes.list_length, given = count.value(shapes.lengths.wide);
    if (packed) first_query = queries[0].value(shapes.q_indptr.wide);
    int end_query = packed ? queries[1].value(shapes.q_indptr.wide) : first_query + (MODE == SLOTS ? 1 : shapes.q_len);

    q_len = 0 <= first_query && first_query <= end_query && end_query <= shapes.queries ? end_query - first_query : 0;
    bad = first < 0 || end < first || end > (MODE == CONTIGUOUS ? shapes.slots : shapes.list_length);
    u32 page = MODE == PAGES ? shapes.page_size.value : 1;
    i64 room = u64(u32(end) - u32(first)) * page, wanted = shapes.lengths.given ? given : room;
    if (MODE == PAGES && shapes.last_page) wanted = room == 0 ? 0 : given < 0 ? -1 : room - page + given;
    bad |= u64(wanted) > u64(room) || u64(wanted) > MAX_LENGTH;
    length = bad ? 1 : wanted;
  }
  DEVICE void share() {  // all lanes have read the same one
    first_query = uniform(first_query), q_len = uniform(q_len), first = uniform(first);
    length = uniform(bad ? -1 : length), bad = length < 0, length = bad ? 1 : length;
  }
  DEVICE u32 tiles() const { return (max(length, 1) + TILE - 1u) / TILE; }
  DEVICE u32 rows(const Shapes& shapes) const { return q_len * shapes.heads.value; }
  DEVICE u32 passes(const Shapes& shapes) const {
    return shapes.crew.quotient((rows(shapes) + ROWS - 1) / ROWS + shapes.crew.value - 1);
  }
};

// A block's share of one pass over a request.
struct alignas(16) Split {
  int entry, first_query, first_row, rows;
  int tokens;
  int seen;                  // how many of the tokens the request's first query sees; each later one sees one more
  int first_worker, workers;  // all who have a share; no workers marks the end of a block's splits
  int rank;                  // this worker's place among them

  DEVICE i64 offset(const Shapes& shapes, const RowStrides& strides, u32 row) const {
    u32 query = first_query + shapes.heads.quotient(first_row + row);
    return u32(entry) * strides.request + query * strides.query + shapes.heads.remainder(first_row + row) * strides.head;
  }
};

// Passes lie on a line, a step for each tile and OVERHEAD more for the query and the output, and every worker
// takes an equal share of the line. But a share that straddles two requests costs a second query, partial and
// merge. So when that is nearly as well balanced, the workers form `teams` of `team` instead, and a team takes
// `each` whole requests.
constexpr u32 OVERHEAD = 1;
constexpr u32 STRADDLE = FAMILY == PLAIN ? 2 : 3;  // what straddling costs, in steps
constexpr u32 TOO_MANY = 1 << 26;                  // steps: sums stop here, and single workers take whole requests

DEVICE u32 steps_of(const Shapes& shapes, const Request& request) {
  return min(u64(request.passes(shapes)) * (OVERHEAD + request.tiles()), u64(TOO_MANY));
}

// Each consumer warp sums up a run of requests.
struct Survey {
  static constexpr int WARPS = CONSUMERS / 32;
  u32 steps[WARPS], longest[WARPS];

  static DEVICE u32 run(const Shapes& shapes) { return (shapes.requests + CONSUMERS - 1u) / CONSUMERS * 32; }
  DEVICE void take(const Arguments& args) {
    u32 warp = threadIdx.x / 32, size = run(args.shapes), sum = 0, most = 0;
    ROLLED for (u32 i = warp * size + lane(); i < min((warp + 1) * size, u32(args.shapes.requests)); i += 32) {
      Request request(args, i);
      u32 own = steps_of(args.shapes, request);
      sum = min(sum + own, TOO_MANY);
      most = max(most, request.passes(args.shapes) > 1 ? TOO_MANY : own);  // a team has partials for one pass
    }
    sum = __reduce_add_sync(~0u, sum), most = __reduce_max_sync(~0u, most);
    if (lane() == 0) steps[warp] = min(sum, TOO_MANY), longest[warp] = most;
  }
};

DEVICE u32 running_sum(u32 x) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    u32 below = __shfl_up_sync(~0u, x, step);
    x += lane() >= step ? below : 0;
  }
  return x;
}

struct Work {
  Request request;
  Split split;
  int from;  // the split's first token
};

// Every producer warp works out the same one. It starts as that of teams, which needs no survey.
struct Schedule {
  u32 worker;       // in teams, numbered so that a team's are neighbours
  u32 team, share;  // workers to a team, or 0 and a worker's steps on the line
  u32 next, end;    // requests
  u32 row;          // the first of the next pass
  u32 at;           // that pass's place on the line; in teams, the team's first worker

  // In a small problem only the first ranks have work, so those go to the first blocks to start.
  DEVICE Schedule(const Shapes& shapes, u32 size) {
    u32 place = shapes.crew.quotient(blockIdx.x), number = shapes.teams.remainder(place), rank = shapes.teams.quotient(place);
    team = size, share = row = 0, at = number * team, worker = at + rank;
    next = number * shapes.each, end = rank < team ? min(next + shapes.each, u32(shapes.requests)) : 0;
  }

  static DEVICE u32 part_of(const Shapes& shapes, u32 tiles) { return shapes.team.quotient(tiles + shapes.team.value - 1); }  // in a team

  // Starts again in another way if the lengths call for it. Returns whether they did.
  DEVICE bool revise(const Arguments& args, const Survey& survey) {
    const Shapes& shapes = args.shapes;
    u32 steps = lane() < Survey::WARPS ? survey.steps[lane()] : 0, total = __reduce_add_sync(~0u, steps);
    u32 longest = __reduce_max_sync(~0u, lane() < Survey::WARPS ? survey.longest[lane()] : 0);
    share = shapes.workers.quotient(total + shapes.workers.value - 1);
    bool balanced = u64(longest) * shapes.each <= u64(share + share / 16 + STRADDLE) * shapes.team.value;
    if (total >= TOO_MANY) *this = Schedule(shapes, 1);
    else if (balanced && longest < TOO_MANY) return false;
    else join_line(args, steps, total);
    return true;
  }

  DEVICE void join_line(const Arguments& args, u32 steps, u32 total) {
    worker = args.shapes.crew.quotient(blockIdx.x);
    u32 begin = worker * share;
    team = next = row = at = 0, end = begin < total ? args.shapes.requests : 0;
    // Lane by lane, `steps` is first that of the survey's runs, then that of requests. Pass over all that end
    // before this worker begins.
    ROLLED for (u32 size = Survey::run(args.shapes); end; size = 1) {
      bool before = at + running_sum(steps) <= begin;
      u32 passed = __popc(__ballot_sync(~0u, before));
      at += __reduce_add_sync(~0u, before ? steps : 0), next += passed * size;
      if (size == 1 && passed < 32) break;
      steps = next + lane() < end ? steps_of(args.shapes, Request(args, next + lane())) : TOO_MANY;
    }
  }

  // The block's next split.
  DEVICE Work advance(const Arguments& args) {
    const Shapes& shapes = args.shapes;
    while (next < end && (team || at < (worker + 1) * share)) {
      Request request(args, next);
      request.share();
      u32 tiles = request.tiles(), rows = request.rows(shapes), first_row = row + shapes.crew.remainder(blockIdx.x) * ROWS;
      row += shapes.crew.value * ROWS;
      if (row >= rows) row = 0, ++next;
      // Worker w's tiles are those from w * size - start, for `size` of them.
      u32 size = team ? (team == 1 ? tiles : part_of(shapes, tiles)) : share, start = team ? at * size : at + OVERHEAD;
      if (!team && rows) at += OVERHEAD + tiles;
      u32 first = team ? at : start / size, last = shapes.invariant ? first : first + (start - first * size + tiles - 1) / size;
      if (worker < first || worker > last || first_row >= rows) continue;
      int before = worker * size - start, from = max(before, 0) * TILE, to = worker == last ? request.length : (before + size) * TILE;
      int seen = shapes.causal && !request.bad ? request.length - min(request.q_len - 1, int(MAX_LENGTH)) - from : MAX_LENGTH;
      Split split = {request.entry, request.first_query, int(first_row), min(int(rows - first_row), ROWS), to - from,
                     seen, int(first), int(last - first + 1), int(worker - first)};
      return {request, split, from};
    }
    return {};
  }
};
