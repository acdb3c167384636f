// The scorers load a split's query as wgmma's operand: in the tokens' type, and in the order in which they decode.
#pragma once
#include "shared.cuh"

// Lanes share a row. Each has a part of each panel: two pairs, which are half of a chunk.
constexpr int PART_PAIRS = 2;
constexpr int PARTS = PANEL_COLUMNS / (2 * PART_PAIRS);
constexpr int CHUNK_PARTS = CHUNK_WORDS / PART_PAIRS;
constexpr u32 ROWS_AT_ONCE = SCORERS * WARPGROUP / PARTS;
constexpr u32 ROW_TURNS = ROWS / ROWS_AT_ONCE;
static_assert(ROWS % ROWS_AT_ONCE == 0 && ROW_TURNS <= PARTS, "a row's lanes find one row each for all their turns");

// A row of bytes is copied to the second half of its place, from this chunk on, and grows from there to shorts.
constexpr u32 BYTES_AT = PANELS * PANEL_COLUMNS / CHUNK_BYTES;

DEVICE u32* word_at(u8* q, u32 row, u32 panel, u32 chunk, u32 word) {
  return (u32*)(q + QueryPanels::offset(row, panel, chunk)) + word;
}

// Of the lanes that share rows, the i-th finds the row of turn i. A row that is not there becomes zeros, and
// so does the end of a panel that the rotary values do not fill.
DEVICE void copy_rows(const Arguments& args, const Split& split, u8* q, u32 first_row) {
  constexpr int SWEEP_BYTES = PARTS * CHUNK_BYTES;  // that a row's lanes copy at once
  constexpr int SWEEP_PANELS = SWEEP_BYTES / LINE_BYTES;
  constexpr int SWEEPS = LATENT * SHORT_BYTES / SWEEP_BYTES;
  static_assert(LATENT * SHORT_BYTES % SWEEP_BYTES == 0 && LATENT % LINE_BYTES == 0,
                "the latent values are whole sweeps, and even as bytes whole lines");
  const Shapes& shapes = args.shapes;
  bool bytes = shapes.q_type >= E4M3;
  u32 part = afresh(threadIdx.x) % PARTS;
  auto among = [&](int values) { return part < (bytes ? values / CHUNK_BYTES : values * SHORT_BYTES / CHUNK_BYTES); };
  u32 first = bytes ? BYTES_AT + part : part;
  u32 rows = split.rows;
  u32 own = first_row + part % ROW_TURNS * ROWS_AT_ONCE;
  own = own < rows ? own : 0;
  i64 offsets[2] = {split.offset(shapes, shapes.q, own), split.offset(shapes, shapes.q_rope, own)};
  u8* to = q + QueryPanels::offset(first_row, first / LINE_CHUNKS, first % LINE_CHUNKS);
  ROLLED for (u32 turn = 0; turn < ROW_TURNS; ++turn, to += QueryPanels::offset(ROWS_AT_ONCE, 0, 0)) {
    auto offset = [&](int i) {
      return (ROW_TURNS > 1 ? __shfl_sync(ALL_LANES, offsets[i], turn, PARTS) : offsets[i]) + CHUNK_BYTES * part;
    };
    const u8* latent = args.q + offset(0);
    const u8* rotary = args.q_rope + offset(1);
    u32 real = first_row + turn * ROWS_AT_ONCE < rows ? CHUNK_BYTES : 0;
    UNROLL for (int i = 0; i < SWEEPS; ++i) {
      if (SWEEPS == 1 ? among(LATENT) : i < SWEEPS / SHORT_BYTES || !bytes) {
        copy16(to + SWEEP_PANELS * i * QueryPanels::PANEL_BYTES, latent + SWEEP_BYTES * i, real);
      }
    }
    if (ROTARY > 0 && among(PANEL_COLUMNS)) {
      if (ROTARY < PANEL_COLUMNS && !among(ROTARY)) real = 0;
      copy16(to + (bytes ? LATENT_PANELS / SHORT_BYTES : LATENT_PANELS) * QueryPanels::PANEL_BYTES, rotary, real);
    }
  }
}

// What a row of bytes becomes. If bf16, it is the tokens' type, or convert_row follows.
// Scorers that apply block scales have no register for a second way.
constexpr bool BYTES_TO_FP16 = Format::IN_FP16 && (ONE_SCALE || !Format::DECODES);

DEVICE bool arrives_in_fp16(const Shapes& shapes) {
  return shapes.q_type == FP16 || (BYTES_TO_FP16 && shapes.q_type >= E4M3);
}

DEVICE u32 bytes_of_part(u8* q, u32 row, u32 panel, u32 part) {
  constexpr int PANEL_CHUNKS = PANEL_COLUMNS / CHUNK_BYTES;  // of bytes
  u32 chunk = BYTES_AT + PANEL_CHUNKS * panel + part / CHUNK_WORDS;
  return *word_at(q, row, chunk / LINE_CHUNKS, chunk % LINE_CHUNKS, part % CHUNK_WORDS);
}

// In little code.
DEVICE void widen_row(bool fnuz, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % PARTS;
  ROLLED for (u32 panel = 0; panel < PANELS; ++panel) {
    u32 word = bytes_of_part(q, row, panel, part);
    __syncwarp();
    ROLLED for (u32 j = 0; j < PART_PAIRS; ++j, word >>= SHORT_BITS) {
      u32 pair =
          pack(BYTES_TO_FP16, fp8_to_float(fnuz, word & LOW_BYTE), fp8_to_float(fnuz, word >> BYTE_BITS & LOW_BYTE));
      *word_at(q, row, panel, part / CHUNK_PARTS, part % CHUNK_PARTS * PART_PAIRS + j) = pair;
    }
  }
}

// In little time, for where a thread has several rows and an instruction does it.
DEVICE void widen_e4m3_row(u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % PARTS;
  u32 words[PANELS];
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    words[panel] = bytes_of_part(q, row, panel, part);
  }
  __syncwarp();
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    uint2 both;
    e4m3_to_fp16(words[panel], both.x, both.y);
    *(uint2*)word_at(q, row, panel, part / CHUNK_PARTS, part % CHUNK_PARTS * PART_PAIRS) = both;
  }
}

constexpr int FARTHEST_EXPONENT = 100;  // of a true value over a stored one

// Where all tokens have one scale, rows share this exponent unless they would overflow fp16. What they lose to
// underflow moves no score by more than 2^-14.
DEVICE int usual_exponent(const Arguments& args, float scale) {
  constexpr int GAIN_EXPONENT = -8;
  if (arrives_in_fp16(args.shapes)) return 0;
  int own = int((__float_as_uint(scale) & MAGNITUDE_BITS) >> MANTISSA_BITS) - EXPONENT_BIAS;
  return min(max(GAIN_EXPONENT - own, -FARTHEST_EXPONENT), FARTHEST_EXPONENT);
}

// To fp16, in the format's order. Returns the exponent of a true value over a stored one.
template <class F> DEVICE int convert_row(bool fp16, int least, u8* q, u32 row) {
  u32 part = afresh(threadIdx.x) % PARTS;
  u32 pairs[PANELS][PART_PAIRS];
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    uint2 both = *(uint2*)word_at(q, row, panel, part / CHUNK_PARTS, part % CHUNK_PARTS * PART_PAIRS);
    pairs[panel][0] = both.x;
    pairs[panel][1] = both.y;
  }
  int exponent = 0;
  if (!fp16) {  // bf16 fits fp16 once the row's largest value is brought to FP16_TOP_EXPONENT
    u32 top = 0;
    UNROLL for (int i = 0; i < PANELS * PART_PAIRS; ++i) {
      top = max_halves(top, pairs[i / PART_PAIRS][i % PART_PAIRS] & PAIR_MAGNITUDES);
    }
    top = max(top >> SHORT_BITS, top & LOW_SHORT);
    UNROLL for (int step = 1; step < PARTS; step *= 2) {
      top = max(top, __shfl_xor_sync(ALL_LANES, top, step));
    }
    exponent = max(int(top >> BF16_MANTISSA_BITS) - EXPONENT_BIAS - FP16_TOP_EXPONENT, least);
    float gain = power_of_two(-exponent);
    UNROLL for (int i = 0; i < PANELS * PART_PAIRS; ++i) {
      u32& pair = pairs[i / PART_PAIRS][i % PART_PAIRS];
      bool to_fp16 = !F::ROTARY_IN_BF16 || i < CODED / PANEL_COLUMNS * PART_PAIRS;
      pair = pack(to_fp16, unpack(false, pair, 0) * gain, unpack(false, pair, 1) * gain);
    }
  }
  __syncwarp();  // all have read the row
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    auto place = F::query_place(panel, part);
    *word_at(q, row, place.panel, place.chunk, place.word) = pairs[panel][0];
    *word_at(q, row, place.panel, place.chunk + !place.together, place.word + place.together) = pairs[panel][1];
  }
  return exponent;
}

// With ONE_GAIN, returns whether all rows have the usual exponent.
template <class F = Format>
DEVICE bool load_query(const Arguments& args, const Split& split, float scale, Shared& shared) {
  u32 first = afresh(threadIdx.x) / PARTS - FIRST_SCORER * WARPGROUP / PARTS;
  copy_rows(args, split, shared.q, first);
  wait_for_copies();
  __syncwarp();
  if (args.shapes.q_type >= E4M3) {
    ROLLED for (u32 row = first; row < ROWS; row += ROWS_AT_ONCE) {
      if (BYTES_TO_FP16 && MOST_ROWS && args.shapes.q_type == E4M3) {
        widen_e4m3_row(shared.q, row);
      } else {
        widen_row(args.shapes.q_type == E4M3_FNUZ, shared.q, row);
      }
    }
  }
  int least = ONE_GAIN ? usual_exponent(args, scale) : -FARTHEST_EXPONENT;
  bool unusual = false;
  if constexpr (!UPRIGHT) {
    ROLLED for (u32 row = first; row < ROWS; row += ROWS_AT_ONCE) {
      int exponent = 0;
      if constexpr (F::DECODES) exponent = convert_row<F>(arrives_in_fp16(args.shapes), least, shared.q, row);
      if (lane() % PARTS == 0) shared.gains[row] = power_of_two(exponent) * scale;
      unusual |= exponent != least;
    }
  }
  async_fence();
  if constexpr (ONE_GAIN) return !sync_any(ALL_SCORERS, SCORERS * WARPGROUP, unusual);
  sync(ALL_SCORERS, SCORERS * WARPGROUP);
  return false;
}
