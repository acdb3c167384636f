// The instructions that the decode kernel needs beyond those of ptx.cuh, each behind a name.
#pragma once

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}
DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Arithmetic.
DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE void e4m3_to_fp16(u32 four, u32& first, u32& second) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(first), "=r"(second)
      : "r"(four));
}
DEVICE u32 times_fp16(u32 pair, u32 factors) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}
DEVICE u32 fma_fp16(u32 pair, u32 factors, u32 terms) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
  return pair;
}
DEVICE u32 choose_bits(u32 mask, u32 within, u32 without) {  // in one instruction, even with two constants
  asm("lop3.b32 %0, %0, %1, %2, 0xE2;" : "+r"(within) : "r"(mask), "r"(without));
  return within;
}
DEVICE u32 times_bf16(u32 pair, u32 factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}
// Both halves become x's high half times `pair`'s, in one instruction.
DEVICE u32 high_times(u32 x, u32 pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; mul.rn.f16x2 %0, %0, %1;}"
      : "+r"(x)
      : "r"(pair));
  return x;
}
DEVICE u32 low_times(u32 x, u32 pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; mul.rn.f16x2 %0, %0, %1;}"
      : "+r"(x)
      : "r"(pair));
  return x;
}
DEVICE u32 high_half(u32 x) {  // as a dot product, which runs beside prmt; a shift would queue with it
  asm("dp2a.lo.u32.u32 %0, %0, 256, 0;" : "+r"(x));
  return x;
}
DEVICE u64 join(u32 low, u32 high) {  // the compiler would otherwise carry from one half to the other
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}
DEVICE u32 max_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// Byte i of the result is byte (nibble i of `selector`) of high:low. A nibble of 8 or more gives
// 0x00 or 0xFF instead, after that byte's top bit.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Numbered barriers, each among so many threads of a block.
DEVICE void sync(int barrier, int threads) {
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE bool sync_any(int barrier, int threads, bool mine) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; barrier.red.or.aligned.pred p, %2, %3, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(u32(mine)), "r"(barrier), "r"(threads)
               : "memory");
  return any;
}
DEVICE void leave() { asm volatile("exit;"); }  // unlike `return`, it keeps the code before it in its place
// A warpgroup gives registers to the others of its block, or takes them.
template <int KEPT> DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT)); }
template <int OWNED> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(OWNED)); }

// Copies from global to shared memory, and the barriers on which they complete.
DEVICE void barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
DEVICE void barrier_wait(u64* barrier, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
               :
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
}
// Fills 16 bytes: the first `real` of them from `from`, the others with zeros.
DEVICE void copy16(void* to, const void* from, int real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(real)
               : "memory");
}
// One thread copies many chunks. The barrier's phase does not end before they have landed.
DEVICE void copy_in_bulk(void* to, const void* from, u32 bytes, u64* barrier) {
  asm volatile(
      "mbarrier.expect_tx.shared.b64 [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Orders ordinary accesses to shared memory before later ones by wgmma.
DEVICE void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What blocks tell each other through global memory.
DEVICE void increment_wrapping(u32* counter, u32 top) {  // `top` is followed by 0
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(top) : "memory");
}
DEVICE u32 add_synchronizing(u32* counter, u32 amount) {  // releases and acquires; returns the old value
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(amount) : "l"(counter) : "memory");
  return amount;
}
DEVICE void clear(u32* counter) {  // a read-modify-write, which keeps earlier releases in force
  asm volatile("red.relaxed.gpu.global.and.b32 [%0], 0;" ::"l"(counter) : "memory");
}
DEVICE u32 load_relaxed(const u32* counter) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
DEVICE float2 load_relaxed(const float2* at) {
  float2 x;
  asm volatile("ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "l"(at) : "memory");
  return x;
}
DEVICE uint2 load_relaxed(const uint2* at) {
  uint2 x;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "l"(at) : "memory");
  return x;
}
DEVICE uint4 load_relaxed(const uint4* at) {
  uint4 x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(at)
               : "memory");
  return x;
}
DEVICE void store_relaxed(float2* at, float2 x) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(x.x), "f"(x.y));
}
DEVICE void store_relaxed(u32* at, u32 x) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(at), "r"(x)); }
DEVICE void store_relaxed(uint2* at, uint2 x) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(at), "r"(x.x), "r"(x.y));
}
DEVICE void store_relaxed(uint4* at, uint4 x) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(at), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}
DEVICE void await_stores() {}  // between two looks at what another block stores
DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// 8x8 matrices of 16-bit cells. Lane 8 * i + r names row r of matrix i, and r[i] holds two cells of it:
// those of row lane / 4 at columns 2 * (lane % 4) and the next, or with rows and columns swapped.
DEVICE void load_matrices(u32 (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}
DEVICE void load_transposed(u32 (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}
DEVICE void store_matrices(void* row, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               :
               : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}
DEVICE void store_transposed(void* row, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               :
               : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}

// d[64 x N] = a[64 x 16] @ b[16 x N], plus d if `add`; N is twice d's length. A warp holds 16 rows:
//   a[i] is row lane / 4 + 8 * (i % 2), at k = 2 * (lane % 4) + 8 * (i / 2) and the next;
//   d[i] is row lane / 4 + 8 * (i / 2 % 2), column 2 * (lane % 4) + i % 2 + 8 * (i / 4).
// An operand in shared memory is given by its descriptor (operands.cuh).
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D_16 D8(0)
#define D_32 D_16, D8(8)
#define D_64 D_32, D8(16), D8(24)
#define D_128 D_64, D8(32), D8(40), D8(48), D8(56)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INSTRUCTION(N, TYPE) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N "}, "
// ADD names the operand after d, and REST is what follows d in the instruction.
#define WGMMA_OF(TYPE, N, ADD, REST, ...)                                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " ADD ", 0; " INSTRUCTION(N, TYPE) REST ";}" \
               : D_##N                                                                     \
               : "r"(int(add)), __VA_ARGS__)
#define WGMMA_IF_N_IS(N, ...)                                                \
  if constexpr (2 * LENGTH == N && IS_FP16) WGMMA_OF("f16", N, __VA_ARGS__); \
  if constexpr (2 * LENGTH == N && !IS_FP16) WGMMA_OF("bf16", N, __VA_ARGS__)

template <bool IS_FP16, int LENGTH> DEVICE void wgmma(float (&d)[LENGTH], const u32 (&a)[4], u64 b, bool add) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  WGMMA_IF_N_IS(16, "%8", "{%9, %10, %11, %12}, %13, p, 1, 1, 0", INPUTS);
  WGMMA_IF_N_IS(32, "%16", "{%17, %18, %19, %20}, %21, p, 1, 1, 0", INPUTS);
  WGMMA_IF_N_IS(64, "%32", "{%33, %34, %35, %36}, %37, p, 1, 1, 0", INPUTS);
#undef INPUTS
}
template <bool IS_FP16, bool TRANSPOSE_A, int LENGTH>
DEVICE void wgmma_shared(float (&d)[LENGTH], u64 a, u64 b, bool add) {
#define INPUTS "l"(a), "l"(b), "n"(int(TRANSPOSE_A))
  WGMMA_IF_N_IS(16, "%8", "%9, %10, p, 1, 1, %11, 0", INPUTS);
  WGMMA_IF_N_IS(32, "%16", "%17, %18, p, 1, 1, %19, 0", INPUTS);
  WGMMA_IF_N_IS(64, "%32", "%33, %34, p, 1, 1, %35, 0", INPUTS);
#undef INPUTS
}
// d += a @ b, with N = 128 and b transposed.
template <bool IS_FP16> DEVICE void wgmma_wide(float (&d)[64], u64 a, u64 b) {
  constexpr int LENGTH = sizeof d / sizeof *d;
  bool add = true;
  WGMMA_IF_N_IS(128, "%64", "%65, %66, p, 1, 1, 0, 1", "l"(a), "l"(b));
}
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
