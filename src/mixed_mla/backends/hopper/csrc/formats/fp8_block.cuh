// DeepSeek-V3.2's token: fp8 codes, a float32 scale for each block of them, then the rotary values in bf16.
#pragma once
#include "formats/bytes.cuh"

struct Format : Bytes<Format> {
  static constexpr int BLOCKS = LATENT / BLOCK;
  static constexpr int BLOCK_STEPS = BLOCK / STEP;
  static constexpr int SCALES_AT = LATENT / CHUNK_BYTES;  // a chunk
  static constexpr int RATIOS = BLOCKS;
  static constexpr bool ROTARY_IN_BF16 = true;
  static_assert(CODED == LATENT && SCALE_BYTES == BLOCKS * sizeof(float), "only the latent values have float32 scales");
  static_assert(BLOCKS == QUAD, "each thread of a quad has one block's scale, which needs 512 latent values");
  static_assert(BLOCK_STEPS % ROUND == 0 && ROTARY > 0, "the sum changes units before a round, and ends in true ones");

  static constexpr int HEADROOM = 6;    // an exponent below the largest scale: 448 times a ratio under 2^7 fits fp16
  static constexpr int INVISIBLE = 50;  // an exponent below that: it stands in for a scale of 0, and changes nothing

  // The rotary values go to the tensor cores in their own order.
  static DEVICE Place query_place(u32 panel, u32 part) {
    if (panel >= LATENT_PANELS) return {panel, part / 2, part % 2 * 2, true};
    return Bytes::query_place(panel, part);
  }

  // The sum runs in units of the present block's scale, and in true units for the rotary values. Thread t of a
  // quad has its tokens' ratios of block t, and the factors that take the sum from there to the next.
  template <class Before>
  static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, const u8* tile, const u8*, u8*, Before before) {
    float ratios[2], factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* scales = (const float*)(tile + offset(token(half), SCALES_AT, 0));
      float4 all = *(const float4*)scales;
      float top = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
      float own = scales[in_quad()];
      int exponent = int(__float_as_uint(top) >> MANTISSA_BITS) - EXPONENT_BIAS;
      tokens.exponents[half] = max(exponent - HEADROOM, SMALLEST_EXPONENT);
      ratios[half] = own * power_of_two(-tokens.exponents[half]);
      float least = power_of_two(tokens.exponents[half] - INVISIBLE);
      float unit = fabsf(own) < least ? least : own;
      float next = __shfl_sync(ALL_LANES, unit, in_quad() + 1, QUAD);
      factors[half] = in_quad() == BLOCKS - 1 ? unit : __fdividef(unit, next);
    }
    tokens.ratios = pack_fp16(ratios[0], ratios[1]);

    Bytes::multiply(s, tokens, q, tile, nullptr, nullptr, [&](int step) {
      before(step);
      if (step == 0 || step % BLOCK_STEPS || step > LATENT_STEPS) return;
      int done = step / BLOCK_STEPS - 1;
      float by[2] = {__shfl_sync(ALL_LANES, factors[0], done, QUAD), __shfl_sync(ALL_LANES, factors[1], done, QUAD)};
      wgmma_wait<0>();
      pin(s);
      UNROLL for (int i = 0; i < RESULTS; ++i) {
        s[i] *= by[half_of(i)];
      }
      pin(s);
    });
  }

  // `even` and `odd` are columns of the warp's part of a side, at tokens 2 * pair and the next.
  static DEVICE void apply_ratios(u32& even, u32& odd, const u16 (&ratios)[RATIOS][TILE], u32 side, u32 pair) {
    constexpr int SIDE_BLOCKS = BLOCKS / SIDES;
    u32 both = ((const u32*)ratios[SIDE_BLOCKS * side + warp() / (WARPS / SIDE_BLOCKS)])[pair];
    even = times_fp16(even, both);
    odd = times_fp16(odd, both);
  }
};
