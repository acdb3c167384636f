// How each format lies in a tile, and how its words become pairs of 16-bit floats.
//   offset():  where chunk `first + low` of a token is, with `first` a multiple of 8 and `low` below 8
//   skew():    the chunk of its 128-byte line at which a token starts
//   keys():    a word of four neighbouring values of one token becomes two pairs
//   values():  a word of two columns of two tokens becomes a pair for each column
//   unit():    a cached value over its decoded one, but for block scales
#pragma once
#include "arguments.cuh"
#include "operands.cuh"

enum Family { PLAIN, FP8, FP8_BLOCK, MXFP4 };

// The tensor cores read 16-bit tokens from the tile as they are.
template <Type TYPE> struct Plain {
  static constexpr Family FAMILY = PLAIN;
  static constexpr int CHUNKS = 72, ROTARY_CHUNKS = 8;
  static constexpr bool IN_FP16 = TYPE == FP16;
  static DEVICE u32 offset(u32 token, u32 first, u32 low) { return Panels<TILE>::offset(token, first / 8, low); }
  static DEVICE u32 skew(u32) { return 0; }
  static DEVICE float unit(const u8*) { return 1; }
};
using Bf16 = Plain<BF16>;
using Fp16 = Plain<FP16>;

// Narrower tokens follow one another as they do in a contiguous cache, so that a line of global memory lands
// in one line of shared memory. A copy that straddles two is slower.
template <int COUNT> struct Packed {
  static constexpr int CHUNKS = COUNT;
  static constexpr bool IN_FP16 = true;
  static DEVICE u32 offset(u32 token, u32 first, u32 low) { return (token * CHUNKS + first + low) * 16; }
  static DEVICE u32 skew(u32 token) { return token * CHUNKS % 8; }
};

struct E4m3Words {
  static DEVICE void keys(u32 word, u32& first, u32& second) { e4m3_to_fp16(word, first, second); }
  static DEVICE void values(u32 word, u32& even, u32& odd) { e4m3_to_fp16(permute(word, 0, 0x3120), even, odd); }
};

struct Fp8 : Packed<36>, E4m3Words {
  static constexpr Family FAMILY = FP8;
  static constexpr int ROTARY_CHUNKS = 4;
  // Shuffling each run of 4 chunks puts the same chunk of 8 neighbouring tokens in different banks.
  static DEVICE u32 offset(u32 token, u32 first, u32 low) { return Packed::offset(token, first, low ^ token / 2 % 4); }
  static DEVICE float unit(const u8* scale) { return __ldg((const float*)scale); }
};

// No instruction converts this flavour. Its bits, moved to their places in an fp16, give 2^-7 of the value.
struct Fp8Fnuz : Fp8 {
  static DEVICE u32 widen(u32 word, u32 selector) { return permute(word, 0, selector) << 7 & 0xBF80BF80; }
  static DEVICE void keys(u32 word, u32& first, u32& second) {
    bool has_nan = word & ~((word & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080;  // a NaN score spoils the whole row
    first = has_nan ? 0x7FFF : widen(word, 0x9180), second = widen(word, 0xB3A2);
  }
  static DEVICE void values(u32 word, u32& even, u32& odd) { even = widen(word, 0xA280), odd = widen(word, 0xB391); }
  static DEVICE float unit(const u8* scale) { return 128 * Fp8::unit(scale); }
};

struct Fp8Block : Packed<41>, E4m3Words {
  static constexpr Family FAMILY = FP8_BLOCK;
  static constexpr int ROTARY_CHUNKS = 0;  // never apart
  static constexpr int SCALES_AT = 32, ROTARY_AT = 33;
  static DEVICE float unit(const u8*) { return 1; }
};

// Factors that the compiler cannot see. It would turn their products into shifts, which queue for the
// same half-rate pipe as prmt; as multiplications they run beside it.
__constant__ u32 times_128 = 128, fp16_ones = 0x3C003C00;

// MXFP4 is widened once, to e5m2 bytes with the block's scale applied. e5m2 is the high byte of fp16.
struct Mxfp4 : Packed<18> {
  static constexpr Family FAMILY = MXFP4;
  static constexpr int ROTARY_CHUNKS = 2;
  static DEVICE float unit(const u8*) { return -0x1p-13f; }
  static DEVICE void keys(u32 word, u32& first, u32& second) {
    first = permute(word, 0, 0x1404), second = permute(word, 0, 0x3424);
  }
  static DEVICE void values(u32 word, u32& even, u32& odd) { even = permute(word, 0, 0x2404), odd = word & 0xFF00FF00; }

  // A chunk is a block. Thread t of a quad takes blocks block(t, 0) and block(t, 1) of each 8,
  // which keeps the reads of neighbouring tokens in different banks.
  static DEVICE u32 block(u32 t, u32 i) { return t % 2 + t / 2 * 4 + 2 * i; }

  // The e5m2 bytes of 0, 0.5, 1, 1.5 and of 2, 3, 4, 6, times 2^13 * scale / largest. That is exact
  // down to a ratio of 2^-26; smaller ratios are raised to it.
  struct Table {
    u32 low, high, ones;
    DEVICE Table(int scale, int largest) {
      u32 exponent = max(scale + (28 - largest), 2);
      low = exponent * 0x04040400 + 0x01FFFC00, high = exponent * 0x04040404 + 0x0A080604;
      ones = 0x01010101 + (largest >> 8);  // adds 0: a plain constant would be reloaded before every prmt
    }
    // Four nibbles as four bytes, negated: one prmt finds the magnitudes, one gives 1 for each positive nibble.
    DEVICE u32 look_up(u32 nibbles, u32 magnitudes) const {
      return permute(low, high, magnitudes) + permute(ones, 0x01010101, nibbles) * times_128;
    }
    DEVICE void widen(u32 word, u32& first, u32& second) const {
      u32 magnitudes = word & 0x77777777;  // never an fp16 NaN, so a product with 1 moves its bits unchanged
      first = look_up(word, magnitudes);
      second = look_up(high_half(word), high_times(magnitudes, fp16_ones));
    }
  };
};

using Format = FORMAT;
constexpr Family FAMILY = Format::FAMILY;
constexpr bool IN_FP16 = Format::IN_FP16;  // the type of wgmma's operands; bf16 if not
constexpr bool BLOCK_SCALED = FAMILY == FP8_BLOCK || FAMILY == MXFP4;
constexpr bool UPRIGHT = FAMILY == PLAIN && ROWS == 64;  // see consumer.cuh
