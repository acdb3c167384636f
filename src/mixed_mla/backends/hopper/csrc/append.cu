// Quantizes tokens and scatters them to their slots, with the bits that formats.py gives.
#include "codec.cuh"

// Rounds to the nearest, ties to even, and saturates.
DEVICE u32 to_fp8(bool fnuz, float x) {
  if (x != x) return fnuz ? 0x80 : 0x7F;
  int bias = fnuz ? 8 : 7;
  float size = fminf(fabsf(x), fnuz ? 240 : 448);
  u32 bits = __float_as_uint(size), code = ((bits + 0x7FFFF + (bits >> 20) % 2) >> 20) - (127 - bias) * 8;
  if (size < power_of_two(1 - bias)) code = rintf(size * power_of_two(bias + 2));
  return fnuz && code == 0 ? 0 : __float_as_uint(x) >> 31 << 7 | code;
}

DEVICE u32 to_e2m1(float x) {
  float size = fabsf(x);
  u32 code = size < 2 ? rintf(2 * size) : size < 4 ? rintf(size) + 2 : fminf(rintf(size / 2), 3) + 4;
  return __float_as_uint(x) >> 31 << 3 | code;
}

// The bits of the largest magnitude in LANES lanes. As bits, NaN is larger than all.
template <int LANES> DEVICE u32 peak_bits(const float (&x)[8]) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < 8; ++i) peak = max(peak, __float_as_uint(x[i]) & 0x7FFFFFFF);
  UNROLL for (int step = 1; step < LANES; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
  return peak;
}

DEVICE void encode_mxfp4(const Slot& slot, int run, const float (&x)[8]) {
  u32 peak = peak_bits<4>(x), word = 0;
  int exponent = min(max(int((peak + 0x200000) >> 23) - 2, 0), 252);
  UNROLL for (int i = 0; i < 8; ++i) word |= to_e2m1(x[i] * power_of_two(127 - exponent)) << 4 * i;
  bool finite = peak < 0x7F800000;
  if (takes_part(run)) *(u32*)slot.codes(run) = finite ? word : 0;
  if (takes_part(run) && lane() % 4 == 0) *slot.block_scale(run) = finite ? exponent : 0xFF;
}

// The least power of two that brings a peak to 448 = 1.75 * 2^8 or less: a larger mantissa carries.
DEVICE float group_scale_for(u32 peak) {
  return peak < 0x7F800000 ? power_of_two(max(int((peak + 0x1FFFFF) >> 23) - 127 - 8, -100)) : NOT_A_NUMBER;
}

DEVICE void encode_fp8(const Slot& slot, int run, const float (&x)[8]) {
  float scale = ENCODING == Fp8Block ? group_scale_for(peak_bits<16>(x)) : *slot.group_scale(run);
  if (ENCODING == Fp8Block && lane() % 16 == 0) *slot.group_scale(run) = scale;
  u32 words[2] = {};
  UNROLL for (int i = 0; i < 8; ++i) words[i / 4] |= to_fp8(ENCODING == Fp8Fnuz, x[i] / scale) << i % 4 * 8;
  if (takes_part(run)) *(uint2*)slot.codes(run) = {words[0], words[1]};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) append(const __grid_constant__ CodecArguments args) {
  if (args.token() >= args.tokens) return;
  u32 index = args.slot();
  float x[3][8] = {};
  UNROLL for (int run = 0; run < 3; ++run)
    if (takes_part(run)) load_values(x[run], args.values(run), args.type);
  if (index >= args.slot_count) return;
  Slot slot(args, index);
  UNROLL for (int run = 0; run < 3; ++run)
    if (ENCODING == Mxfp4) encode_mxfp4(slot, run, x[run]);
    else if (!Slot::plain(run)) encode_fp8(slot, run, x[run]);
    else if (takes_part(run)) store_values(slot.codes(run), x[run], ENCODING == Fp16 ? FP16 : BF16);
}
