// fp8 codes, a float32 scale for each block of them, then the rotary values in bf16.
#pragma once
#include "formats/bytes.cuh"

template <class F> struct FloatScales : Bytes<F> {
  static constexpr int BLOCKS = LATENT / BLOCK;
  static constexpr int BLOCK_STEPS = BLOCK / STEP;
  static constexpr int SCALES_AT = LATENT / CHUNK_BYTES;  // a chunk
  static constexpr int RATIOS = BLOCKS;
  static constexpr bool ROTARY_IN_BF16 = ROTARY > 0;
  static_assert(CODED == LATENT && SCALE_BYTES == BLOCKS * sizeof(float), "only the latent values have float32 scales");
  static_assert(BLOCKS == QUAD, "each thread of a quad has one block's scale, which needs 512 latent values");
  static_assert(BLOCK_STEPS % ROUND == 0, "the sum changes units before a round");

  static constexpr int HEADROOM = 6;    // an exponent below the largest scale: 448 times a ratio under 2^7 fits fp16
  static constexpr int INVISIBLE = 50;  // an exponent below that: it stands in for a scale of 0, and changes nothing

  // The sum runs in units of the present block's scale, and in true units for the rotary values. Thread t of a
  // quad has its tokens' ratios of block t, and the factors that take the sum from there to the next.
  template <class Before>
  static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, const u8* tile, const u8*, u8*, Before before) {
    float ratios[2], factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* scales = (const float*)(tile + F::offset(token(half), SCALES_AT, 0));
      float4 all = *(const float4*)scales;
      float top = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
      float own = scales[in_quad()];
      int exponent = int(__float_as_uint(top) >> MANTISSA_BITS) - EXPONENT_BIAS;
      tokens.exponents[half] = max(exponent - HEADROOM, SMALLEST_EXPONENT);
      ratios[half] = own * power_of_two(-tokens.exponents[half]) * F::UNIT;
      float least = power_of_two(tokens.exponents[half] - INVISIBLE);
      float unit = fabsf(own) < least ? least : own;
      float next = __shfl_sync(ALL_LANES, unit, in_quad() + 1, QUAD);
      factors[half] = in_quad() == BLOCKS - 1 ? unit * F::UNIT : __fdividef(unit, next);
    }
    tokens.ratios[0] = pack_fp16(ratios[0], ratios[1]);

    auto change_units = [&](int done) {
      float by[2] = {__shfl_sync(ALL_LANES, factors[0], done, QUAD), __shfl_sync(ALL_LANES, factors[1], done, QUAD)};
      wgmma_wait<0>();
      pin(s);
      UNROLL for (int i = 0; i < RESULTS; ++i) {
        s[i] *= by[half_of(i)];
      }
      pin(s);
    };
    Bytes<F>::multiply(s, tokens, q, tile, nullptr, nullptr, [&](int step) {
      before(step);
      if (step > 0 && step % BLOCK_STEPS == 0) change_units(step / BLOCK_STEPS - 1);
    });
    if constexpr (ROTARY == 0) change_units(BLOCKS - 1);
  }

  static DEVICE u32 block_of(u32 side, int) {
    constexpr int SIDE_BLOCKS = BLOCKS / SIDES;
    return SIDE_BLOCKS * side + warp() / (WARPS / SIDE_BLOCKS);
  }
};
