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
#define INF __uint_as_float(0x7F800000)
#define NOT_A_NUMBER __uint_as_float(0x7FC00000)
#include <ptx.cuh>  // in brackets, so that the tests can put an emulation in its place

constexpr int WIDTH = 576, LATENT = 512;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;

enum Type : int { BF16, FP16, FP32, E4M3, E4M3_FNUZ };  // as in arguments.py

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }  // tells the compiler that a warp agrees on x
DEVICE u32 afresh(u32 x) { return pin(x), x; }  // what follows from x is not kept in registers across the loops around
DEVICE float power_of_two(int exponent) { return __uint_as_float((exponent + 127) << 23); }
DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A "pair" is two 16-bit floats in one register.
DEVICE u32 pack(bool fp16, float low, float high) { return fp16 ? pack_fp16(low, high) : pack_bf16(low, high); }
DEVICE float unpack(bool fp16, u32 pair, int i) {
  return fp16 ? fp16_to_float(pair >> 16 * i) : __uint_as_float(i ? pair & 0xFFFF0000 : pair << 16);
}

DEVICE float fp8_to_float(bool fnuz, u32 byte) {
  if (fnuz ? byte == 0x80 : (byte & 0x7F) == 0x7F) return NOT_A_NUMBER;
  return fp16_to_float((byte & 0x80) << 8 | (byte & 0x7F) << 7) * (fnuz ? 128 : 256);
}

// Divides numbers below 2^31 by one that the host knows.
struct Divisor {
  u32 value, factor, shift;
  DEVICE u32 quotient(u32 x) const { return u64(x) * factor >> shift; }
  DEVICE u32 remainder(u32 x) const { return x - quotient(x) * value; }
};

// An int32 or int64 from memory. Nothing waits for the load until value() is called.
struct Index {
  int low = 0, high = 0;
  DEVICE void load(const u8* at, bool wide, bool wanted = true) {
    load_if(wanted, low, at), load_if(wanted && wide, high, at + 4);
  }
  // One that does not fit an int becomes -2, which is valid nowhere.
  DEVICE int value(bool wide) const { return wide && high != low >> 31 ? -2 : low; }
};

// Bytes from page to page of a cache's tensor, and from slot to slot in a page.
struct SlotStrides {
  i64 page, slot;
  DEVICE i64 operator()(u32 page_index, u32 in_page) const { return page_index * page + in_page * slot; }
};
