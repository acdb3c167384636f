// What every format has. A format's file defines `Format`, from Plain or Packed, and is compiled with its
// description in formats/description.py:
//   TOKEN_BYTES      of a token in `data`
//   SEPARABLE_BYTES  the last of those, which may lie apart as `rope`
//   CODED            how many of a token's values are codes of ELEMENT_BITS
//   ONE_SCALE        whether one float32 multiplies every token
//   BLOCK            values that share a scale, or 0
//   SCALE_BYTES      of a token's block scales
//   SCALES_APART     whether those lie in `scales`
//
// Beside the traits below, a format has:
//   IN_FP16                    whether wgmma's operands are fp16; bf16 if not
//   offset(token, first, low)  where chunk `first + low` is in a tile, with `low` below LINE_CHUNKS
//   skew(token)                the chunk of its line at which a token starts
//   LINES                      that a token can touch
//   first_column(warp, strip)  the first of the WARP_M columns of a side that a warp has in a strip
#pragma once
#include "arguments.cuh"
#include "fragments.cuh"
#include "operands.cuh"

static_assert(TOKEN_BYTES % CHUNK_BYTES == 0 && SEPARABLE_BYTES % CHUNK_BYTES == 0, "tokens are copied in chunks");

constexpr int TAIL = CODED < LATENT ? LATENT - CODED : 0;  // latent values that are stored as rotary ones

struct Common {
  static constexpr int CHUNKS = TOKEN_BYTES / CHUNK_BYTES;
  static constexpr int SEPARABLE_CHUNKS = SEPARABLE_BYTES / CHUNK_BYTES;

  // Tokens pass through registers on their way to the tensor cores. Packed says what that takes.
  static constexpr bool DECODES = false;
  // Where a whole tile is one run of bytes, and its scales another, one thread copies them as such.
  static constexpr bool COPIES_RUNS = false;
  // The scorers leave each latent value as a byte for the accumulators, which never read the tile.
  static constexpr bool WIDENS = false;
  // How many ratios of each token the scorers leave for the accumulators to apply. See Tokens.
  static constexpr int RATIOS = 0;
  // The first product is in units of each token's largest scale.
  static constexpr bool RELATIVE_SCORES = false;
  // A thread's two columns of a strip are a MATRIX apart, and not neighbours.
  static constexpr bool COLUMNS_APART = true;
  // The format makes the second product's operands itself, and not from a byte for each value.
  static constexpr bool HAS_STRIPS = false;
  // The rotary values stay bf16 among fp16 operands.
  static constexpr bool ROTARY_IN_BF16 = false;

  // A cached value over its decoded one, but for block scales.
  static DEVICE float unit(const u8* scales) { return ONE_SCALE ? *(const float*)scales : 1; }
};
