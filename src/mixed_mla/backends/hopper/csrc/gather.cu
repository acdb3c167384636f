// Gathers tokens from their slots and dequantizes them.
#include "codec.cuh"

DEVICE void decode_run(float (&x)[8], const Slot& slot, int run) {
  if (Slot::plain(run)) return load_values(x, slot.codes(run), ENCODING == Fp16 ? FP16 : BF16);
  if (ENCODING == Mxfp4) {
    u32 word = *(const u32*)slot.codes(run), byte = *slot.block_scale(run);
    float scale = byte == 0xFF ? NOT_A_NUMBER : byte ? power_of_two(byte - 127) : 0x1p-127f;
    // A nibble's bits, moved to their places in an fp16, give 2^-14 of its value.
    UNROLL for (int i = 0; i < 8; ++i) x[i] = fp16_to_float((word >> 4 * i & 8) << 12 | (word >> 4 * i & 7) << 9) * 0x1p14f * scale;
    return;
  }
  uint2 words = *(const uint2*)slot.codes(run);
  float scale = *slot.group_scale(run);
  UNROLL for (int i = 0; i < 8; ++i)
    x[i] = fp8_to_float(ENCODING == Fp8Fnuz, (i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xFF) * scale;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) gather(const __grid_constant__ CodecArguments args) {
  if (args.token() >= args.tokens) return;
  int index = args.slot();
  float x[3][8];
  UNROLL for (int run = 0; run < 3; ++run) {
    UNROLL for (int i = 0; i < 8; ++i) x[run][i] = index == -1 ? 0 : NOT_A_NUMBER;
    if (takes_part(run) && u32(index) < args.slot_count) decode_run(x[run], Slot(args, index), run);
  }
  UNROLL for (int run = 0; run < 3; ++run)
    if (takes_part(run)) store_values(args.values(run), x[run], args.type);
}
