// Hides a request's newest tokens from the queries that may not see them. The NaN of a bad page stays.
#pragma once
#include "schedule.cuh"

// Of register i of the scores.
DEVICE u32 token_of_score(int i) { return UPRIGHT ? row(row_of(i)) : token(half_of(i)); }
DEVICE u32 row_of_score(int i) { return UPRIGHT ? token(half_of(i)) : row(row_of(i)); }

// A bit for each register that the caller's mask hides.
DEVICE u32 read_mask(const Arguments& args, const Split& split, int seen) {
  static_assert(RESULTS <= WORD_BITS);
  const Options& options = options_of(args);
  const u8* mask = options.mask + u32(split.entry) * options.mask_strides.request;
  u32 first_row = afresh(split.first_row);
  u32 q_len = args.shapes.q_len;
  u32 hidden = 0;
  ROLLED for (int first = 0; first < RESULTS; first += FRAGMENT_RESULTS) {
    UNROLL for (int j = 0; j < FRAGMENT_RESULTS; ++j) {
      u32 query = args.shapes.heads.quotient(first_row + row_of_score(first + j));
      u32 draft = token_of_score(first + j) - seen;
      const u8* at = mask + query * options.mask_strides.query + draft * options.mask_strides.token;
      u32 shown = query < q_len && draft < q_len ? __ldg(at) : true;
      hidden |= u32(!shown) << (first + j);
    }
  }
  return hidden;
}

// `seen` is the split's, counted from the start of this tile.
DEVICE void hide_drafts(Scores& scores, const Arguments& args, const Split& split, int seen) {
  if constexpr (MASKED) {
    u32 hidden = read_mask(args, split, seen);
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      if (hidden >> i & 1) scores[i] -= INF;
    }
  } else if constexpr (MODE != SLOTS) {  // a list of slots has all that its query sees
    u32 first_row = afresh(split.first_row);
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      if (int(token_of_score(i) - args.shapes.heads.quotient(first_row + row_of_score(i))) >= seen) scores[i] -= INF;
    }
  }
}
