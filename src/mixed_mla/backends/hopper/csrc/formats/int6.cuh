// Six-bit codes with a ratio for each block. Three chunks make a block, and a short of each makes eight values, a
// MATRIX apart. So the same instructions decode a pair of neighbouring values for the first product, and one of
// neighbouring tokens for the second. A code times its ratio is exact in fp16.
#pragma once
#include "formats/packed.cuh"

// A pair of ratios, and what it makes of a block's shorts.
struct Sextets {
  static constexpr int CHUNKS = 3;
  static constexpr u32 CODES = 0x03F003F0;       // where a code goes in an fp16 of
  static constexpr u32 SIXTY_FOUR = 0x54085408;  // 64.5
  static constexpr u32 MINUS_96 = 0xD600D600;
  static constexpr u32 HIGH_BITS = 0x03C003C0;  // of a code there

  u32 ratios, offsets;

  Sextets() = default;
  DEVICE Sextets(u32 ratios) : ratios(ratios), offsets(times_fp16(ratios, MINUS_96)) {}

  // Of the eight values, the i-th.
  DEVICE u32 pair(const u32 (&words)[CHUNKS], int i) const {
    u32 codes = i < 2 * CHUNKS ? words[i / 2] >> i % 2 * ELEMENT_BITS
                               : choose_bits(HIGH_BITS, words[i % 2] << 6, words[2] << (i % 2 ? 2 : 4));
    return fma_fp16(choose_bits(CODES, codes, SIXTY_FOUR), ratios, offsets);
  }
};

struct Format : Shuffled {
  static constexpr bool RELATIVE_SCORES = true;
  static constexpr bool COLUMNS_APART = true;
  static constexpr bool HAS_STRIPS = true;
  static constexpr int BLOCKS = WIDTH / BLOCK;
  static constexpr int RATIOS = LATENT / BLOCK;
  static constexpr int SCALES_AT = BLOCKS * Sextets::CHUNKS;  // a chunk: the ratios, and in its last byte the exponent
  static constexpr int RATIO_SHIFT = 6;                       // from a byte to an fp16
  static_assert(BLOCK == ROUND * STEP && BLOCK * WARPS == SIDE_COLUMNS, "a round takes a block, and a warp one a side");
  static_assert(!SCALES_APART && SCALE_BYTES == CHUNK_BYTES);

  static DEVICE Place query_place(u32 panel, u32 part) { return {panel, part / 2, part % 2 * 2, true}; }
  static DEVICE u32 first_column(u32 warp, int strip) { return BLOCK * warp + WARP_M * strip; }

  template <class Before>
  static DEVICE void multiply(Scores& s, Tokens& tokens, const u8* q, const u8* tile, const u8*, u8*, Before before) {
    constexpr int LOAD_CHUNKS = 2;  // of each of a warp's tokens, in one load_matrices
    constexpr int LOADS = (SCALES_AT + 1) / LOAD_CHUNKS;
    constexpr int RUN_LOADS = SKEW_STEP > LOAD_CHUNKS ? SKEW_STEP / LOAD_CHUNKS : 1;  // the shuffle stays in these
    Fragment words[LOADS];
    const u8* rows[RUN_LOADS];
    UNROLL for (int i = 0; i < RUN_LOADS; ++i) {
      rows[i] = tile + offset(WARP_M * warp() + lane() % WARP_M, 0, LOAD_CHUNKS * i + lane() / WARP_M);
    }
    auto read = [&](int block) {  // the loads that it is the first to need
      UNROLL for (int i = 0; i < LOADS; ++i) {
        if (i * LOAD_CHUNKS / Sextets::CHUNKS != block) continue;
        load_matrices(words[i], rows[i % RUN_LOADS] + i / RUN_LOADS * RUN_LOADS * LOAD_CHUNKS * CHUNK_BYTES);
      }
    };
    alignas(CHUNK_BYTES) u32 scales[2][CHUNK_WORDS];
    UNROLL for (int half = 0; half < 2; ++half) {
      *(uint4*)scales[half] = *(const uint4*)(tile + offset(token(half), 0, SCALES_AT));
    }
    read(0);
    UNROLL for (int half = 0; half < 2; ++half) {
      tokens.exponents[half] = int(scales[half][CHUNK_WORDS - 1] >> (WORD_BITS - BYTE_BITS)) + SMALLEST_EXPONENT;
      if (tokens.exponents[half] > EXPONENT_BIAS) tokens.marks[half] = NAN_BITS;
    }
    UNROLL for (int i = 0; i < RATIOS / QUAD; ++i) {
      tokens.ratios[i] = (permute(scales[0][i], scales[1][i], 0x0400 + 0x0101 * in_quad()) & 0x00FF00FF) << RATIO_SHIFT;
    }

    auto decode = [&](int step, Fragment& a) {
      int block = step / ROUND;
      if (step % ROUND == 0) read(block + 1);
      UNROLL for (int half = 0; half < 2; ++half) {
        Sextets sextets(permute(scales[half][block / WORD_BYTES], 0, 0x4040 + 0x0101 * (block % WORD_BYTES))
                        << RATIO_SHIFT);
        u32 own[Sextets::CHUNKS];
        UNROLL for (int j = 0; j < Sextets::CHUNKS; ++j) {
          int chunk = Sextets::CHUNKS * block + j;
          own[j] = words[chunk / LOAD_CHUNKS][chunk % LOAD_CHUNKS * 2 + half];
        }
        a[half] = sextets.pair(own, step % ROUND * 2);
        a[2 + half] = sextets.pair(own, step % ROUND * 2 + 1);
      }
    };
    multiply_steps<Format>(s, q, decode, before);
  }

  // A warp's block of each side, as operands. Its matrices go by chunks, then by eights of tokens, and then by sides.
  template <int SIDE_COUNT> struct Strips {
    static constexpr int EIGHTS = SIDE_COUNT * TILE / MATRIX;
    static constexpr int LOADS = EIGHTS * Sextets::CHUNKS / MATRICES;
    static constexpr int LEAD = MOST_ROWS ? 1 : STRIPS;  // products from a load to its first use

    Fragment words[LOADS];
    u32 ratios[EIGHTS];
    const u8* rows[Sextets::CHUNKS];
    const u32* all_ratios;

    DEVICE Strips(const u8* tile, const u16 (&of_blocks)[RATIOS][TILE], u32 first_side) {
      u32 block = WARPS * first_side + warp();
      all_ratios = (const u32*)of_blocks[block] + in_quad();
      UNROLL for (int i = 0; i < Sextets::CHUNKS; ++i) {
        u32 matrix = MATRICES * i + lane() / MATRIX;
        u32 token = matrix / Sextets::CHUNKS * MATRIX + lane() % MATRIX;
        rows[i] = tile + offset(token, 0, Sextets::CHUNKS * block + matrix % Sextets::CHUNKS);
      }
      read(0);
    }

    // What a step is the first to need. Steps count on through the sides.
    DEVICE void read(int step) {
      int side = step / TILE_STEPS;
      UNROLL for (int i = 0; i < LOADS; ++i) {
        if (i * MATRICES / (2 * Sextets::CHUNKS) != step) continue;
        u32 later = offset(step % TILE_STEPS / 2 * 2 * STEP, side * WARPS * Sextets::CHUNKS, 0);
        load_transposed(words[i], rows[i % Sextets::CHUNKS] + later);
      }
      UNROLL for (int eight = 2 * step; eight < 2 * step + 2 && eight < EIGHTS; ++eight) {
        ratios[eight] = all_ratios[side * WARPS * TILE / 2 + eight % (TILE / MATRIX) * QUAD];
      }
    }

    // The strip that needs all three chunks comes first, which frees their registers sooner.
    static DEVICE int strip(int product) { return (product + STRIPS - 1) % STRIPS; }

    DEVICE void decode(int product, Fragment& a) {
      int step = product / STRIPS;
      if (product % STRIPS == STRIPS - LEAD) read(step + 1);
      UNROLL for (int later = 0; later < 2; ++later) {
        Sextets sextets(ratios[2 * step + later]);
        u32 own[Sextets::CHUNKS];
        UNROLL for (int j = 0; j < Sextets::CHUNKS; ++j) {
          int matrix = (2 * step + later) * Sextets::CHUNKS + j;
          own[j] = words[matrix / MATRICES][matrix % MATRICES];
        }
        a[2 * later] = sextets.pair(own, 2 * strip(product));
        a[2 * later + 1] = sextets.pair(own, 2 * strip(product) + 1);
      }
    }
  };
};
