// DeepSeek-V4's token: fp8 codes with a power of two for each block, then a tail of bf16 that is a value too.
//
// Codes become fp16, relative to the token's largest scale. The tail stays bf16 in both products.
#pragma once
#include "formats/bytes.cuh"
#include "scale_rows.cuh"

struct Format : Bytes<Format> {
  static constexpr bool RELATIVE_SCORES = true;
  static constexpr bool ROTARY_IN_BF16 = true;
  static constexpr int BLOCKS = CODED / BLOCK;
  static constexpr int RATIOS = BLOCKS + 1;  // the last is not used
  static constexpr int OWN_BLOCKS = RATIOS / QUAD;
  static constexpr int BLOCK_STEPS = BLOCK / STEP;
  static_assert(ROTARY == 0 && BLOCK == MMA_M && TAIL == MMA_M, "a block is a strip, and so is the tail");
  static_assert(SCALES_APART && SCALE_BYTES == BLOCKS && WARPS % SKEW_STEP == 0);

  static constexpr int HEADROOM = 7;  // an exponent below the largest scale: 448 times 2^7 fits fp16

  static DEVICE u32 first_column(u32 warp, int strip) { return MMA_M * strip + WARP_M * warp; }
  static DEVICE u32 block_of(u32 side, int strip) { return STRIPS * side + strip; }
  static DEVICE u32 value_offset(u32 token, u32 side, u32 strip, u32 warp) {
    return offset(token, WARPS * (STRIPS * side + strip), warp);
  }
  static DEVICE void read_tail(Fragment& a, const u8* tile, int step) {
    u32 token = lane() % MATRIX + lane() / STEP * MATRIX;
    u32 chunk = STEP_CHUNKS * warp() + lane() / MATRIX % 2;
    load_transposed(a, tile + offset(token, CODED / CHUNK_BYTES, chunk) + offset(STEP * step, 0, 0));
  }

  // As an fp16. One below its normal numbers is 0: such a block's scale is under 2^-21 of the token's largest.
  static DEVICE u32 ratio(int scale, int largest) {
    return max(scale - largest + (HEADROOM + FP16_BIAS), 0) << FP16_MANTISSA_BITS;
  }

  template <class Before> static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, const u8* tile,
                                                      const u8* scale_rows, u8*, Before before) {
    int scales[OWN_BLOCKS][2], largest[2];
    u32 tops[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const u8* row = scale_row(scale_rows, token(half), tokens.marks[half]);
      tops[half] = EXPONENT_BIAS + SMALLEST_EXPONENT + HEADROOM;
      UNROLL for (int i = 0; i < OWN_BLOCKS; ++i) {
        scales[i][half] = row[min(QUAD * i + in_quad(), u32(BLOCKS - 1))];
        tops[half] = max(tops[half], u32(scales[i][half]));
      }
    }
    find_largest(largest, tops, tokens);
    UNROLL for (int i = 0; i < OWN_BLOCKS; ++i) {
      tokens.ratios[i] = ratio(scales[i][0], largest[0]) + (ratio(scales[i][1], largest[1]) << SHORT_BITS);
    }
    tokens.exponents[0] -= HEADROOM;
    tokens.exponents[1] -= HEADROOM;

    u32 ratios;
    auto amend = [&](int step, Fragment& a) {
      int block = step / BLOCK_STEPS;
      if (block < BLOCKS && step % BLOCK_STEPS == 0) {
        ratios = __shfl_sync(ALL_LANES, tokens.ratios[block / QUAD], block % QUAD, QUAD);
      }
      UNROLL for (int i = 0; i < MATRICES; ++i) {
        if (block < BLOCKS) {
          a[i] = i % 2 ? high_times(ratios, a[i]) : low_times(ratios, a[i]);
        } else {
          a[i] = times_bf16(a[i], permute(__float_as_uint(power_of_two(-tokens.exponents[i % 2])), 0, HIGH_TWICE));
        }
      }
    };
    multiply_codes(s, q, tile, amend, before);
  }
};
