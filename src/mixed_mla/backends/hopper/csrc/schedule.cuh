// Who reads which tokens. The grid depends on shapes and the SM count alone; the lengths are read here.
//
// A request's rows are its queries times its heads. A block takes ROWS of them. A worker is a crew of
// neighbouring blocks, which take different rows over the same tokens at the same time, and so share one read
// from memory. A request with more rows than a crew holds takes several passes.
#pragma once
#include "cuts.cuh"
#include "format.cuh"
#include "survey.cuh"

// Passes lie on a line, and every worker takes an equal share of its steps. But a share that straddles two requests
// costs a second query, partial and merge. So when that is nearly as well balanced, the workers form `teams` of `team`
// instead, and a team takes `each` whole requests.
constexpr u32 STRADDLE = Format::DECODES ? 3 : 2;  // what straddling costs, in steps
constexpr u32 TOLERANCE = 16;  // teams may also take longer than the line by one part in so many, and wide crews too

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
  u32 narrow;       // which grid
  u32 worker;       // in teams, numbered so that a team's are neighbours
  u32 team, share;  // workers to a team, or 0 and a worker's steps on the line
  u32 next, end;    // requests
  u32 row;          // the first of the next pass
  u32 at;           // that pass's place on the line; in teams, the team's first worker

  // In a small problem only the first ranks have work, so those go to the first blocks to start.
  DEVICE Schedule(const Shapes& shapes, u32 block, u32 narrow = false, bool alone = false) : narrow(narrow) {
    const Grid& grid = grid_of(shapes, narrow);
    u32 place = grid.crew.quotient(block);
    u32 number = grid.teams.remainder(place);
    u32 rank = grid.teams.quotient(place);
    team = alone ? 1 : grid.team.value;
    row = 0;
    share = 0;
    at = number * team;
    worker = at + rank;
    next = number * grid.each;
    end = rank < team ? min(next + grid.each, u32(shapes.requests)) : 0;
  }

  // Whether wide crews would have too many blocks without rows.
  static DEVICE bool favours_narrow(const Shapes& shapes, const Survey& survey) {
    if constexpr (GRIDS == 1) return false;
    return u64(Survey::sum(survey.steps[GRIDS - 1])) * (shapes.grid.workers.value * (TOLERANCE + 1)) <
           u64(Survey::sum(survey.steps[0])) * (shapes.narrow.workers.value * TOLERANCE);
  }

  // Starts again in another way if the lengths call for it. Returns whether they did.
  DEVICE bool revise(const Arguments& args, const Survey& survey) {
    narrow = favours_narrow(args.shapes, survey);
    const Grid& grid = grid_of(args.shapes, narrow);
    u32 total = Survey::sum(survey.steps[narrow]);
    u32 longest = Survey::most(survey.longest[narrow]);
    share = grid.workers.quotient(total + grid.workers.value - 1);
    bool balanced = u64(longest) * grid.each <= u64(share + share / TOLERANCE + STRADDLE) * grid.team.value;
    if (total < TOO_MANY && !(balanced && longest < TOO_MANY)) {
      join_line(args, Survey::of_lane(survey.steps[narrow]), total);
    } else if (total >= TOO_MANY || narrow) {
      *this = Schedule(args.shapes, afresh(blockIdx.x), narrow, total >= TOO_MANY);
    } else {
      return false;
    }
    return true;
  }

  DEVICE void join_line(const Arguments& args, u32 steps, u32 total) {
    const Grid& grid = grid_of(args.shapes, narrow);
    worker = grid.crew.quotient(blockIdx.x);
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
      steps = next + lane() < end ? steps_of(args.shapes, grid, Request(args, next + lane())) : TOO_MANY;
    }
  }

  // The lanes read neighbouring requests, and so pass over those with no work together.
  DEVICE Request read_next(const Arguments& args) {
    u32 last = min(next + WARP, end) - 1;
    Request request(args, min(next + lane(), last));
    u32 idle = __ffs(__ballot_sync(ALL_LANES, request.passed_rows(args.shapes) || next + lane() == last)) - 1;
    next += idle;
    request.take_from(idle);
    return request;
  }

  // How many of a pass's tiles a worker of a team takes.
  DEVICE u32 part_of(const Grid& grid, u32 tiles) const {
    return team == 1 ? tiles : grid.team.quotient(tiles + grid.team.value - 1);
  }

  // The block's next split.
  DEVICE Work advance(const Arguments& args) {
    const Shapes& shapes = args.shapes;
    const Grid& grid = grid_of(shapes, narrow);
    while (next < end && (team || at < (worker + 1) * share)) {
      Request request = read_next(args);
      u32 tiles = request.tiles();
      u32 rows = request.passed_rows(shapes);
      u32 member = grid.crew.remainder(blockIdx.x);
      u32 first_row = row + member * ROWS;
      row += grid.crew.value * ROWS;
      if (row >= rows) {
        row = 0;
        ++next;
      }

      u32 size = team ? part_of(grid, tiles) : share;
      u32 start = team ? at * size : at + OVERHEAD;
      if (!team && rows) at += OVERHEAD + tiles;
      if (first_row >= rows) continue;
      Span span{start, tiles, size, team ? at : start / size};
      Split split = {};
      split.leader = member * grid.workers.value + span.first;
      Cut cut = INVARIANT ? cut_at_pieces(shapes, span, worker, split) : cut_anywhere(span, worker, split);
      if (cut.from >= cut.to) continue;

      int from = cut.from * TILE;
      bool masked = shapes.causal && !request.bad;
      split.entry = request.entry;
      split.first_query = request.first_query;
      split.first_row = first_row;
      split.rows = min(int(rows - first_row), ROWS);
      split.tokens = (cut.to < tiles ? cut.to * TILE : request.length) - from;
      split.seen = masked ? request.length - min(request.q_len - !MASKED, int(MAX_LENGTH)) - from : MAX_LENGTH;
      return {request, split, from};
    }
    return {};
  }
};
