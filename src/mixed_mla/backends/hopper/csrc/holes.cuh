// A top-k list over few tokens ends in holes, which take no tiles.
#pragma once
#include "finder.cuh"
#include "schedule.cuh"

// A split's entries of the list in which it ends.
struct Ending {
  const u8* entries;
  int before, count;  // the split's tokens before those, and among them
  u32 far = false;
  Index last;

  DEVICE Ending(const Arguments& args, const Work& work) : before(0), count(work.split.tokens) {
    if constexpr (MODE == SLOTS) {
      int from = work.from;
      if constexpr (EXTRA) {
        int boundary = Request::whole_tiles(work.request.near);
        far = from + count > boundary;
        before = far ? max(boundary - from, 0) : 0;
        count = far ? count - before : min(count, work.request.near - from);
        from = far ? max(from - boundary, 0) : from;
      }
      // Pieces must be the same whoever takes them.
      if (work.request.bad || (INVARIANT && (work.split.parts > 1 || work.split.tokens > work.split.piece))) count = 0;
      const IndexTensor& list = source_of(args, far).shapes.indices;
      entries = Finder::list_of(source_of(args, far), work.request) + from * list.step;
      last.load(entries + (count - 1) * list.step, list.wide, count > 0);
    }
  }

  // The split's tokens, up to the last that is no hole. One stays in any case.
  DEVICE int trim(const Arguments& args, int tokens) const {
    constexpr int AT_ONCE = 8;  // loads of a lane
    const IndexTensor& list = source_of(args, far).shapes.indices;
    if (MODE != SLOTS || uniform(last.value(list.wide)) != Finder::HOLE) return tokens;
    u32 kept = 0;
    ROLLED for (int end = count; end > 0 && !kept; end -= AT_ONCE * WARP) {
      Index indices[AT_ONCE];
      int first = end - AT_ONCE * WARP + lane();
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        indices[i].load(entries + (first + i * WARP) * list.step, list.wide, first + i * WARP >= 0);
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i * WARP >= 0 && indices[i].value(list.wide) != Finder::HOLE) kept = first + i * WARP + 1;
      }
      kept = __reduce_max_sync(ALL_LANES, kept);
    }
    return max(before + int(kept), 1);
  }
};
