// The first product: s[64 tokens, ROWS] = K @ q^T, over one side's half of the columns.
// Where tokens are decoded, it runs in rounds: one decodes while the last one multiplies.
#pragma once
#include "consumer.cuh"

constexpr int SUMS = SCORES_BY_ROWS ? SCORES : 2 * SCORES;

DEVICE void multiply_plain(float (&s)[SUMS], const u8* tile, const u8* q) {
  constexpr int STEPS = SCORES_BY_ROWS ? 4 : 2;  // of each panel's 4
  u32 own = SCORES_BY_ROWS ? 0 : side() * 64;
  u64 keys = advance(Panels<TILE>::operand(tile), own);
  u64 query = advance(QueryPanels::operand(q), SCORES_BY_ROWS ? side() * ROWS / 2 * 128 : own);
  async_fence();
  wgmma_begin();
  UNROLL for (int i = 0; i < 9 * STEPS; ++i) {
    int step = i / STEPS * 4 + i % STEPS;
    wgmma_shared<IN_FP16, false>(s, advance(keys, Panels<TILE>::step_offset(step)),
                                 advance(query, QueryPanels::step_offset(step)), i);
  }
  wgmma_commit();
}

// Round 0 to 3 are a panel each of the side's latent values, and round 4 is half of the rotary panel.
template <bool ROUND_IN_FP16 = true> DEVICE void multiply_round(float (&s)[SUMS], u32 (&a)[4][4], const u8* q, int round) {
  const int steps = round < 4 ? 4 : 2;
  u32 own = round < 4 ? side() * 4 * QueryPanels::PANEL_BYTES : side() * 64;
  u64 query = advance(QueryPanels::operand(q), own + (round < 4 ? round : 8) * QueryPanels::PANEL_BYTES);
  UNROLL for (int i = 0; i < steps; ++i) pin(a[i]);
  wgmma_begin();
  UNROLL for (int i = 0; i < steps; ++i) wgmma<ROUND_IN_FP16>(s, a[i], advance(query, 32 * i), round || i);
  wgmma_commit();
}

DEVICE void scale_tokens(float (&s)[SUMS], const float (&factors)[2]) {
  wgmma_wait<0>();
  pin(s);
  UNROLL for (int i = 0; i < SUMS; ++i) s[i] *= factors[half_of(i)];
  pin(s);
}

// fp8_block's sum runs in units of the present group's scale. Returns the factors that take it from the side's
// first group to its second, and from that to true units for the rotary values.
struct GroupScales {
  float to_second[2], to_true[2];
  u32 ratios;  // both tokens', for group in_quad()

  DEVICE GroupScales(const u8* tile, Tokens& tokens) {
    float own[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* scales = (const float*)(tile + Fp8Block::offset(token(half), Fp8Block::SCALES_AT, 0));
      float4 all = *(const float4*)scales;
      float top = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
      // 2^6 below the largest scale: 448 times a ratio under 2^7 fits fp16
      tokens.exponents[half] = max(int(__float_as_uint(top) >> 23) - 127 - 6, SMALLEST_EXPONENT);
      own[half] = scales[in_quad()] * power_of_two(-tokens.exponents[half]);
      float first = threadIdx.x < 128 ? all.x : all.z, second = threadIdx.x < 128 ? all.y : all.w;
      float least = power_of_two(tokens.exponents[half] - 50);  // stands in for 0, and changes nothing visible
      to_true[half] = fabsf(second) < least ? least : second;
      to_second[half] = __fdividef(first, to_true[half]);
    }
    ratios = pack_fp16(own[0], own[1]);
  }
};

// Both kinds of fp8. A chunk is one step. `before(round)` runs between a round's decoding and its product.
template <class F = Format, class Before>
DEVICE void multiply_fp8(float (&s)[SUMS], const u8* tile, const u8* q, Before before) {
  u32 words[5][2][4], own = threadIdx.x / 128;
  auto read = [&](int round) {
    auto load = [&](int i, u32 first, u32 low) {
      load_matrices(words[round][i], tile + F::offset(16 * warp() + lane() % 16, first, low + lane() / 16));
    };
    UNROLL for (int i = 0; i < 2; ++i)
      if (round < 4) load(i, 16 * own + 4 * round, 2 * i);
      else if (FAMILY == FP8_BLOCK) load(i, Fp8Block::ROTARY_AT + 4 * own, 2 * i);
      else if (i == 0) load(i, 32, 2 * own);
  };
  read(0);
  UNROLL for (int round = 0; round < 5; ++round) {
    if (round < 4) read(round + 1);
    u32 a[4][4];
    bool as_is = FAMILY == FP8_BLOCK && round == 4;  // bf16
    UNROLL for (int i = 0; i < (round < 4 ? 4 : 2); ++i)
      UNROLL for (int half = 0; half < 2; ++half)
        if (as_is) a[i][half] = words[round][i][half], a[i][2 + half] = words[round][i][2 + half];
        else F::keys(words[round][i / 2][i % 2 * 2 + half], a[i][half], a[i][2 + half]);
    before(round);
    if (as_is) multiply_round<false>(s, a, q, round);
    else multiply_round(s, a, q, round);
    wgmma_wait<1>();
  }
}

// Where a chunk of widened MXFP4 lies: the side's chunk 4 * round + t comes from thread t of a quad.
DEVICE u32 widened_offset(u32 token, u32 side, u32 round, u32 t) {
  return token * LATENT + side * 256 + round / 2 * 128 + ((round % 2 * 4 + t) ^ (token % 2 * 4 + token / 2 % 4)) * 16;
}

// In a round, a thread widens half a block of each of its two tokens, and leaves the bytes for the second product.
DEVICE void multiply_mxfp4(float (&s)[SUMS], Tokens& tokens, const u8* q, Shared& shared, u32 stage) {
  u32 own = threadIdx.x / 128, block = 8 * own + Mxfp4::block(in_quad(), 0), scales[3][2], tops[2];
  uint2 words[5][2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const u8* row = shared.scale_rows[stage] + token(half) * SCALE_ROW_BYTES + tokens.marks[half] % 16;
    scales[0][half] = row[block], scales[1][half] = row[block + 2], scales[2][half] = row[16 + own];
    tops[half] = max(max(max(scales[0][half], scales[1][half]), max(scales[2][half], u32(row[17 - own]))),
                     max(u32(row[block ^ 8]), u32(row[(block ^ 8) + 2])));
  }
  auto read = [&](int round) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u8* row = shared.tiles[stage] + Mxfp4::offset(token(half), 0, 0);
      if (round == 4) words[4][half].x = ((const u32*)(row + 16 * (16 + own)))[in_quad()];
      else {
        uint4 all = *(const uint4*)(row + 16 * (block + round));
        words[round][half] = {all.x, all.y}, words[round + 1][half] = {all.z, all.w};
      }
    }
  };
  read(0);
  u32 top = max_halves(tops[0] + (tops[1] << 16), (127 + SMALLEST_EXPONENT) * 0x10001);
  UNROLL for (int step = 1; step < 4; step *= 2) top = max_halves(top, __shfl_xor_sync(~0u, top, step));
  int largest[2] = {int(top & 0xFFFF), int(top >> 16)};
  UNROLL for (int half = 0; half < 2; ++half) tokens.exponents[half] = largest[half] - 127;

  UNROLL for (int round = 0; round < 5; ++round) {
    if (round % 2) read(round + 1);
    u32 a[4][4];
    UNROLL for (int half = 0; half < 2; ++half) {
      Mxfp4::Table table(scales[round / 2][half], largest[half]);
      u32 bytes[4];
      table.widen(words[round][half].x, bytes[0], bytes[1]);
      if (round < 4) {
        table.widen(words[round][half].y, bytes[2], bytes[3]);
        if (round == 0 && half == 0) sync_warpgroup(own);  // all are done with the last tile's bytes
        *(uint4*)(shared.widened + widened_offset(token(half), own, round, in_quad())) = {bytes[0], bytes[1], bytes[2], bytes[3]};
      }
      UNROLL for (int i = 0; i < (round < 4 ? 4 : 2); ++i) Mxfp4::keys(bytes[i], a[i][half], a[i][2 + half]);
    }
    multiply_round(s, a, q, round);
    wgmma_wait<1>();
  }
}

// Gives each side the whole sums of its half of the rows. The barrier also tells it that the other side is done
// with the last tile's probabilities.
DEVICE void exchange(float (&scores)[SCORES], const float (&s)[SUMS], Shared& shared) {
  bool upper = threadIdx.x >= 128;
  if constexpr (SCORES_BY_ROWS) {
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = s[i];
    sync_consumers();
  } else {
    auto part = [&](bool second, int i) { return second ? s[SCORES + i] : s[i]; };
    UNROLL for (int i = 0; i < SCORES; i += 4)
      shared.exchanged[i / 4][threadIdx.x] = {part(!upper, i), part(!upper, i + 1), part(!upper, i + 2), part(!upper, i + 3)};
    sync_consumers();
    UNROLL for (int i = 0; i < SCORES; i += 4) {
      float4 other = shared.exchanged[i / 4][threadIdx.x ^ 128];
      scores[i] = part(upper, i) + other.x, scores[i + 1] = part(upper, i + 1) + other.y;
      scores[i + 2] = part(upper, i + 2) + other.z, scores[i + 3] = part(upper, i + 3) + other.w;
    }
  }
}

// Base-2 scores of the thread's two tokens and its own rows; -inf where there is no token.
template <class F = Format> DEVICE void score(float (&scores)[SCORES], Tokens& tokens, const u8* q, Shared& shared, u32 stage) {
  const u8* tile = shared.tiles[stage];
  UNROLL for (int half = 0; half < 2; ++half) tokens.marks[half] = shared.marks[stage][token(half)];
  float s[SUMS];
  u32 ratios = 0;
  if constexpr (FAMILY == PLAIN) multiply_plain(s, tile, q);
  else if constexpr (FAMILY == MXFP4) multiply_mxfp4(s, tokens, q, shared, stage);
  else if constexpr (FAMILY == FP8) multiply_fp8<F>(s, tile, q, [](int) {});
  else {
    GroupScales scales(tile, tokens);
    ratios = scales.ratios;
    multiply_fp8<F>(s, tile, q, [&](int round) {
      if (round == 2) scale_tokens(s, scales.to_second);
      if (round == 4) scale_tokens(s, scales.to_true);
    });
  }
  wgmma_wait<0>();
  pin(s);
  exchange(scores, s, shared);
  if (FAMILY == FP8_BLOCK && threadIdx.x < 128)
    UNROLL for (int half = 0; half < 2; ++half) shared.ratios[in_quad()][token(half)] = ratios >> 16 * half;
  UNROLL for (int i = 0; i < SCORES; ++i) {
    float gain = shared.gains[own_row(row_of(i))], mark = __uint_as_float(tokens.marks[half_of(i)]);
    scores[i] = FAMILY == MXFP4 ? fmaf(scores[i] * gain, tokens.largest(half_of(i)), mark) : fmaf(scores[i], gain, mark);
  }
}

// `seen`: how many of the tile's tokens the request's first query sees.
DEVICE void mask_causal(float (&scores)[SCORES], const Shapes& shapes, u32 first_row, int seen) {
  UNROLL for (int i = 0; i < SCORES; ++i)
    if (int(token(half_of(i)) - shapes.heads.quotient(first_row + own_row(row_of(i)))) >= seen) scores[i] = -INF;
}
