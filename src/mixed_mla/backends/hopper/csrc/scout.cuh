// A hint to L2. The producer copies nothing until the survey has confirmed the teams, and memory would be idle all
// that time. So a consumer warpgroup asks for the query and the first tile that the block has if they stand.
#pragma once
#include "producer.cuh"

struct Scout {
  Finder finder;

  DEVICE void start(const Arguments& args) {
    const Shapes& shapes = args.shapes;
    Schedule schedule(shapes, shapes.team.value);
    Request request(args, schedule.next);
    u32 from = (schedule.worker - schedule.at) * Schedule::part_of(shapes, request.tiles()) * TILE;
    finder = Finder(args, request, from, schedule.end ? min(request.length - int(from), TILE) : 0);
    int first_row = shapes.crew.remainder(blockIdx.x) * ROWS;
    query = {request.entry, request.first_query, first_row, min(int(request.rows(shapes)) - first_row, ROWS)};
  }
  Split query;

  DEVICE void prefetch_tile(const Arguments& args) {
    constexpr int LINES = ((Format::CHUNKS - Format::ROTARY_CHUNKS) * 16 + 127) / 128;
    const Shapes& shapes = args.shapes;
    u32 page, in_page;
    if (!finder.next(shapes, page, in_page)) {
      const u8* latent = args.data + shapes.data(page, in_page);
      UNROLL for (int line = 0; line < LINES; line += 2) prefetch(latent + 128 * (line + in_group() / 4));
      if (in_group() < 4) prefetch(shapes.rope_apart ? args.rope + shapes.rope(page, in_page) : latent + 16 * (Format::CHUNKS - 1));
      else if (FAMILY == MXFP4) prefetch(args.scales + shapes.scales(page, in_page));
    }
    prefetch_query(args, query);
  }
};
