// The number types of formats/elements.py, bit for bit. Values are loaded and stored a PIECE at a time.
#pragma once
#include "base.cuh"

constexpr int PIECE = 8;  // values: 16 bytes of a 16-bit type
using Piece = float[PIECE];

// A piece of plain values. Nothing waits for the load until convert() is called.
struct Fetched {
  uint4 first = {}, second = {};

  DEVICE void load(const u8* from, Type type) {
    first = ((const uint4*)from)[0];
    if (type == FP32) second = ((const uint4*)from)[1];
  }
  DEVICE void convert(Piece& x, Type type) const {
    u32 words[PIECE] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    UNROLL for (int i = 0; i < PIECE; ++i) {
      x[i] = unpack(type == FP16, words[i / 2], i % 2);
    }
    if (type != FP32) return;  // in the loop above, this would be a branch for each value
    UNROLL for (int i = 0; i < PIECE; ++i) {
      x[i] = __uint_as_float(words[i]);
    }
  }
};

DEVICE void store_values(u8* to, const Piece& x, Type type) {
  auto pair = [&](int i) { return pack(type == FP16, x[2 * i], x[2 * i + 1]); };
  if (type != FP32) {
    *(uint4*)to = {pair(0), pair(1), pair(2), pair(3)};
  } else {
    ((float4*)to)[0] = {x[0], x[1], x[2], x[3]};
    ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
  }
}

DEVICE u32 sign_of(float x) { return __float_as_uint(x) >> 31; }

template <Type TYPE> struct Half {
  static constexpr int BITS = 16;

  static DEVICE void load(Piece& x, const u8* from) {
    Fetched values;
    values.load(from, TYPE);
    values.convert(x, TYPE);
  }
  static DEVICE void store(u8* to, const Piece& x) { store_values(to, x, TYPE); }
};
using Bf16 = Half<BF16>;
using Fp16 = Half<FP16>;

template <bool FNUZ> struct Byte {
  static constexpr int BITS = 8;
  static constexpr int KEPT = 3;  // bits of the mantissa
  static constexpr int CUT = MANTISSA_BITS - KEPT;
  static constexpr int BIAS = FNUZ ? 8 : 7;
  static constexpr float LARGEST = FNUZ ? 240 : 448;
  static constexpr u32 NAN_CODE = FNUZ ? 0x80 : 0x7F;

  static DEVICE u32 encode(float x) {
    if (x != x) return NAN_CODE;
    float size = fminf(fabsf(x), LARGEST);
    u32 bits = __float_as_uint(size);
    u32 rounded = bits + (1 << CUT - 1) - 1 + (bits >> CUT) % 2;
    u32 code = (rounded >> CUT) - (EXPONENT_BIAS - BIAS << KEPT);
    if (size < power_of_two(1 - BIAS)) code = rintf(size * power_of_two(BIAS - 1 + KEPT));
    return FNUZ && code == 0 ? 0 : sign_of(x) << BITS - 1 | code;
  }
  static DEVICE void load(Piece& x, const u8* from) {
    uint2 words = *(const uint2*)from;
    UNROLL for (int i = 0; i < PIECE; ++i) {
      x[i] = fp8_to_float(FNUZ, u8((i < 4 ? words.x : words.y) >> i % 4 * BITS));
    }
  }
  static DEVICE void store(u8* to, const Piece& x) {
    u32 words[2] = {};
    UNROLL for (int i = 0; i < PIECE; i += 2) {
      u32 both = CONVERTS_E4M3 && !FNUZ ? pack_e4m3(x[i], x[i + 1]) : encode(x[i]) | encode(x[i + 1]) << BITS;
      words[i / 4] |= both << i % 4 * BITS;
    }
    *(uint2*)to = {words[0], words[1]};
  }
};
using E4m3 = Byte<false>;
using E4m3Fnuz = Byte<true>;

struct E2m1 {
  static constexpr int BITS = 4;
  static constexpr u32 SIGN = 8;
  static constexpr u32 MAGNITUDE = 7;

  // Steps are 0.5 up to 2, 1 up to 4 and 2 beyond.
  static DEVICE u32 encode(float x) {
    float size = fabsf(x);
    u32 code = size < 2 ? rintf(2 * size) : size < 4 ? rintf(size) + 2 : fminf(rintf(size / 2), 3) + 4;
    return x != x ? 0 : sign_of(x) * SIGN | code;
  }
  // A nibble's bits, moved to their places in an fp16, give 2^-14 of its value.
  static DEVICE void load(Piece& x, const u8* from) {
    u32 word = *(const u32*)from;
    UNROLL for (int i = 0; i < PIECE; ++i) {
      u32 nibble = word >> BITS * i;
      x[i] = fp16_to_float((nibble & SIGN) << 12 | (nibble & MAGNITUDE) << 9) * 0x1p14f;
    }
  }
  static DEVICE void store(u8* to, const Piece& x) {
    u32 word = 0;
    UNROLL for (int i = 0; i < PIECE; ++i) {
      word |= encode(x[i]) << BITS * i;
    }
    *(u32*)to = word;
  }
};

// See graded.cuh.
struct Int6 {
  static constexpr int BITS = 6;
};

// The types of a block's scale, which is written as 2^exponent, or as NaN.
struct Fp32 {
  static constexpr int BITS = 32;

  static DEVICE float load(const u8* from) { return *(const float*)from; }
  static DEVICE void store(u8* to, int exponent, bool finite) {
    *(float*)to = finite ? power_of_two(exponent) : NOT_A_NUMBER;
  }
};

struct E8m0 {
  static constexpr int BITS = 8;
  static constexpr u32 NAN_CODE = 0xFF;

  static DEVICE float load(const u8* from) {
    u32 byte = *from;
    return byte == NAN_CODE ? NOT_A_NUMBER : byte ? power_of_two(byte - EXPONENT_BIAS) : 0x1p-127f;
  }
  static DEVICE void store(u8* to, int exponent, bool finite) { *to = finite ? exponent + EXPONENT_BIAS : NAN_CODE; }
};
