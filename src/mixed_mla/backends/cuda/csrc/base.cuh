// Names that every kernel shares.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define DEVICE __device__ __forceinline__
#define INF __uint_as_float(INF_BITS)
#define NOT_A_NUMBER __uint_as_float(NAN_BITS)

#include <ptx.cuh>  // in brackets, so that the tests can put an emulation in its place

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;

// Of a float32.
constexpr int MANTISSA_BITS = 23;
constexpr int EXPONENT_BIAS = 127;
constexpr u32 MAGNITUDE_BITS = 0x7FFFFFFF;
constexpr u32 INF_BITS = 0x7F800000;
constexpr u32 NAN_BITS = 0x7FC00000;

constexpr float LOG2_E = 1.44269504f;
constexpr float LN_2 = 0.69314718f;

enum Type : int { BF16, FP16, FP32, E4M3, E4M3_FNUZ };  // as in codec.py

DEVICE u32 lane() { return threadIdx.x % WARP; }

// Tells the compiler that a warp agrees on x.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// What follows from the result is not kept in registers across the loops around.
DEVICE u32 afresh(u32 x) {
  pin(x);
  return x;
}

DEVICE float power_of_two(int exponent) { return __uint_as_float((exponent + EXPONENT_BIAS) << MANTISSA_BITS); }
DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A "pair" is two 16-bit floats in one register.
DEVICE u32 pack(bool fp16, float low, float high) { return fp16 ? pack_fp16(low, high) : pack_bf16(low, high); }
DEVICE float unpack(bool fp16, u32 pair, int i) {
  return fp16 ? fp16_to_float(pair >> 16 * i) : __uint_as_float(i ? pair & 0xFFFF0000 : pair << 16);
}

// Its bits, moved to their places in an fp16, give 2^-8 of an e4m3fn and 2^-7 of an e4m3fnuz.
DEVICE float fp8_to_float(bool fnuz, u32 byte) {
  constexpr u32 SIGN = 0x80;
  constexpr u32 MAGNITUDE = 0x7F;
  if (fnuz ? byte == SIGN : (byte & MAGNITUDE) == MAGNITUDE) return NOT_A_NUMBER;
  return fp16_to_float((byte & SIGN) << 8 | (byte & MAGNITUDE) << 7) * (fnuz ? 0x1p7f : 0x1p8f);
}

// Divides numbers below 2^31 by one that the host knows.
struct Divisor {
  u32 value, factor, shift;

  DEVICE u32 quotient(u32 x) const { return u64(x) * factor >> shift; }
  DEVICE u32 remainder(u32 x) const { return x - quotient(x) * value; }
};

// An int32 or int64 from memory. Nothing waits for the load until value() is called.
struct Index {
  static constexpr int INVALID = -2;  // -1 is a hole or padding in some places

  int low = 0, high = 0;

  DEVICE void load(const u8* at, bool wide, bool wanted = true) {
    load_if(wanted, low, at);
    load_if(wanted && wide, high, at + sizeof low);
  }
  DEVICE int value(bool wide) const { return wide && high != low >> 31 ? INVALID : low; }
};

// Bytes from page to page of a cache's tensor, and from slot to slot in a page.
struct SlotStrides {
  i64 page, slot;

  DEVICE i64 operator()(u32 page_index, u32 in_page) const { return page_index * page + in_page * slot; }
};
