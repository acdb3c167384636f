// Tokens of fewer than 16 bits a value, which the consumers decode to fp16. Such a format adds to common.cuh's list:
//   multiply(s, tokens, q, tile, scale_rows, widened, before)
//       starts the first product, by multiply_steps
//   query_place(panel, part)
//       puts the query's values in the order in which those steps take them
//   value_offset(token, side, strip, warp)
//       where a warp's chunk of a strip is, a byte for each column: in the tile, or with WIDENS in `widened`
//   values(word, even, odd)
//       makes a pair for each column, of a word of those bytes: two columns of two tokens
// With RATIOS it has block_of(side, strip), which says whose ratios the warp's columns take. With a TAIL, read_tail().
// One that HAS_STRIPS has a struct `Strips` in place of those last ones: see accumulate_strips.
#pragma once
#include "formats/common.cuh"

constexpr int ROUND = 4;  // steps that are decoded together

// Tokens follow one another as they do in a contiguous cache, so that a line of global memory lands in one line of
// shared memory. A copy that straddles two is slower.
struct Packed : Common {
  static constexpr bool DECODES = true;
  static constexpr bool IN_FP16 = true;
  static constexpr bool COLUMNS_APART = false;
  static constexpr int LAST_ROUND = (STEPS - 1) / ROUND * ROUND;  // its first step

  static constexpr int SKEW_STEP = CHUNKS % LINE_CHUNKS ? CHUNKS & -CHUNKS : LINE_CHUNKS;  // divides every skew
  static constexpr int LINES = (LINE_CHUNKS - SKEW_STEP + CHUNKS + LINE_CHUNKS - 1) / LINE_CHUNKS;

  static DEVICE u32 offset(u32 token, u32 first, u32 low) { return (token * CHUNKS + first + low) * CHUNK_BYTES; }
  static DEVICE u32 skew(u32 token) { return token * CHUNKS % LINE_CHUNKS; }
};

// Tokens of one skew shuffle their chunks, which puts the same chunk of 8 neighbouring tokens in different banks.
struct Shuffled : Packed {
  // `first` is a multiple of SKEW_STEP.
  static DEVICE u32 offset(u32 token, u32 first, u32 low) {
    return Packed::offset(token, first, low ^ token / (LINE_CHUNKS / SKEW_STEP) % SKEW_STEP);
  }
};

// A panel of a query's row has parts of two pairs each. This is where the first pair of a part goes. The second is a
// word later in that chunk if they are `together`, and if not in the same word of the next chunk.
struct Place {
  u32 panel, chunk, word;
  bool together;
};

// Where scales are powers of two: from the largest that each thread of a quad has, to each token's.
DEVICE void find_largest(int (&largest)[2], const u32 (&tops)[2], Tokens& tokens) {
  constexpr int NAN_SCALE = 0xFF;
  u32 top = tops[0] + (tops[1] << SHORT_BITS);
  UNROLL for (int step = 1; step < QUAD; step *= 2) {
    top = max_halves(top, __shfl_xor_sync(ALL_LANES, top, step));
  }
  largest[0] = top & LOW_SHORT;
  largest[1] = top >> SHORT_BITS;
  UNROLL for (int half = 0; half < 2; ++half) {
    tokens.exponents[half] = largest[half] - EXPONENT_BIAS;
    if (largest[half] == NAN_SCALE) tokens.marks[half] = NAN_BITS;
  }
}

// The first product runs in rounds: one decodes while the last one multiplies. `decode(step, a)` makes a step's
// operand, and `before(step)` runs between the decoding and the product of a round that starts at that step.
template <class F, class Decode, class Before>
DEVICE void multiply_steps(Scores& s, const u8* q, Decode decode, Before before) {
  u64 query = QueryPanels::operand(q);
  UNROLL for (int first = 0; first < STEPS; first += ROUND) {
    Fragment a[ROUND];
    int count = STEPS - first < ROUND ? STEPS - first : ROUND;
    UNROLL for (int i = 0; i < count; ++i) {
      decode(first + i, a[i]);
    }
    before(first);
    UNROLL for (int i = 0; i < count; ++i) {
      pin(a[i]);
    }
    wgmma_begin();
    UNROLL for (int step = first; step < first + count; ++step) {
      u64 rows = advance(query, QueryPanels::step_offset(step));
      if (step < (LATENT - TAIL) / STEP) {
        wgmma<true>(s, a[step - first], rows, step);
      } else {
        wgmma<!F::ROTARY_IN_BF16>(s, a[step - first], rows, true);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
}
