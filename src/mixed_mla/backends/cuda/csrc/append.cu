// Quantizes tokens and scatters them to their slots, with the bits that formats/description.py gives.
#include "graded.cuh"

constexpr int GREATEST_EXPONENT = 125;  // of a block's scale: its reciprocal is then a normal float32

// The bits of the largest magnitude. As bits, NaN is larger than all.
DEVICE u32 largest_bits(const Piece& x) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < PIECE; ++i) {
    peak = max(peak, __float_as_uint(x[i]) & MAGNITUDE_BITS);
  }
  return peak;
}

// The same in the lane's block.
DEVICE u32 peak_bits(const Piece& x) {
  u32 peak = largest_bits(x);
  UNROLL for (int step = 1; step < BLOCK_LANES; step *= 2) {
    peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, step));
  }
  return peak;
}

#if GRADED
// Every warp of a token looks at all its runs.
DEVICE u32 token_peak_bits(const CodecArguments& args, u32 token) {
  Fetched runs[RUNS];
  u32 top = 0;
  UNROLL for (int run = 0; run < RUNS; ++run) {
    if (takes_part(run)) runs[run].load(args.values(token, run), args.type);
  }
  UNROLL for (int run = 0; run < RUNS; ++run) {
    Piece x;
    runs[run].convert(x, args.type);
    top = max(top, largest_bits(x));
  }
  return __reduce_max_sync(ALL_LANES, top);
}

DEVICE void store_run(const CodecArguments& args, u32 token, u32 index, int run, const Piece& x, float) {
  u32 top = token_peak_bits(args, token);
  if (index < args.slot_count) Graded::store(Slot(args, index), run, x, peak_bits(x), top);
}
#else
// Stores the block's scale, and returns its reciprocal.
DEVICE float scale_block(const Slot& slot, int run, const Piece& x) {
  u32 peak = peak_bits(x);
  bool finite = peak < INF_BITS;
  int exponent = min(max(int(peak + SCALE_OFFSET) >> MANTISSA_BITS, LEAST_EXPONENT), GREATEST_EXPONENT);
  if (takes_part(run) && lane() % BLOCK_LANES == 0) SCALE::store(slot.block_scale(run), exponent, finite);
  return finite ? power_of_two(-exponent) : NOT_A_NUMBER;
}

DEVICE void store_run(const CodecArguments& args, u32, u32 index, int run, Piece& x, float one_scale) {
  if (index >= args.slot_count) return;
  Slot slot(args, index);
  float reciprocal = BLOCK && is_scaled(run) ? scale_block(slot, run, x) : 1;
  if (!takes_part(run)) return;
  if (is_scaled(run)) {
    UNROLL for (int i = 0; i < PIECE; ++i) {
      if (ONE_SCALE) x[i] /= one_scale;
      if (BLOCK) x[i] *= reciprocal;
    }
  }
  slot.store(run, x);
}
#endif

// While the last kernel ends. It may still change them, which L2 keeps up with. Prefetches of one line queue up, and
// those of a prefill's many tokens cost more than they save.
DEVICE void prefetch_inputs(const CodecArguments& args, u32 token, int run) {
  constexpr u32 MOST_TOKENS = 128;
  if (token >= MOST_TOKENS) return;
  if (ONE_SCALE && warp_in_grid() == 0) prefetch(args.scales);
  if (args.slots) prefetch(args.slot_at(token));
  if (takes_part(run)) prefetch(args.values(token, run));
}

// A warp takes one run: a decode step appends so few tokens that its time is that of one warp.
extern "C" __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ CodecArguments args) {
  u32 token = warp_in_grid() / RUNS;
  int run = warp_in_grid() % RUNS;
  let_next_kernel_start();  // it waits for this one, and so for the last too
  if (token >= args.tokens) return;
  if constexpr (OVERLAPS) prefetch_inputs(args, token, run);
  await_last_kernel();
  Index slot = args.slot(token);  // not waited for until the values are on their way
  float one_scale = args.one_scale();
  Fetched values;
  if (takes_part(run)) values.load(args.values(token, run), args.type);
  Piece x;
  values.convert(x, args.type);
  store_run(args, token, slot.value(args.wide_slots), run, x, one_scale);
}
