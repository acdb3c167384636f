// Who reads which tokens. The grid depends on shapes and the SM count alone; the lengths are read here.
//
// A request's rows are its queries times its heads. A block takes ROWS of them. A worker is a crew of
// neighbouring blocks, which take different rows over the same tokens at the same time, and so share one read
// from memory. A request with more rows than a crew holds takes several passes.
#pragma once
#include "format.cuh"
#include "request.cuh"

// A block's share of one pass over a request.
struct alignas(CHUNK_BYTES) Split {
  int entry, first_query, first_row, rows;
  int tokens;
  int seen;                   // tokens that the first query sees, and each later one sees one more; with a mask, all do
  int first_worker, workers;  // all who have a share; no workers marks the end of a block's splits
  int rank;                   // this worker's place among them

  DEVICE i64 offset(const Shapes& shapes, const RowStrides& strides, u32 row) const {
    u32 query = first_query + shapes.heads.quotient(first_row + row);
    return u32(entry) * strides.request + query * strides.query +
           shapes.heads.remainder(first_row + row) * strides.head;
  }
};

// Passes lie on a line, a step for each tile and OVERHEAD more for the query and the output, and every worker
// takes an equal share of the line. But a share that straddles two requests costs a second query, partial and
// merge. So when that is nearly as well balanced, the workers form `teams` of `team` instead, and a team takes
// `each` whole requests.
constexpr u32 OVERHEAD = 1;
constexpr u32 STRADDLE = Format::DECODES ? 3 : 2;  // what straddling costs, in steps
constexpr u32 TOLERANCE = 16;                      // teams may also take longer than the line by one part in so many
constexpr u32 TOO_MANY = 1 << 26;                  // steps: sums stop here, and single workers take whole requests
static_assert(u64(TOO_MANY) * (WARP + 1) < u64(1) << WORD_BITS, "a warp's sum of steps fits a word");

DEVICE u32 steps_of(const Shapes& shapes, const Request& request) {
  return min(u64(request.passes(shapes)) * (OVERHEAD + request.tiles()), u64(TOO_MANY));
}

// Each consumer warp sums up a run of requests.
struct Survey {
  u32 steps[CONSUMER_WARPS], longest[CONSUMER_WARPS];
  static_assert(CONSUMER_WARPS <= WARP, "a lane reads each warp's result");

  static DEVICE u32 run(const Shapes& shapes) { return (shapes.requests + CONSUMERS - 1u) / CONSUMERS * WARP; }
  DEVICE void take(const Arguments& args) {
    u32 warp = threadIdx.x / WARP;
    u32 size = run(args.shapes);
    u32 sum = 0;
    u32 most = 0;
    ROLLED for (u32 i = warp * size + lane(); i < min((warp + 1) * size, u32(args.shapes.requests)); i += WARP) {
      Request request(args, i);
      u32 own = steps_of(args.shapes, request);
      sum = min(sum + own, TOO_MANY);
      most = max(most, request.passes(args.shapes) > 1 ? TOO_MANY : own);  // a team has partials for one pass
    }
    sum = __reduce_add_sync(ALL_LANES, sum);
    most = __reduce_max_sync(ALL_LANES, most);
    if (lane() == 0) {
      steps[warp] = min(sum, TOO_MANY);
      longest[warp] = most;
    }
  }
};

DEVICE u32 running_sum(u32 x) {
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    u32 below = __shfl_up_sync(ALL_LANES, x, step);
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
    u32 place = shapes.crew.quotient(blockIdx.x);
    u32 number = shapes.teams.remainder(place);
    u32 rank = shapes.teams.quotient(place);
    team = size;
    row = 0;
    share = 0;
    at = number * team;
    worker = at + rank;
    next = number * shapes.each;
    end = rank < team ? min(next + shapes.each, u32(shapes.requests)) : 0;
  }

  // Starts again in another way if the lengths call for it. Returns whether they did.
  DEVICE bool revise(const Arguments& args, const Survey& survey) {
    const Shapes& shapes = args.shapes;
    u32 steps = lane() < CONSUMER_WARPS ? survey.steps[lane()] : 0;
    u32 total = __reduce_add_sync(ALL_LANES, steps);
    u32 longest = __reduce_max_sync(ALL_LANES, lane() < CONSUMER_WARPS ? survey.longest[lane()] : 0);
    share = shapes.workers.quotient(total + shapes.workers.value - 1);
    bool balanced = u64(longest) * shapes.each <= u64(share + share / TOLERANCE + STRADDLE) * shapes.team.value;
    if (total >= TOO_MANY) {
      *this = Schedule(shapes, 1);
    } else if (balanced && longest < TOO_MANY) {
      return false;
    } else {
      join_line(args, steps, total);
    }
    return true;
  }

  DEVICE void join_line(const Arguments& args, u32 steps, u32 total) {
    worker = args.shapes.crew.quotient(blockIdx.x);
    u32 begin = worker * share;
    at = 0;
    row = 0;
    next = 0;
    team = 0;
    end = begin < total ? args.shapes.requests : 0;
    // Lane by lane, `steps` is first that of the survey's runs, then that of requests. Pass over all that end
    // before this worker begins.
    ROLLED for (u32 size = Survey::run(args.shapes); end; size = 1) {
      bool before = at + running_sum(steps) <= begin;
      u32 passed = __popc(__ballot_sync(ALL_LANES, before));
      at += __reduce_add_sync(ALL_LANES, before ? steps : 0);
      next += passed * size;
      if (size == 1 && passed < WARP) break;
      steps = next + lane() < end ? steps_of(args.shapes, Request(args, next + lane())) : TOO_MANY;
    }
  }

  // How many of a pass's tiles a worker of a team takes.
  DEVICE u32 part_of(const Shapes& shapes, u32 tiles) const {
    return team == 1 ? tiles : shapes.team.quotient(tiles + shapes.team.value - 1);
  }

  // The block's next split.
  DEVICE Work advance(const Arguments& args) {
    const Shapes& shapes = args.shapes;
    while (next < end && (team || at < (worker + 1) * share)) {
      Request request(args, next);
      request.share();
      u32 tiles = request.tiles();
      u32 rows = request.rows(shapes);
      u32 first_row = row + shapes.crew.remainder(blockIdx.x) * ROWS;
      row += shapes.crew.value * ROWS;
      if (row >= rows) {
        row = 0;
        ++next;
      }

      // Worker w's tiles are those from w * size - start, for `size` of them.
      u32 size = team ? part_of(shapes, tiles) : share;
      u32 start = team ? at * size : at + OVERHEAD;
      if (!team && rows) at += OVERHEAD + tiles;
      u32 first = team ? at : start / size;
      u32 last = shapes.invariant ? first : first + (start - first * size + tiles - 1) / size;
      if (worker < first || worker > last || first_row >= rows) continue;

      int before = worker * size - start;
      int from = max(before, 0) * TILE;
      int to = worker == last ? request.length : (before + size) * TILE;
      bool masked = shapes.causal && !request.bad;
      int seen = masked ? request.length - min(request.q_len - !MASKED, int(MAX_LENGTH)) - from : MAX_LENGTH;
      Split split;
      split.entry = request.entry;
      split.first_query = request.first_query;
      split.first_row = first_row;
      split.rows = min(int(rows - first_row), ROWS);
      split.tokens = to - from;
      split.seen = seen;
      split.first_worker = first;
      split.workers = last - first + 1;
      split.rank = worker - first;
      return {request, split, from};
    }
    return {};
  }
};
