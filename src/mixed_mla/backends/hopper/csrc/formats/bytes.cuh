// A byte for each value, so that a chunk is a step. Both products decode the tile, each for itself.
#pragma once
#include "formats/packed.cuh"

// F is the format. Its keys(word, first, second) makes two pairs of four neighbouring values of a token.
template <class F> struct Bytes : Shuffled {
  static_assert(ELEMENT_BITS == BYTE_BITS);

  static constexpr int LOAD_CHUNKS = 2;  // of each of a warp's tokens, in one load_matrices
  static constexpr int RUN_CHUNKS =
      SKEW_STEP == LINE_CHUNKS ? LINE_CHUNKS : 2 * LOAD_CHUNKS;  // the shuffle stays in these
  static constexpr int RUN_LOADS = RUN_CHUNKS / LOAD_CHUNKS;
  static constexpr int CODED_STEPS = CODED / STEP;
  static constexpr int CODED_LOADS = CODED_STEPS / LOAD_CHUNKS;
  static constexpr int SHORT_STEPS = STEPS - CODED_STEPS;  // of rotary values, which take a load each
  static constexpr int LOADS = CODED_LOADS + SHORT_STEPS;
  static constexpr int SCALE_CHUNKS = SCALES_APART ? 0 : SCALE_BYTES / CHUNK_BYTES;
  static_assert(CODED_STEPS % LOAD_CHUNKS == 0, "the codes are whole loads");
  static_assert(SCALES_APART || SCALE_BYTES % CHUNK_BYTES == 0, "scales in a token are whole chunks");
  static_assert(SCALE_CHUNKS == 0 || SKEW_STEP == 1, "what follows the scales is not shuffled");

  // e4m3fn, for which there is an instruction.
  static constexpr float UNIT = 1;  // a code's value over its decoded one
  static DEVICE void keys(u32 word, u32& first, u32& second) { e4m3_to_fp16(word, first, second); }
  static DEVICE void values(u32 word, u32& even, u32& odd) { e4m3_to_fp16(permute(word, 0, 0x3120), even, odd); }
  static DEVICE float unit(const u8* scales) { return ONE_SCALE ? F::UNIT * Common::unit(scales) : 1; }

  // Rotary values that are shorts go to the tensor cores in their own order.
  static DEVICE Place query_place(u32 panel, u32 part) {
    if (SHORT_STEPS > 0 && panel >= CODED / PANEL_COLUMNS) return {panel, part / 2, part % 2 * 2, true};
    return {panel, part / QUAD * STEP_CHUNKS, part % QUAD, false};
  }
  static DEVICE u32 first_column(u32 warp, int strip) { return STRIPS * WARP_M * warp + WARP_M * strip; }
  static DEVICE u32 value_offset(u32 token, u32 side, u32 strip, u32 warp) {
    u32 first = WARPS * STRIPS * side + STRIPS * warp;
    return STRIPS % SKEW_STEP ? offset(token, 0, first + strip) : offset(token, first, strip);
  }

  template <class Before>
  static DEVICE void multiply(Scores& s, Tokens&, const u8* q, const u8* tile, const u8*, u8*, Before before) {
    multiply_codes(s, q, tile, [](int, Fragment&) {}, before);
  }

  // `amend(step, a)` has the last word on a step's operand.
  template <class Amend, class Before>
  static DEVICE void multiply_codes(Scores& s, const u8* q, const u8* tile, Amend amend, Before before) {
    constexpr int AHEAD = ROUND / LOAD_CHUNKS;
    Fragment words[LOADS];
    u32 token = WARP_M * warp() + lane() % WARP_M;
    const u8* rows[RUN_LOADS];
    UNROLL for (int i = 0; i < RUN_LOADS; ++i) {
      rows[i] = tile + offset(token, 0, LOAD_CHUNKS * i + lane() / WARP_M);
    }
    auto read = [&](int i) {
      int past_scales = i >= CODED_LOADS ? SCALE_CHUNKS : 0;
      load_matrices(words[i], rows[i % RUN_LOADS] + (i / RUN_LOADS * RUN_CHUNKS + past_scales) * CHUNK_BYTES);
    };
    auto decode = [&](int step, Fragment& a) {
      bool shorts = SHORT_STEPS > 0 && step >= CODED_STEPS;
      int i = shorts ? step - (CODED_STEPS - CODED_LOADS) : step / LOAD_CHUNKS;
      if ((shorts || step % LOAD_CHUNKS == 0) && i + AHEAD < LOADS) read(i + AHEAD);
      UNROLL for (int half = 0; half < 2; ++half) {
        if (shorts) {
          a[half] = words[i][half];
          a[2 + half] = words[i][2 + half];
        } else {
          F::keys(words[i][step % LOAD_CHUNKS * 2 + half], a[half], a[2 + half]);
        }
      }
    };
    UNROLL for (int i = 0; i < AHEAD; ++i) {
      read(i);
    }
    auto operand = [&](int step, Fragment& a) {
      decode(step, a);
      amend(step, a);
    };
    multiply_steps<F>(s, q, operand, before);
  }
};
