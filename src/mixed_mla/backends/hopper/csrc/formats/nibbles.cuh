// Nibbles with a power of two for each block. They are widened once, to e5m2 bytes with the block's ratio applied. e5m2
// is the high byte of fp16.
#pragma once
#include "formats/packed.cuh"
#include "scale_rows.cuh"

// Factors that the compiler cannot see. It would turn their products into shifts, which queue for the
// same half-rate pipe as prmt; as multiplications they run beside it.
__constant__ u32 times_128 = 128;
__constant__ u32 fp16_ones = 0x3C003C00;

// The e5m2 bytes of 0, 0.5, 1, 1.5 and of 2, 3, 4, 6, times 2^13 * scale / largest. That is exact down to a ratio
// of 2^-26; smaller ratios are raised to it.
struct Table {
  static constexpr float UNIT = -0x1p-13f;     // the values come out negated
  static constexpr int TOP_EXPONENT = 28;      // of 1 in e5m2, with its bias, at a ratio of 1
  static constexpr int LEAST_EXPONENT = 2;     // 0.5 is still a normal number
  static constexpr u32 LOW_STEP = 0x04040400;  // what doubling adds to the bytes
  static constexpr u32 HIGH_STEP = 0x04040404;
  static constexpr u32 LOW_BASE = 0x01FFFC00;  // what they would be at an exponent of 0
  static constexpr u32 HIGH_BASE = 0x0A080604;
  static constexpr u32 ONES = 0x01010101;
  static constexpr u32 MAGNITUDES = 0x77777777;

  u32 low, high, ones;

  DEVICE Table(int scale, int largest) {
    u32 exponent = max(scale + (TOP_EXPONENT - largest), LEAST_EXPONENT);
    low = exponent * LOW_STEP + LOW_BASE;
    high = exponent * HIGH_STEP + HIGH_BASE;
    ones = ONES + (largest >> BYTE_BITS);  // adds 0: a plain constant would be reloaded before every prmt
  }
  // Four nibbles as four bytes, negated: one prmt finds the magnitudes, one gives 1 for each positive nibble.
  DEVICE u32 look_up(u32 nibbles, u32 magnitudes) const {
    return permute(low, high, magnitudes) + permute(ones, ONES, nibbles) * times_128;
  }
  DEVICE void widen(u32 word, u32& first, u32& second) const {
    u32 magnitudes = word & MAGNITUDES;  // never an fp16 NaN, so a product with 1 moves its bits unchanged
    first = look_up(word, magnitudes);
    second = look_up(high_half(word), high_times(magnitudes, fp16_ones));
  }
};

// A thread of a quad widens a quarter of each of its two tokens, half a word to a step: whole latent chunks, then
// a quarter of the rotary values.
struct Nibbles : Packed {
  static constexpr bool COPIES_RUNS = true;  // it is bound by instructions, and that takes the fewest
  static constexpr bool WIDENS = true;
  static constexpr bool RELATIVE_SCORES = true;

  static constexpr int CHUNK_VALUES = 2 * CHUNK_BYTES;
  static constexpr int LATENT_CHUNKS = LATENT / CHUNK_VALUES;
  static constexpr int SIDE_CHUNKS = LATENT_CHUNKS / SIDES;
  static constexpr int WHOLE_CHUNKS = LATENT_CHUNKS / QUAD;    // of a thread
  static constexpr int SIDE_OWN = (WHOLE_CHUNKS + 1) / SIDES;  // those of one side. A lone one may be of either
  static constexpr int OWN_CHUNKS = WHOLE_CHUNKS + (ROTARY > 0);
  static constexpr int ROTARY_STEPS = ROTARY > 0 ? ROTARY / STEP : 1;  // never 0, since it divides
  static constexpr int CHUNK_STEPS = 2 * CHUNK_WORDS;  // a step takes half a word, and widens it to a word
  static constexpr int CHUNK_BLOCKS = CHUNK_VALUES / BLOCK;
  static constexpr int OWN_BLOCKS = CHUNK_BLOCKS * WHOLE_CHUNKS + (ROTARY > 0);
  static_assert(ELEMENT_BITS == 4 && CODED == WIDTH && CHUNK_VALUES % BLOCK == 0, "a chunk is whole blocks of nibbles");
  static_assert(SCALES_APART && SCALE_BYTES == WIDTH / BLOCK, "each block has a byte in `scales`");
  static_assert(LATENT_CHUNKS % QUAD == 0 && SIDE_OWN <= 2 && ROTARY % CHUNK_VALUES == 0,
                "a quad shares out the chunks");
  static_assert(ROTARY / QUAD <= BLOCK, "a thread's rotary values are of one block");

  static DEVICE float unit(const u8*) { return Table::UNIT; }
  static DEVICE void keys(u32 word, u32& first, u32& second) {
    first = permute(word, 0, 0x1404);
    second = permute(word, 0, 0x3424);
  }
  static DEVICE void values(u32 word, u32& even, u32& odd) {
    constexpr u32 HIGH_BYTES = 0xFF00FF00;
    even = permute(word, 0, 0x2404);
    odd = word & HIGH_BYTES;
  }

  // Thread t of a quad takes chunks in_side(t, i) of a side, which keeps the reads of neighbouring tokens in different
  // banks. In the second product, warp t has the same ones; but where a side is one strip, two warps share a chunk.
  static DEVICE u32 in_side(u32 t, u32 i) { return SIDE_OWN > 1 ? t % 2 + t / 2 * QUAD + 2 * i : t; }
  static DEVICE u32 own_chunk(int i) { return i / SIDE_OWN * SIDE_CHUNKS + in_side(in_quad(), i % SIDE_OWN); }
  static DEVICE u32 own_block(int i) {
    if (i >= CHUNK_BLOCKS * WHOLE_CHUNKS) return LATENT / BLOCK + in_quad() * (ROTARY / QUAD) / BLOCK;
    return CHUNK_BLOCKS * own_chunk(i / CHUNK_BLOCKS) + i % CHUNK_BLOCKS;
  }
  static DEVICE u32 first_column(u32 warp, int strip) {
    return STRIPS > 1 ? CHUNK_VALUES * in_side(warp, strip / 2) + strip % 2 * WARP_M : WARP_M * warp;
  }
  static DEVICE u32 value_offset(u32 token, u32 side, u32 strip, u32 warp) {
    return STRIPS > 1 ? widened_offset(token, side, strip, warp)
                      : widened_offset(token, 0, warp % 2, 2 * side + warp / 2);
  }

  // Chunk QUAD * i + t from the start of a widened side is the i-th from thread t of a quad.
  static DEVICE u32 widened_offset(u32 token, u32 side, u32 i, u32 t) {
    u32 line = token * LATENT + side * SIDE_COLUMNS + i / 2 * LINE_BYTES;
    u32 chunk = (i % 2 * QUAD + t) ^ (token % 2 * QUAD + token / 2 % QUAD);
    return line + chunk * CHUNK_BYTES;
  }

  // A panel holds two chunks. Each part goes to the step that widens it, and the word of the thread that does.
  static DEVICE Place query_place(u32 panel, u32 part) {
    constexpr int SIDE_PANELS = LATENT_PANELS / SIDES;
    if (panel >= LATENT_PANELS) {
      u32 step = part % ROTARY_STEPS + part / (QUAD * ROTARY_STEPS) * ROTARY_STEPS;
      return {panel, step * STEP_CHUNKS, part / ROTARY_STEPS % QUAD, false};
    }
    u32 chunk = part % PANEL_STEPS * STEP_CHUNKS;
    if (SIDE_OWN == 1)
      return {panel / 2 * 2 + part / PANEL_STEPS % 2, chunk, part / CHUNK_STEPS + panel % 2 * 2, false};
    u32 to = panel / SIDE_PANELS * SIDE_PANELS + panel % 2 * 2 + part / PANEL_STEPS % 2;
    return {to, chunk, part / CHUNK_STEPS + panel / 2 % 2 * 2, false};
  }

  // Those of the thread's blocks. `tops` gets the largest for each token.
  static DEVICE void read_scales(u32 (&scales)[OWN_BLOCKS][2], u32 (&tops)[2], const Tokens& tokens, const u8* rows) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u8* row = scale_row(rows, token(half), tokens.marks[half]);
      tops[half] = EXPONENT_BIAS + SMALLEST_EXPONENT;
      UNROLL for (int i = 0; i < OWN_BLOCKS; ++i) {
        scales[i][half] = row[own_block(i)];
        tops[half] = max(tops[half], scales[i][half]);
      }
    }
  }

  template <class Before> static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, const u8* tile,
                                                      const u8* scale_rows, u8* widened, Before before) {
    const u8* first_chunk = tile + offset(token(0), 0, own_chunk(0));
    u8* first_widened[2] = {widened + widened_offset(token(0), 0, 0, in_quad()),
                            widened + widened_offset(token(0), 0, 1, in_quad())};
    alignas(CHUNK_BYTES) u32 words[2][OWN_CHUNKS * CHUNK_WORDS], bytes[2][CHUNK_WORDS];
    auto read = [&](int i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        u32* to = words[half] + CHUNK_WORDS * i;
        if (i < WHOLE_CHUNKS) {
          *(uint4*)to =
              *(const uint4*)(first_chunk + offset(MATRIX * half, i / SIDE_OWN * SIDE_CHUNKS, i % SIDE_OWN * 2));
        } else {
          const u8* rotary = tile + offset(token(0), LATENT_CHUNKS, 0) + offset(MATRIX * half, 0, 0);
          if (ROTARY == CHUNK_VALUES) *to = ((const u32*)rotary)[in_quad()];
          if (ROTARY > CHUNK_VALUES) *(uint2*)to = ((const uint2*)rotary)[in_quad()];
        }
      }
    };
    u32 scales[OWN_BLOCKS][2], tops[2];
    int largest[2];
    read_scales(scales, tops, tokens, scale_rows);
    read(0);
    find_largest(largest, tops, tokens);

    auto decode = [&](int step, Fragment& a) {
      int chunk = step / CHUNK_STEPS;
      int block = step * CHUNK_BLOCKS / CHUNK_STEPS;
      int word = step % CHUNK_WORDS;
      if (step % CHUNK_STEPS == CHUNK_STEPS - ROUND && chunk + 1 < OWN_CHUNKS) read(chunk + 1);
      UNROLL for (int half = 0; half < 2; ++half) {
        u32* wide = bytes[half];
        if (step % 2 == 0) {
          Table(scales[block][half], largest[half]).widen(words[half][step / 2], wide[word], wide[word + 1]);
        }
        if (word == CHUNK_WORDS - 2 && step < LATENT_STEPS) {  // a chunk is whole
          u8* first = first_widened[step / CHUNK_WORDS % 2];
          *(uint4*)(first + widened_offset(MATRIX * half, 0, 2 * chunk, 0)) = *(uint4*)wide;
        }
        keys(wide[word], a[half], a[2 + half]);
      }
    };
    multiply_steps<Nibbles>(s, q, decode, before);
  }
};
