// Quantizes tokens and scatters them to their slots, with the bits that formats/description.py gives.
#include "codec.cuh"

constexpr int GREATEST_EXPONENT = 125;  // of a block's scale: its reciprocal is then a normal float32

// The bits of the largest magnitude in the lane's block. As bits, NaN is larger than all.
DEVICE u32 peak_bits(const Piece& x) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < PIECE; ++i) {
    peak = max(peak, __float_as_uint(x[i]) & MAGNITUDE_BITS);
  }
  UNROLL for (int step = 1; step < BLOCK_LANES; step *= 2) {
    peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, step));
  }
  return peak;
}

// Stores the block's scale, and returns its reciprocal.
DEVICE float scale_block(const Slot& slot, int run, const Piece& x) {
  u32 peak = peak_bits(x);
  bool finite = peak < INF_BITS;
  int exponent = min(max(int(peak + SCALE_OFFSET) >> MANTISSA_BITS, LEAST_EXPONENT), GREATEST_EXPONENT);
  if (takes_part(run) && lane() % BLOCK_LANES == 0) SCALE::store(slot.block_scale(run), exponent, finite);
  return finite ? power_of_two(-exponent) : NOT_A_NUMBER;
}

extern "C" __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ CodecArguments args) {
  if (args.token() >= args.tokens) return;
  u32 index = args.slot();
  float one_scale = args.one_scale();
  Piece x[RUNS] = {};
  UNROLL for (int run = 0; run < RUNS; ++run) {
    if (takes_part(run)) load_values(x[run], args.values(run), args.type);
  }
  if (index >= args.slot_count) return;

  Slot slot(args, index);
  UNROLL for (int run = 0; run < RUNS; ++run) {
    if (is_scaled(run)) {
      float reciprocal = BLOCK ? scale_block(slot, run, x[run]) : 1;
      UNROLL for (int i = 0; i < PIECE; ++i) {
        if (ONE_SCALE) x[run][i] /= one_scale;
        if (BLOCK) x[run][i] *= reciprocal;
      }
    }
    if (takes_part(run)) slot.store(run, x[run]);
  }
}
