// The scorers load a split's query as wgmma's operand: in the tokens' type, and in the order in which they decode.
#pragma once
#include "consumer.cuh"

// A row has 16 parts in each of its 9 panels, of two pairs each. This is where the first pair of a part goes. The
// second is a word later in that chunk if they are `together`, and if not in the same word of the next chunk.
struct Place {
  u32 panel, chunk, word;
  bool together;
  DEVICE Place(u32 from, u32 part) : panel(from), together(FAMILY == FP8_BLOCK && from == 8) {
    if (together) chunk = part / 2, word = part % 2 * 2;
    else if (FAMILY != MXFP4) chunk = part / 4 * 2, word = part % 4;
    else if (from == 8) chunk = part % 4 * 2, word = part / 4;
    else panel = from / 4 * 4 + from % 2 * 2 + part / 4 % 2, chunk = part % 4 * 2, word = part / 8 + from / 2 % 2 * 2;
  }
};

DEVICE u32* word_at(u8* q, u32 row, u32 panel, u32 chunk, u32 word) { return (u32*)(q + QueryPanels::offset(row, panel, chunk)) + word; }

// 16 lanes share a row. A row of fp8 is copied to the second half of its place,
// and grows from there to 16 bits.
constexpr u32 FP8_CHUNKS = WIDTH / 16;
DEVICE void widen_row(bool fnuz, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % 16;
  ROLLED for (u32 i = 0; i < 9; ++i) {
    u32 chunk = FP8_CHUNKS + 4 * i + part / 4, word = *word_at(q, row, chunk / 8, chunk % 8, part % 4);
    __syncwarp();
    ROLLED for (u32 j = 0; j < 2; ++j, word >>= 16)
      *word_at(q, row, i, part / 2, part % 2 * 2 + j) =
          pack(FAMILY == PLAIN && IN_FP16, fp8_to_float(fnuz, word & 0xFF), fp8_to_float(fnuz, word >> 8 & 0xFF));
  }
}

// Returns a true value over a stored one.
DEVICE float convert_row(bool fp16, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % 16, pairs[9][2];
  UNROLL for (int i = 0; i < 9; ++i) {
    uint2 both = *(uint2*)word_at(q, row, i, part / 2, part % 2 * 2);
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
    Place place(i, part);
    *word_at(q, row, place.panel, place.chunk, place.word) = pairs[i][0];
    *word_at(q, row, place.panel, place.chunk + !place.together, place.word + place.together) = pairs[i][1];
  }
  return power_of_two(exponent);
}

constexpr u32 ROWS_AT_ONCE = SCORERS * WARPGROUP / 16, ROW_TURNS = ROWS / ROWS_AT_ONCE;

// Lane i of the 16 finds their i-th row. A row that is not there becomes zeros.
DEVICE void copy_rows(const Arguments& args, const Split& split, u8* q, u32 first_row) {
  const Shapes& shapes = args.shapes;
  bool bytes = shapes.q_type >= E4M3;
  u32 part = afresh(threadIdx.x) % 16, first = bytes ? FP8_CHUNKS + part : part;
  u32 rows = split.rows, own = first_row + part % ROW_TURNS * ROWS_AT_ONCE;
  own = own < rows ? own : 0;
  i64 offsets[2] = {split.offset(shapes, shapes.q, own), split.offset(shapes, shapes.q_rope, own)};
  u8* to = q + QueryPanels::offset(first_row, first / 8, first % 8);
  ROLLED for (u32 turn = 0; turn < ROW_TURNS; ++turn, to += QueryPanels::offset(ROWS_AT_ONCE, 0, 0)) {
    auto offset = [&](int i) { return (ROW_TURNS > 1 ? __shfl_sync(~0u, offsets[i], turn, 16) : offsets[i]) + 16 * part; };
    const u8 *latent = args.q + offset(0), *rotary = args.q_rope + offset(1);
    u32 real = first_row + turn * ROWS_AT_ONCE < rows ? 16 : 0;
    UNROLL for (int i = 0; i < 4; ++i)
      if (i < 2 || !bytes) copy16(to + 2 * i * QueryPanels::PANEL_BYTES, latent + 256 * i, real);
    if (part < (bytes ? 4 : 8)) copy16(to + (bytes ? 4 : 8) * QueryPanels::PANEL_BYTES, rotary, real);
  }
}

DEVICE void load_query(const Arguments& args, const Split& split, float scale, Shared& shared) {
  u32 first = afresh(threadIdx.x) / 16 - FIRST_SCORER * WARPGROUP / 16;
  copy_rows(args, split, shared.q, first);
  wait_for_copies();
  __syncwarp();
  if (args.shapes.q_type >= E4M3)
    ROLLED for (u32 row = first; row < ROWS; row += ROWS_AT_ONCE) widen_row(args.shapes.q_type == E4M3_FNUZ, shared.q, row);
  ROLLED for (u32 row = first; row < ROWS && !UPRIGHT; row += ROWS_AT_ONCE) {
    float gain = FAMILY == PLAIN ? 1 : convert_row(args.shapes.q_type == FP16, shared.q, row);
    if (lane() % 16 == 0) shared.gains[row] = gain * scale;
  }
  async_fence();
  sync(ALL_SCORERS, SCORERS * WARPGROUP);
}
