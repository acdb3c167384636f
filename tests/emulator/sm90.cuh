// The kernel's sm90.cuh in plain C++, after the PTX manual. Copies land late; products are done at once.
#pragma once
#include <array>

inline u8* dynamic_shared() { return machine::block->shared.get(); }
inline u32 shared_address(const void* p) { return (const u8*)p - dynamic_shared(); }

inline float exp2_fast(float x) { return x < -126 ? 0 : exp2f(x); }
inline const auto E4M3_AS_FP16 = [] {
  std::array<u32, 256> halves;
  for (int byte = 0; byte < 256; ++byte) {
    int exponent = byte >> 3 & 15;
    int mantissa = byte & 7;
    float size = (byte & 127) == 127 ? NAN : ldexpf(exponent ? 8 + mantissa : 2 * mantissa, exponent - 10);
    halves[byte] = fp16_bits(byte & 128 ? -size : size);
  }
  return halves;
}();
inline void e4m3_to_fp16(u32 four, u32& first, u32& second) {
  auto half = [&](int i) { return E4M3_AS_FP16[four >> 8 * i & 255]; };
  first = half(0) | half(1) << 16;
  second = half(2) | half(3) << 16;
}
inline u32 times_fp16(u32 a, u32 b) {
  return pack_fp16(fp16_to_float(a) * fp16_to_float(b), fp16_to_float(a >> 16) * fp16_to_float(b >> 16));
}
inline u32 fma_fp16(u32 a, u32 b, u32 c) {
  auto half = [&](int by) { return fmaf(fp16_to_float(a >> by), fp16_to_float(b >> by), fp16_to_float(c >> by)); };
  return pack_fp16(half(0), half(16));
}
inline u32 choose_bits(u32 mask, u32 within, u32 without) { return within & mask | without & ~mask; }
inline u32 times_bf16(u32 a, u32 b) {
  auto half = [](u32 pair, int i) { return __uint_as_float(pair >> 16 * i << 16); };
  return pack_bf16(half(a, 0) * half(b, 0), half(a, 1) * half(b, 1));
}
inline u32 high_times(u32 x, u32 pair) { return times_fp16((x >> 16) * 0x10001, pair); }
inline u32 low_times(u32 x, u32 pair) { return high_times(x << 16, pair); }
inline u32 high_half(u32 x) { return x >> 16; }
inline u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }
inline u32 max_halves(u32 a, u32 b) { return max(a & 0xFFFF, b & 0xFFFF) | max(a >> 16, b >> 16) << 16; }
inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    u32 byte = (u64(high) << 32 | low) >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

inline bool sync_any(int barrier, int threads, bool mine) {
  return machine::meet(machine::block->barriers[barrier], threads, mine);
}
inline void sync(int barrier, int threads) { sync_any(barrier, threads, false); }
inline void leave() { machine::leave(); }
template <int> void give_registers() {}
template <int> void take_registers() {}

struct MemoryBarrier {
  u32 parity;
  u16 expected, pending;
};
inline void barrier_init(u64* barrier, int arrivals) { *(MemoryBarrier*)barrier = {0, u16(arrivals), u16(arrivals)}; }
inline void barrier_arrive(u64* barrier) {
  MemoryBarrier& state = *(MemoryBarrier*)barrier;
  if (--state.pending == 0) {
    state.pending = state.expected;
    state.parity ^= 1;
  }
}
inline void barrier_wait(u64* barrier, u32 parity) { machine::sleep_while(&((MemoryBarrier*)barrier)->parity, parity); }
inline void copy16(void* to, const void* from, int real) {
  if (u64(to) % 16 || u64(from) % 16 || u32(real) > 16) abort();
  machine::overread |= real && machine::end - u64(from) < 16;  // a card touches all 16, however few are real
  memset(to, 0xFF, 16);
  machine::self->copies.push_back({to, from, real});
}
inline void copy_in_bulk(void* to, const void* from, u32 bytes, u64*) {  // the same thread arrives after it
  if (bytes % 16) abort();
  for (u32 done = 0; done < bytes; done += 16) {
    copy16((u8*)to + done, (const u8*)from + done, 16);
  }
}
inline void wait_for_copies() {
  for (auto [to, from, real] : machine::self->copies) {
    memset(to, 0, 16);
    memcpy(to, from, real);
  }
  machine::self->copies.clear();
}
inline void arrive_after_copies(u64* barrier) {
  wait_for_copies();
  barrier_arrive(barrier);
}
inline void async_fence() {}

inline void increment_wrapping(u32* counter, u32 top) { *counter = *counter >= top ? 0 : *counter + 1; }
inline u32 add_synchronizing(u32* counter, u32 amount) {
  u32 old = *counter;
  *counter += amount;
  return old;
}
inline void clear(u32* counter) { *counter = 0; }
inline u32 stores;
template <class T> T load_relaxed(const T* at) { return *at; }
template <class T> void store_relaxed(T* at, T x) {
  *at = x;
  ++stores;
}
inline void await_stores() { machine::sleep_while(&stores, stores); }
inline u32 load_acquire(const u32* counter) {  // a second look at a counter waits for a change
  if (machine::self->polled == counter) machine::sleep_while(counter, machine::self->last_poll);
  machine::self->polled = counter;
  machine::self->last_poll = *counter;
  return *counter;
}

inline void load_matrices(u32 (&r)[4], const void* row) {
  auto of = machine::exchange(*(const std::array<u32, 4>*)row);
  for (int i = 0; i < 4; ++i) {
    r[i] = of(8 * i + lane() / 4)[threadIdx.x % 4];
  }
}
inline void load_transposed(u32 (&r)[4], const void* row) {
  auto of = machine::exchange(*(const std::array<u16, 8>*)row);
  u32 first = threadIdx.x % 4 * 2;
  u32 column = lane() / 4;
  for (int i = 0; i < 4; ++i) {
    r[i] = of(8 * i + first)[column] | of(8 * i + first + 1)[column] << 16;
  }
}
inline void store_matrices(void* row, const u32 (&r)[4]) {
  auto of = machine::exchange(*(const std::array<u32, 4>*)r);
  for (int pair = 0; pair < 4; ++pair) {
    ((u32*)row)[pair] = of(lane() % 8 * 4 + pair)[lane() / 8];
  }
}
inline void store_transposed(void* row, const u32 (&r)[4]) {
  auto of = machine::exchange(*(const std::array<u32, 4>*)r);
  for (int column = 0; column < 8; ++column) {
    ((u16*)row)[column] = of(4 * column + lane() % 8 / 2)[lane() / 8] >> lane() % 2 * 16;
  }
}

// The cell at (row, k) of an operand in shared memory, where a row is along M or N.
inline u16 operand_cell(u64 descriptor, bool transposed, u32 row, u32 k) {
  u32 at = (descriptor & 0x3FFF) * 16;
  u32 leading = (descriptor >> 16 & 0x3FFF) * 16;
  u32 stride = (descriptor >> 32 & 0x3FFF) * 16;
  if (transposed) std::swap(row, k);
  if (descriptor >> 62) {  // swizzled
    at += row / 8 * stride + row % 8 * 128 + k / 64 * leading + k % 64 * 2;
    at ^= at >> 3 & 0x70;
  } else {
    at += row / 8 * stride + row % 8 * 16 + k / 8 * leading + k % 8 * 2;
  }
  return *(const u16*)(dynamic_shared() + at);
}
template <bool IS_FP16, int LENGTH, class A>
void product(float (&d)[LENGTH], A cell_of_a, u64 b, bool add, bool transpose_b = false) {
  auto value = [](u16 bits) { return IS_FP16 ? fp16_to_float(bits) : __uint_as_float(bits << 16); };
  float a[2][16];
  for (int i = 0; i < 32; ++i) {
    a[i / 16][i % 16] = value(cell_of_a(i / 16, i % 16));
  }
  for (int r = 0; r < LENGTH / 2; ++r) {
    float sums[2] = {};
    for (int k = 0; k < 16; ++k) {
      float x = value(operand_cell(b, transpose_b, threadIdx.x % 4 * 2 + r % 2 + r / 2 * 8, k));
      sums[0] += a[0][k] * x;
      sums[1] += a[1][k] * x;
    }
    for (int half = 0; half < 2; ++half) {
      float& sum = d[r / 2 * 4 + 2 * half + r % 2];
      sum = add ? sum + sums[half] : sums[half];
    }
  }
}
template <bool IS_FP16, int LENGTH> void wgmma(float (&d)[LENGTH], const u32 (&a)[4], u64 b, bool add) {
  auto of = machine::exchange(*(const std::array<u16, 8>*)a);
  u32 quad = lane() / 4;
  product<IS_FP16>(d, [&](int half, int k) { return of(4 * quad + k % 8 / 2)[k / 8 * 4 + 2 * half + k % 2]; }, b, add);
}
template <bool IS_FP16, bool TRANSPOSE_A, int LENGTH> void wgmma_shared(float (&d)[LENGTH], u64 a, u64 b, bool add) {
  u32 row = threadIdx.x / WARP % 4 * 16 + lane() / 4;
  product<IS_FP16>(d, [&](int half, int k) { return operand_cell(a, TRANSPOSE_A, row + 8 * half, k); }, b, add);
}
template <bool IS_FP16> void wgmma_wide(float (&d)[64], u64 a, u64 b) {
  u32 row = threadIdx.x / WARP % 4 * 16 + lane() / 4;
  product<IS_FP16>(d, [&](int half, int k) { return operand_cell(a, false, row + 8 * half, k); }, b, true, true);
}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int> void wgmma_wait() {}
