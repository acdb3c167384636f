// The instructions beyond CUDA C++ that any card has, each behind a name.
#pragma once

DEVICE u32 pack_fp16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE float fp16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two values as e4m3fn bytes, saturated. Only sm_89 and later have the instruction.
constexpr bool CONVERTS_E4M3 = __CUDA_ARCH__ >= 890;
DEVICE u32 pack_e4m3(float low, float high) {
  u16 both = 0;
  if constexpr (CONVERTS_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(low), "f"(high));
  return both;
}

// From sm_90 on, a launch starts while the kernel before it is ending. It may write nothing, and trust nothing that
// it reads, until it has waited for that one.
constexpr bool OVERLAPS = __CUDA_ARCH__ >= 900;
DEVICE void await_last_kernel() {
  if constexpr (OVERLAPS) asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void let_next_kernel_start() {
  if constexpr (OVERLAPS) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// With no branch, which would wait for earlier loads.
DEVICE void load_if(bool wanted, int& x, const void* at) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2];}"
               : "+r"(x)
               : "r"(int(wanted)), "l"(at));
}

// Keeps the compiler from moving a register's reads and writes across a fence, a wait or a barrier.
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)); }
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
template <class T> DEVICE void pin(T*& x) { asm volatile("" : "+l"(x)); }
template <class T, int N> DEVICE void pin(T (&xs)[N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    pin(xs[i]);
  }
}
