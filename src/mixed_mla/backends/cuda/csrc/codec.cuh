// What append and gather share. They are compiled for a format's description: see `variant` in codec.py.
//
// A token is taken in runs of a piece for each lane of a warp. The rotary part is a run of its own.
#pragma once
#include "elements.cuh"

#ifndef ONE_SCALE
#define ONE_SCALE false
#endif
#ifndef GRADED
#define GRADED false
#endif
#ifndef BLOCK
#define BLOCK 0
#define SCALE Fp32
#define SCALES_APART false
#define SCALE_OFFSET 0
#define LEAST_EXPONENT 0
#endif
#ifdef ROTARY_ELEMENT
constexpr bool ROTARY_IS_SCALED = false;
#else
constexpr bool ROTARY_IS_SCALED = true;
#define ROTARY_ELEMENT ELEMENT
#endif

constexpr int RUN = WARP * PIECE;  // values
constexpr int ROTARY_RUN = (LATENT_WIDTH + RUN - 1) / RUN;
constexpr int RUNS = ROTARY_RUN + (ROTARY_WIDTH > 0);
constexpr int BLOCK_LANES = BLOCK ? BLOCK / PIECE : 1;
static_assert(LATENT_WIDTH % PIECE == 0 && ROTARY_WIDTH % PIECE == 0 && ROTARY_WIDTH <= RUN);
static_assert(BLOCK % PIECE == 0 && WARP % BLOCK_LANES == 0, "a block is a power of two of neighbouring lanes");
static_assert(LATENT_WIDTH % (BLOCK_LANES * PIECE) == 0, "no block has both latent and rotary values");

// The lane's first value in a run, counted from the start of the latent or the rotary part.
DEVICE u32 column(int run) { return (run < ROTARY_RUN ? run * RUN : 0) + lane() * PIECE; }
DEVICE bool takes_part(int run) { return column(run) < (run < ROTARY_RUN ? LATENT_WIDTH : ROTARY_WIDTH); }
DEVICE bool is_scaled(int run) { return run < ROTARY_RUN || ROTARY_IS_SCALED; }

DEVICE u32 block_of(int run) { return (column(run) + (run < ROTARY_RUN ? 0 : LATENT_WIDTH)) / (BLOCK_LANES * PIECE); }

DEVICE u64 warp_in_grid() { return u64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP; }

struct PoolStrides {
  SlotStrides data, rope, scales;
  Divisor page_size;
};

struct CodecArguments {
  u8 *data, *rope, *scales;
  const u8* slots;      // null: token i is in slot i
  u8 *latent, *rotary;  // the plain values
  i64 slot_stride, latent_stride, rotary_stride;
  PoolStrides strides;
  int tokens, slot_count, wide_slots;
  Type type;

  DEVICE const u8* slot_at(u32 token) const { return slots + token * slot_stride; }
  DEVICE Index slot(u32 token) const {
    Index index{int(token)};
    index.load(slot_at(token), wide_slots, slots);
    return index;
  }
  DEVICE u8* values(u32 token, int run) const {
    u8* row = run < ROTARY_RUN ? latent + token * latent_stride : rotary + token * rotary_stride;
    return row + column(run) * (type == FP32 ? sizeof(float) : sizeof(u16));
  }
  DEVICE float one_scale() const { return ONE_SCALE ? *(const float*)scales : 1; }
};

struct Slot {
  u8 *data, *rope, *scales;

  DEVICE Slot(const CodecArguments& args, u32 slot) {
    constexpr int CODE_BYTES = (LATENT_WIDTH + ROTARY_IS_SCALED * ROTARY_WIDTH) * ELEMENT::BITS / 8;
    static_assert(GRADED || !BLOCK || SCALES_APART || !ROTARY_IS_SCALED,
                  "`rope` is taken to point at a token's last bytes");
    u32 page = args.strides.page_size.quotient(slot);
    u32 in_page = args.strides.page_size.remainder(slot);
    data = args.data + args.strides.data(page, in_page);
    rope = args.rope + args.strides.rope(page, in_page);
    scales = SCALES_APART ? args.scales + args.strides.scales(page, in_page) : data + CODE_BYTES;
  }
#if !GRADED
  DEVICE void load(Piece& x, int run) const {
    if (run < ROTARY_RUN) return ELEMENT::load(x, data + column(run) * ELEMENT::BITS / 8);
    ROTARY_ELEMENT::load(x, rope + column(run) * ROTARY_ELEMENT::BITS / 8);
  }
  DEVICE void store(int run, const Piece& x) const {
    if (run < ROTARY_RUN) return ELEMENT::store(data + column(run) * ELEMENT::BITS / 8, x);
    ROTARY_ELEMENT::store(rope + column(run) * ROTARY_ELEMENT::BITS / 8, x);
  }
  DEVICE u8* block_scale(int run) const { return scales + block_of(run) * (SCALE::BITS / 8); }
#endif
};
