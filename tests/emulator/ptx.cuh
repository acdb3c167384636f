// The kernels' ptx.cuh in plain C++.
#pragma once
#include <array>

inline u32 fp16_bits(float x) { return x != x ? 0x7FFF : __builtin_bit_cast(u16, _Float16(x)); }
inline u32 bf16_bits(float x) {
  return x != x ? 0x7FFF : (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16) % 2) >> 16;
}
inline u32 pack_fp16(float low, float high) { return fp16_bits(low) | fp16_bits(high) << 16; }
inline u32 pack_bf16(float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }
inline const auto FP16_VALUES = [] {
  std::array<float, 1 << 16> values;
  for (u32 bits = 0; bits < values.size(); ++bits) {
    values[bits] = __builtin_bit_cast(_Float16, u16(bits));
  }
  return values;
}();
inline float fp16_to_float(u16 bits) { return FP16_VALUES[bits]; }
constexpr bool CONVERTS_E4M3 = true;
inline u32 e4m3_bits(float x) {  // the nearest code, and the even one of two
  if (x != x) return 0x7F;
  auto distance = [&](u32 code) {
    double size = ldexp(code < 8 ? 2 * code : 8 + code % 8, int(code / 8) - 10);
    return fabs(size - fminf(fabsf(x), 448));
  };
  u32 code = 0;
  while (code < 0x7E && (code % 2 ? distance(code + 1) <= distance(code) : distance(code + 1) < distance(code))) {
    ++code;
  }
  return __float_as_uint(x) >> 31 << 7 | code;
}
inline u32 pack_e4m3(float low, float high) { return e4m3_bits(low) | e4m3_bits(high) << 8; }
inline void load_if(bool wanted, int& x, const void* at) { x = wanted ? *(const int*)at : x; }
template <class T> void pin(T&) {}
// A card survives a wild one, but loses microseconds.
inline void prefetch(const void* at) { *(const volatile u8*)at; }
constexpr bool OVERLAPS = true;
inline void await_last_kernel() {}
inline void let_next_kernel_start() {}
