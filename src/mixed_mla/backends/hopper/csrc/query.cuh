// The scorers load a split's query as wgmma's operand: in the tokens' type, and in the order in which they decode.
#pragma once
#include "consumer.cuh"

// Where the pairs 2 * unit and 2 * unit + 1 of a row go: the chunk, and the word in it, of the first.
// The second is `distance` words later in that chunk, or with a distance of 0 in the same word of the next.
struct Place {
  u32 chunk, word, distance;
  DEVICE Place(u32 unit) {
    bool rotary = unit >= LATENT / 4;
    if (FAMILY == FP8_BLOCK && rotary) chunk = unit / 2, word = unit % 2 * 2, distance = 1;
    else if (FAMILY != MXFP4) chunk = unit / 4 * 2, word = unit % 4, distance = 0;
    else if (rotary) chunk = 64 + unit % 4 * 2, word = unit / 4 % 4, distance = 0;
    else chunk = unit / 64 * 32 + unit / 16 % 2 * 16 + unit % 8 * 2, word = unit / 8 % 2 + unit / 32 % 2 * 2, distance = 0;
  }
};

DEVICE u32* word_at(u8* q, u32 row, u32 chunk, u32 word) { return (u32*)(q + QueryPanels::offset(row, chunk / 8, chunk % 8)) + word; }

// 16 lanes share a row; each has 9 units of 4 values. A row of fp8 is copied to the second half of its place,
// and grows from there to 16 bits.
constexpr u32 FP8_CHUNKS = WIDTH / 16;
DEVICE void widen_row(bool fnuz, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % 16;
  ROLLED for (u32 i = 0; i < 9; ++i) {
    u32 word = *word_at(q, row, FP8_CHUNKS + 4 * i + part / 4, part % 4);
    __syncwarp();
    ROLLED for (u32 j = 0; j < 2; ++j, word >>= 16)
      *word_at(q, row, 8 * i + part / 2, part % 2 * 2 + j) =
          pack(FAMILY == PLAIN && IN_FP16, fp8_to_float(fnuz, word & 0xFF), fp8_to_float(fnuz, word >> 8 & 0xFF));
  }
}

// Returns a true value over a stored one.
DEVICE float convert_row(bool fp16, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % 16, pairs[9][2];
  UNROLL for (int i = 0; i < 9; ++i) {
    uint2 both = *(uint2*)word_at(q, row, 8 * i + part / 2, part % 2 * 2);
    pairs[i][0] = both.x, pairs[i][1] = both.y;
  }
  int exponent = 0;
  if (!fp16) {  // bf16 fits fp16 once the row's largest value is brought to 2^14
    u32 top = 0;
    UNROLL for (int i = 0; i < 18; ++i) top = max_halves(top, pairs[i / 2][i % 2] & 0x7FFF7FFF);
    top = max(top >> 16, top & 0xFFFF);
    UNROLL for (int step = 1; step < 16; step *= 2) top = max(top, __shfl_xor_sync(~0u, top, step));
    exponent = max(int(top >> 7) - 127 - 14, -100);
    float gain = power_of_two(-exponent);
    UNROLL for (int i = 0; i < 18; ++i) {
      u32& pair = pairs[i / 2][i % 2];
      pair = pack(FAMILY != FP8_BLOCK || i < 16, unpack(false, pair, 0) * gain, unpack(false, pair, 1) * gain);
    }
  }
  __syncwarp();  // all have read the row
  UNROLL for (int i = 0; i < 9; ++i) {
    Place place(16 * i + part);
    *word_at(q, row, place.chunk, place.word) = pairs[i][0];
    *word_at(q, row, place.chunk + !place.distance, place.word + place.distance) = pairs[i][1];
  }
  return power_of_two(exponent);
}

// A row that is not there becomes zeros.
DEVICE void copy_row(const Arguments& args, const Split& split, u8* q, u32 row) {
  const Shapes& shapes = args.shapes;
  bool bytes = shapes.q_type >= E4M3;
  u32 part = afresh(threadIdx.x) % 16, real = row < split.rows ? 16 : 0, own = real ? row : 0;
  const u8* latent = args.q + split.offset(shapes, shapes.q, own) + 16 * part;
  const u8* rotary = args.q_rope + split.offset(shapes, shapes.q_rope, own) + 16 * part;
  u32 first = bytes ? FP8_CHUNKS + part : part;
  u8* to = q + QueryPanels::offset(row, first / 8, first % 8);
  UNROLL for (int i = 0; i < 4; ++i)
    if (i < 2 || !bytes) copy16(to + 2 * i * QueryPanels::PANEL_BYTES, latent + 256 * i, real);
  if (part < (bytes ? 4 : 8)) copy16(to + (bytes ? 4 : 8) * QueryPanels::PANEL_BYTES, rotary, real);
}

DEVICE void load_query(const Arguments& args, const Split& split, float scale, Shared& shared) {
  constexpr int AT_ONCE = SCORERS * WARPGROUP / 16;
  u32 first = afresh(threadIdx.x) / 16 - FIRST_SCORER * WARPGROUP / 16;
  ROLLED for (u32 row = first; row < ROWS; row += AT_ONCE) copy_row(args, split, shared.q, row);
  wait_for_copies();
  __syncwarp();
  ROLLED for (u32 row = first; row < ROWS; row += AT_ONCE) {
    if (args.shapes.q_type >= E4M3) widen_row(args.shapes.q_type == E4M3_FNUZ, shared.q, row);
    float gain = FAMILY == PLAIN ? 1 : convert_row(args.shapes.q_type == FP16, shared.q, row);
    if (lane() % 16 == 0) shared.gains[row] = gain * scale;
  }
  async_fence();
  sync(ALL_SCORERS, SCORERS * WARPGROUP);
}
