// The units in which tokens, memory and the tensor cores' operands are counted.
#pragma once
#include "base.cuh"

// In brackets, like ptx.cuh.
#include <sm90.cuh>

// Values of a token.
constexpr int LATENT = LATENT_WIDTH;
constexpr int ROTARY = ROTARY_WIDTH;
constexpr int WIDTH = LATENT + ROTARY;
constexpr int WIDEST_LATENT = 512;

constexpr int BYTE_BITS = 8;
constexpr u32 LOW_BYTE = (1 << BYTE_BITS) - 1;
constexpr int SHORT_BYTES = 2;  // a short is a bf16 or an fp16, and two make a pair
constexpr int SHORT_BITS = SHORT_BYTES * BYTE_BITS;
constexpr u32 LOW_SHORT = (1 << SHORT_BITS) - 1;
constexpr int BF16_MANTISSA_BITS = MANTISSA_BITS - SHORT_BITS;
constexpr int FP16_MANTISSA_BITS = 10;
constexpr int FP16_BIAS = 15;
constexpr u32 PAIR_MAGNITUDES = 0x7FFF7FFF;
constexpr int FP16_TOP_EXPONENT = 14;  // a value that is brought to this exponent cannot round to infinity

constexpr int WORD_BYTES = 4;
constexpr int WORD_BITS = WORD_BYTES * BYTE_BITS;
constexpr int CHUNK_BYTES = 16;  // what a thread copies at once
constexpr int LINE_BYTES = 128;  // of the caches, and of all banks of shared memory
constexpr int CHUNK_WORDS = CHUNK_BYTES / WORD_BYTES;
constexpr int LINE_CHUNKS = LINE_BYTES / CHUNK_BYTES;

constexpr int QUAD = 4;  // lanes
constexpr int QUADS = WARP / QUAD;
constexpr int WARPS = 4;  // of a warpgroup
constexpr int WARPGROUP = WARPS * WARP;

// A wgmma multiplies [MMA_M, STEP] by [STEP, N]. Its operands are made of square matrices of shorts.
constexpr int MMA_M = 64;
constexpr int WARP_M = MMA_M / WARPS;
constexpr int STEP = 16;
constexpr int MATRIX = 8;    // a side
constexpr int MATRICES = 4;  // in a warp's [WARP_M, STEP]

constexpr int TILE = MMA_M;  // tokens

// The first product goes by steps of a token's values, and the second by steps of a tile's tokens.
constexpr int STEPS = WIDTH / STEP;
constexpr int LATENT_STEPS = LATENT / STEP;
constexpr int TILE_STEPS = TILE / STEP;

// A side is half of the output's columns. The second product takes it in strips, each the M of a wgmma.
constexpr int SIDES = 2;
constexpr int SIDE_COLUMNS = LATENT / SIDES;
constexpr int STRIPS = SIDE_COLUMNS / MMA_M;
static_assert(STRIPS * MMA_M * SIDES == LATENT, "each side of the latent values is whole strips");
