// What append and gather share. A warp takes a token in 3 runs of 256 columns, 8 to a lane; the last run is the
// rotary part, for which 8 lanes suffice. The kernels are compiled with FORMAT defined.
#pragma once
#include "base.cuh"

enum Encoding { Bf16, Fp16, Fp8, Fp8Fnuz, Fp8Block, Mxfp4 };
constexpr Encoding ENCODING = FORMAT;
constexpr int WARPS = 4;  // in a block

struct CodecArguments {  // `CODEC` in codec.py
  u8 *data, *rope, *scales;
  const u8* slots;       // null: token i is in slot i
  u8 *latent, *rotary;   // the plain values
  SlotStrides data_strides, rope_strides, scale_strides;
  i64 slot_stride, latent_stride, rotary_stride;
  int tokens, slot_count, wide_slots;
  Type type;
  Divisor page_size;

  DEVICE u32 token() const { return blockIdx.x * WARPS + threadIdx.x / 32; }
  DEVICE int slot() const {
    Index index{int(token())};
    index.load(slots + token() * slot_stride, wide_slots, slots);
    return index.value(wide_slots);
  }
  DEVICE u8* values(int run) const {
    u8* row = run < 2 ? latent + token() * latent_stride : rotary + token() * rotary_stride;
    return row + (run % 2 * 256 + 8 * lane()) * (type == FP32 ? 4 : 2);
  }
};

struct Slot {
  u8 *data, *rope, *scales;

  DEVICE Slot(const CodecArguments& args, u32 slot) {
    u32 page = args.page_size.quotient(slot), in_page = args.page_size.remainder(slot);
    data = args.data + args.data_strides(page, in_page), rope = args.rope + args.rope_strides(page, in_page);
    scales = ENCODING == Fp8Block ? data + LATENT : args.scales + args.scale_strides(page, in_page);
  }
  static DEVICE bool plain(int run) { return ENCODING <= Fp16 || (ENCODING == Fp8Block && run == 2); }
  DEVICE u8* codes(int run) const {
    return (run < 2 ? data : rope) + (run % 2 * 32 + lane()) * (plain(run) ? 16 : ENCODING == Mxfp4 ? 4 : 8);
  }
  DEVICE float* group_scale(int run) const { return (float*)scales + (ENCODING == Fp8Block ? 2 * run + lane() / 16 : 0); }
  DEVICE u8* block_scale(int run) const { return scales + 8 * run + lane() / 4; }
};

DEVICE bool takes_part(int run) { return run < 2 || lane() < 8; }

DEVICE void load_values(float (&x)[8], const u8* from, Type type) {
  UNROLL for (int i = 0; i < (type == FP32 ? 2 : 1); ++i) {
    uint4 all = ((const uint4*)from)[i];
    u32 words[4] = {all.x, all.y, all.z, all.w};
    UNROLL for (int j = 0; j < 8; ++j)
      if (type != FP32) x[j] = unpack(type == FP16, words[j / 2], j % 2);
      else if (j / 4 == i) x[j] = __uint_as_float(words[j % 4]);
  }
}

DEVICE void store_values(u8* to, const float (&x)[8], Type type) {
  auto pair = [&](int i) { return pack(type == FP16, x[2 * i], x[2 * i + 1]); };
  if (type != FP32) *(uint4*)to = {pair(0), pair(1), pair(2), pair(3)};
  else ((float4*)to)[0] = {x[0], x[1], x[2], x[3]}, ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
}
