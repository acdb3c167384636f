// The scorers load a split's query as wgmma's operand: in the tokens' type, and in the order in which they decode.
#pragma once
#include "consumer.cuh"

// Where the pairs 2 * unit and 2 * unit + 1 of a row go: the chunk, and the word in it, of the first.
// The second is `distance` words later in that chunk, or with a distance of 0 in the same word of the next.
struct Place {
  u32 chunk, word, distance;
  DEVICE Place(u32 unit) {
    bool rotary = unit >= LATENT / 4;
    if (FAMILY == PLAIN || (FAMILY == FP8_BLOCK && rotary)) chunk = unit / 2, word = unit % 2 * 2, distance = 1;
    else if (FAMILY != MXFP4) chunk = unit / 4 * 2, word = unit % 4, distance = 0;
    else if (rotary) chunk = 64 + unit % 4 * 2, word = unit / 4 % 4, distance = 0;
    else chunk = unit / 64 * 32 + unit / 16 % 2 * 16 + unit % 8 * 2, word = unit / 8 % 2 + unit / 32 % 2 * 2, distance = 0;
  }
};

// 16 lanes share a row; each has 9 units of 4 values. Returns a true value over a stored one.
DEVICE float convert_row(Type type, u8* q, u32 row) {
  auto word_at = [&](u32 chunk, u32 word) { return (u32*)(q + QueryPanels::offset(row, chunk / 8, chunk % 8)) + word; };
  u32 part = lane() % 16, pairs[9][2];
  bool fp16 = type == FP16 || (FAMILY == PLAIN && IN_FP16);
  if (type >= E4M3) {
    UNROLL for (int i = 0; i < 9; ++i) {
      u32 word = *word_at(4 * i + part / 4, part % 4);
      auto value = [&](int j) { return fp8_to_float(type == E4M3_FNUZ, word >> 8 * j & 0xFF); };
      UNROLL for (int j = 0; j < 2; ++j) pairs[i][j] = pack(FAMILY == PLAIN && IN_FP16, value(2 * j), value(2 * j + 1));
    }
  } else {
    UNROLL for (int i = 0; i < 9; ++i) {
      uint2 both = *(uint2*)word_at(8 * i + part / 2, part % 2 * 2);
      pairs[i][0] = both.x, pairs[i][1] = both.y;
    }
  }
  int exponent = 0;
  if (FAMILY != PLAIN && !fp16) {  // bf16 fits fp16 once the row's largest value is brought to 2^14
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
#ifdef KEYS_IMAD
  if (FAMILY == MXFP4) UNROLL for (int i = 0; i < 9; ++i) { u32 a = pairs[i][0], b = pairs[i][1]; pairs[i][0] = permute(a, b, 0x5410), pairs[i][1] = permute(a, b, 0x7632); }
#endif
  __syncwarp();  // all have read the row
  UNROLL for (int i = 0; i < 9; ++i) {
    Place place(16 * i + part);
    *word_at(place.chunk, place.word) = pairs[i][0];
    *word_at(place.chunk + !place.distance, place.word + place.distance) = pairs[i][1];
  }
  return power_of_two(exponent);
}

// The same 16 lanes. A row that is not there becomes zeros, and one of fp8 fills the first 4.5 panels.
DEVICE void copy_row(const Arguments& args, const Split& split, u8* q, u32 row) {
  const Shapes& shapes = args.shapes;
  bool bytes = shapes.q_type >= E4M3;
  u32 part = lane() % 16, real = row < split.rows ? 16 : 0, own = real ? row : 0;
  const u8* latent = args.q + split.offset(shapes, shapes.q, own) + 16 * part;
  const u8* rotary = args.q_rope + split.offset(shapes, shapes.q_rope, own) + 16 * part;
  u8* to = q + QueryPanels::offset(row, part / 8, part % 8);
  UNROLL for (int i = 0; i < 4; ++i)
    if (i < 2 || !bytes) copy16(to + 2 * i * QueryPanels::PANEL_BYTES, latent + 256 * i, real);
  if (part < (bytes ? 4 : 8)) copy16(to + (bytes ? 4 : 8) * QueryPanels::PANEL_BYTES, rotary, real);
}

DEVICE void load_query(const Arguments& args, const Split& split, float scale, Shared& shared) {
  constexpr int AT_ONCE = SCORERS * WARPGROUP / 16;
  u32 first = threadIdx.x / 16 - FIRST_SCORER * WARPGROUP / 16;
  ROLLED for (u32 row = first; row < ROWS; row += AT_ONCE) copy_row(args, split, shared.q, row);
  wait_for_copies();
  __syncwarp();
  ROLLED for (u32 row = first; row < ROWS; row += AT_ONCE) {
    float gain = FAMILY == PLAIN && args.shapes.q_type < E4M3 ? 1 : convert_row(args.shapes.q_type, shared.q, row);
    if (lane() % 16 == 0) shared.gains[row] = gain * scale;
  }
  async_fence();
  sync(ALL_SCORERS, SCORERS * WARPGROUP);
}
