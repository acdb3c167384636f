// Gives a format of bytes the MI300's flavour of fp8.
#pragma once
#include "formats/bytes.cuh"

// No instruction converts it. Its bits, moved to their places in an fp16, give 2^-7 of the value.
template <class Base> struct Fnuz : Base {
  static constexpr float UNIT = 0x1p7f;
  static constexpr int SHIFT = 7;
  static constexpr u32 PLACES = 0xBF80BF80;  // of the sign, the exponent and the mantissa, in a pair
  static constexpr u32 SIGNS = 0x80808080;   // a sign alone is NaN
  static constexpr u32 MAGNITUDES = ~SIGNS;
  static constexpr u32 FP16_NAN = 0x7FFF;

  // The selector follows each byte with copies of its sign.
  static DEVICE u32 widen(u32 word, u32 selector) { return permute(word, 0, selector) << SHIFT & PLACES; }

  static DEVICE void keys(u32 word, u32& first, u32& second) {
    bool has_nan = word & ~((word & MAGNITUDES) + MAGNITUDES) & SIGNS;  // a NaN score spoils the whole row
    first = has_nan ? FP16_NAN : widen(word, 0x9180);
    second = widen(word, 0xB3A2);
  }
  static DEVICE void values(u32 word, u32& even, u32& odd) {
    even = widen(word, 0xA280);
    odd = widen(word, 0xB391);
  }
};
