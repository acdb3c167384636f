// A byte for each value, so that a chunk is a step. Both products decode the tile, each for itself.
#pragma once
#include "formats/packed.cuh"

// F is the format. Its keys(word, first, second) makes two pairs of four neighbouring values of a token.
template <class F> struct Bytes : Packed {
  static_assert(ELEMENT_BITS == BYTE_BITS && !SCALES_APART, "a token is bytes, with any block scales inside it");

  static constexpr int LOAD_CHUNKS = 2;  // of each of a warp's tokens, in one load_matrices
  static constexpr int RUN_CHUNKS = 2 * LOAD_CHUNKS;
  static constexpr int CODED_STEPS = CODED / STEP;
  static constexpr int CODED_LOADS = CODED_STEPS / LOAD_CHUNKS;
  static constexpr int LOADS = CODED_LOADS + STEPS - CODED_STEPS;  // rotary values that are shorts take one a step
  static constexpr int SCALE_CHUNKS = SCALE_BYTES / CHUNK_BYTES;
  static_assert(CODED_STEPS % RUN_CHUNKS == 0 && SCALE_BYTES % CHUNK_BYTES == 0,
                "the codes are whole runs of chunks, and the scales whole chunks");
  static_assert(STRIPS == RUN_CHUNKS, "a warp has one run of chunks of each side, which needs 512 latent values");

  // e4m3fn, for which there is an instruction.
  static DEVICE void keys(u32 word, u32& first, u32& second) { e4m3_to_fp16(word, first, second); }
  static DEVICE void values(u32 word, u32& even, u32& odd) { e4m3_to_fp16(permute(word, 0, 0x3120), even, odd); }

  static DEVICE Place query_place(u32 panel, u32 part) {
    return {panel, part / QUAD * STEP_CHUNKS, part % QUAD, false};
  }
  static DEVICE u32 first_column(u32 warp, int strip) { return STRIPS * WARP_M * warp + WARP_M * strip; }
  static DEVICE u32 value_offset(u32 token, u32 side, u32 strip, u32 warp) {
    return F::offset(token, WARPS * STRIPS * side + STRIPS * warp, strip);
  }

  template <class Before>
  static DEVICE void multiply(Scores& s, Tokens&, const u8* q, const u8* tile, const u8*, u8*, Before before) {
    constexpr int AHEAD = ROUND / LOAD_CHUNKS;
    Fragment words[LOADS];
    u32 token = WARP_M * warp() + lane() % WARP_M;
    u32 second = lane() / WARP_M;
    const u8* rows[2] = {tile + F::offset(token, 0, second), tile + F::offset(token, 0, LOAD_CHUNKS + second)};
    auto read = [&](int i) {
      int past_scales = i >= CODED_LOADS ? SCALE_CHUNKS : 0;
      load_matrices(words[i], rows[i % 2] + (i / 2 * RUN_CHUNKS + past_scales) * CHUNK_BYTES);
    };
    auto decode = [&](int step, Fragment& a) {
      bool shorts = CODED < WIDTH && step >= CODED_STEPS;
      int i = shorts ? step - (CODED_STEPS - CODED_LOADS) : step / LOAD_CHUNKS;
      if ((shorts || step % LOAD_CHUNKS == 0) && i + AHEAD < LOADS) read(i + AHEAD);
      UNROLL for (int half = 0; half < 2; ++half) {
        if (shorts) {
          a[half] = words[i][half];
          a[2 + half] = words[i][2 + half];
        } else {
          F::keys(words[i][step % LOAD_CHUNKS * 2 + half], a[half], a[2 + half]);
        }
      }
    };
    UNROLL for (int i = 0; i < AHEAD; ++i) {
      read(i);
    }
    multiply_steps<F>(s, q, decode, before);
  }
};

// For tokens that are an odd count of half lines. Shuffling each run of chunks puts the same chunk of 8 neighbouring
// tokens in different banks.
template <class F> struct ShuffledBytes : Bytes<F> {
  using Bytes<F>::RUN_CHUNKS;
  static_assert(TOKEN_BYTES % (RUN_CHUNKS * CHUNK_BYTES) == 0, "no chunk is shuffled out of its token");

  static DEVICE u32 offset(u32 token, u32 first, u32 low) {
    return Packed::offset(token, first, low ^ token / 2 % RUN_CHUNKS);
  }
};
