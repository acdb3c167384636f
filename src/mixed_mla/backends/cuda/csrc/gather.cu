// Gathers tokens from their slots and dequantizes them.
#include "graded.cuh"

constexpr int PADDING = -1;  // the slot that gives zeros

DEVICE void decode_run(Piece& x, const Slot& slot, int run, float one_scale) {
#if GRADED
  Graded::load(x, slot, run);
#else
  slot.load(x, run);
  if (!is_scaled(run)) return;
  float block_scale = BLOCK ? SCALE::load(slot.block_scale(run)) : 1;
  UNROLL for (int i = 0; i < PIECE; ++i) {
    if (ONE_SCALE) x[i] *= one_scale;
    if (BLOCK) x[i] *= block_scale;
  }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ CodecArguments args) {
  u32 token = warp_in_grid();
  if (token >= args.tokens) return;
  int index = args.slot(token).value(args.wide_slots);
  float one_scale = args.one_scale();
  Piece x[RUNS];
  UNROLL for (int run = 0; run < RUNS; ++run) {
    UNROLL for (int i = 0; i < PIECE; ++i) {
      x[run][i] = index == PADDING ? 0 : NOT_A_NUMBER;
    }
    if (takes_part(run) && u32(index) < args.slot_count) decode_run(x[run], Slot(args, index), run, one_scale);
  }
  UNROLL for (int run = 0; run < RUNS; ++run) {
    if (takes_part(run)) store_values(args.values(token, run), x[run], args.type);
  }
}
