// DeepSeek-V4's token: fp8 codes with a power of two for each block, then a tail of bf16 that is a value too.
//
// Both products take every value in fp16, relative to the token's largest scale. The tail counts among the scales as
// the block that could hold it. The scorers convert it, and leave it in its place for the accumulators.
#pragma once
#include "formats/bytes.cuh"
#include "scale_rows.cuh"

struct Format : Bytes<Format> {
  static constexpr bool RELATIVE_SCORES = true;
  static constexpr int BLOCKS = CODED / BLOCK;
  static constexpr int RATIOS = BLOCKS + 1;  // the last is not used
  static constexpr int OWN_BLOCKS = RATIOS / QUAD;
  static constexpr int BLOCK_STEPS = BLOCK / STEP;
  static constexpr int TAIL_AT = CODED / CHUNK_BYTES;
  static constexpr int TAIL_PAIRS = TAIL / QUAD / 2;  // of a token, that a thread of a quad takes
  static_assert(ROTARY == 0 && BLOCK == MMA_M && TAIL == MMA_M, "a block is a strip, and so is the tail");
  static_assert(SCALES_APART && SCALE_BYTES == BLOCKS && TAIL_AT % SKEW_STEP == 0 && WARPS % SKEW_STEP == 0);

  static constexpr int CODE_EXPONENT = 8;  // of the largest code
  static constexpr int HEADROOM = 7;       // an exponent below the largest scale: a code times 2^7 fits fp16

  // The tail comes first, and thread t of a quad has its t-th quarter.
  static DEVICE Place query_place(u32 panel, u32 part) {
    if (panel == BLOCKS) return {0, part % QUAD * STEP_CHUNKS, part / QUAD, false};
    return Bytes::query_place(panel + 1, part);
  }
  static DEVICE u32 first_column(u32 warp, int strip) { return MMA_M * strip + WARP_M * warp; }
  static DEVICE u32 block_of(u32 side, int strip) { return STRIPS * side + strip; }
  static DEVICE u32 value_offset(u32 token, u32 side, u32 strip, u32 warp) {
    return offset(token, WARPS * (STRIPS * side + strip), warp);
  }

  // A quarter of the tail is two chunks. Once converted, the first has its even columns and the second its odd ones.
  static DEVICE u32 tail_offset(u32 token, u32 quarter, u32 i) { return offset(token, TAIL_AT, 2 * quarter + i); }
  static DEVICE void read_tail(Fragment& a, const u8* tile, int step) {
    u32 token = lane() % MATRIX + lane() / STEP * MATRIX;
    load_transposed(a, tile + tail_offset(token, warp(), lane() / MATRIX % 2) + offset(STEP * step, 0, 0));
  }

  // The scale that a block of these pairs would have.
  static DEVICE int scale_of(const u32 (&pairs)[TAIL_PAIRS]) {
    u32 top = 0;
    UNROLL for (int i = 0; i < TAIL_PAIRS; ++i) {
      top = max_halves(top, pairs[i] & PAIR_MAGNITUDES);
    }
    return int(max(top >> SHORT_BITS, top & LOW_SHORT) >> BF16_MANTISSA_BITS) - CODE_EXPONENT;
  }

  static DEVICE void convert_tail(u32 (&pairs)[TAIL_PAIRS], float gain, u8* tile, u32 token) {
    UNROLL for (int i = 0; i < TAIL_PAIRS; ++i) {
      pairs[i] = pack_fp16(unpack(false, pairs[i], 0) * gain, unpack(false, pairs[i], 1) * gain);
    }
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      auto pick = [&](int i) { return permute(pairs[2 * i], pairs[2 * i + 1], odd ? HIGH_SHORTS : LOW_SHORTS); };
      *(uint4*)(tile + tail_offset(token, in_quad(), odd)) = {pick(0), pick(1), pick(2), pick(3)};
    }
  }

  // As an fp16. One below its normal numbers is 0: such a block is under 2^-21 of the token's largest.
  static DEVICE u32 ratio(int scale, int largest) {
    return max(scale - largest + (HEADROOM + FP16_BIAS), 0) << FP16_MANTISSA_BITS;
  }

  template <class Before> static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, u8* tile,
                                                      const u8* scale_rows, u8*, Before before) {
    alignas(CHUNK_BYTES) u32 tails[2][TAIL_PAIRS];
    int scales[OWN_BLOCKS][2], largest[2];
    u32 tops[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < 2; ++i) {
        *(uint4*)(tails[half] + CHUNK_WORDS * i) = *(const uint4*)(tile + tail_offset(token(half), in_quad(), i));
      }
      const u8* row = scale_row(scale_rows, token(half), tokens.marks[half]);
      int top = max(scale_of(tails[half]), EXPONENT_BIAS + SMALLEST_EXPONENT + HEADROOM);
      UNROLL for (int i = 0; i < OWN_BLOCKS; ++i) {
        scales[i][half] = row[min(QUAD * i + in_quad(), u32(BLOCKS - 1))];
        top = max(top, scales[i][half]);
      }
      tops[half] = top;
    }
    find_largest(largest, tops, tokens);
    UNROLL for (int half = 0; half < 2; ++half) {
      tokens.exponents[half] -= HEADROOM;
      convert_tail(tails[half], power_of_two(-tokens.exponents[half]), tile, token(half));
    }
    UNROLL for (int i = 0; i < OWN_BLOCKS; ++i) {
      tokens.ratios[i] = ratio(scales[i][0], largest[0]) + (ratio(scales[i][1], largest[1]) << SHORT_BITS);
    }

    u32 ratios;
    auto amend = [&](int step, Fragment& a) {
      int block = (step - TAIL_STEPS) / BLOCK_STEPS;
      if (step >= TAIL_STEPS && step % BLOCK_STEPS == 0) {
        ratios = __shfl_sync(ALL_LANES, tokens.ratios[block / QUAD], block % QUAD, QUAD);
      }
      UNROLL for (int i = 0; i < MATRICES; ++i) {
        if (step < TAIL_STEPS) {
          a[i] = tails[i % 2][2 * step + i / 2];
        } else {
          a[i] = i % 2 ? high_times(ratios, a[i]) : low_times(ratios, a[i]);
        }
      }
    };
    multiply_codes(s, q, tile, amend, before);
  }
};
