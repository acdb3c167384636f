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

// A side has 16 steps of latent values, then 2 of rotary ones. `decode(step, a)` makes a step's operand, and
// `before(step)` runs between the decoding and the product of a round that starts at that step.
template <class Decode, class Before>
DEVICE void multiply_steps(float (&s)[SUMS], const u8* q, Decode decode, Before before) {
  u64 latent = advance(QueryPanels::operand(q), side() * 4 * QueryPanels::PANEL_BYTES);
  u64 rotary = advance(QueryPanels::operand(q), 8 * QueryPanels::PANEL_BYTES + side() * 64);
  UNROLL for (int first = 0; first < 18; first += ROUND) {
    const int steps = first < 16 ? ROUND : 2;
    u32 a[ROUND][4];
    UNROLL for (int i = 0; i < steps; ++i) decode(first + i, a[i]);
    before(first);
    UNROLL for (int i = 0; i < steps; ++i) pin(a[i]);
    wgmma_begin();
    UNROLL for (int i = 0; i < steps; ++i)
      if (first < 16) wgmma<true>(s, a[i], advance(latent, QueryPanels::step_offset(first + i)), first + i);
      else wgmma<FAMILY != FP8_BLOCK>(s, a[i], advance(rotary, QueryPanels::step_offset(i)), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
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
      float first = thread() < 128 ? all.x : all.z, second = thread() < 128 ? all.y : all.w;
      float least = power_of_two(tokens.exponents[half] - 50);  // stands in for 0, and changes nothing visible
      to_true[half] = fabsf(second) < least ? least : second;
      to_second[half] = __fdividef(first, to_true[half]);
    }
    ratios = pack_fp16(own[0], own[1]);
  }
};

// Both kinds of fp8. A chunk is a step, but for fp8_block's rotary values, which are bf16.
template <class F, class Before> DEVICE void multiply_fp8(float (&s)[SUMS], const u8* tile, const u8* q, Before before) {
  constexpr int LOADS = FAMILY == FP8_BLOCK ? 10 : 9, AHEAD = ROUND / 2;
  u32 words[LOADS][4], own = thread() / 128, token = 16 * warp() + lane() % 16, second = lane() / 16;
  auto read = [&](int i) {  // two chunks
    if (i < 8) load_matrices(words[i], tile + F::offset(token, 16 * own + i / 2 * 4, i % 2 * 2 + second));
    else if (FAMILY == FP8) load_matrices(words[8], tile + F::offset(token, 32, 2 * own + second));
    else load_matrices(words[i], tile + F::offset(token, Fp8Block::ROTARY_AT + 4 * own, i % 2 * 2 + second));
  };
  UNROLL for (int i = 0; i < AHEAD; ++i) read(i);
  multiply_steps(s, q, [&](int step, u32 (&a)[4]) {
    if (step % 2 == 0 && step / 2 + AHEAD < LOADS) read(step / 2 + AHEAD);
    UNROLL for (int half = 0; half < 2; ++half)
      if (FAMILY == FP8 || step < 16) F::keys(words[step / 2][step % 2 * 2 + half], a[half], a[2 + half]);
      else a[half] = words[step - 8][half], a[2 + half] = words[step - 8][2 + half];
  }, before);
}

// Where a chunk of widened MXFP4 lies: the side's chunk 4 * i + t is the i-th from thread t of a quad.
DEVICE u32 widened_offset(u32 token, u32 side, u32 i, u32 t) {
  return token * LATENT + side * 256 + i / 2 * 128 + ((i % 2 * 4 + t) ^ (token % 2 * 4 + token / 2 % 4)) * 16;
}

// A thread widens two blocks and a word of each of its two tokens, half a word to a step, and leaves the bytes
// for the second product.
DEVICE void multiply_mxfp4(float (&s)[SUMS], Tokens& tokens, const u8* q, Shared& shared, u32 stage) {
  u32 own = thread() / 128, block = 8 * own + Mxfp4::block(in_quad(), 0), scales[3][2], tops[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const u8* row = shared.scale_rows[stage] + token(half) * SCALE_ROW_BYTES + tokens.marks[half] % 16;
    scales[0][half] = row[block], scales[1][half] = row[block + 2], scales[2][half] = row[16 + own];
    tops[half] = max(max(max(scales[0][half], scales[1][half]), max(scales[2][half], u32(row[17 - own]))),
                     max(u32(row[block ^ 8]), u32(row[(block ^ 8) + 2])));
  }
  alignas(16) u32 words[2][12], bytes[2][4];
  auto read = [&](int i) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u8* row = shared.tiles[stage] + Mxfp4::offset(token(half), 0, 0);
      if (i < 2) *(uint4*)(words[half] + 4 * i) = *(const uint4*)(row + 16 * (block + 2 * i));
      else words[half][8] = ((const u32*)(row + 16 * (16 + own)))[in_quad()];
    }
  };
  read(0);
  u32 top = max_halves(tops[0] + (tops[1] << 16), (127 + SMALLEST_EXPONENT) * 0x10001);
  UNROLL for (int step = 1; step < 4; step *= 2) top = max_halves(top, __shfl_xor_sync(~0u, top, step));
  int largest[2] = {int(top & 0xFFFF), int(top >> 16)};
  UNROLL for (int half = 0; half < 2; ++half) tokens.exponents[half] = largest[half] - 127;

  multiply_steps(s, q, [&](int step, u32 (&a)[4]) {
    if (step % 8 == 8 - ROUND) read(step / 8 + 1);
    if (step == 2) sync_warpgroup(own);  // all are done with the last tile's bytes
    UNROLL for (int half = 0; half < 2; ++half) {
      u32* wide = bytes[half];
      if (step % 2 == 0)
        Mxfp4::Table(scales[step / 8][half], largest[half]).widen(words[half][step / 2], wide[step % 4], wide[step % 4 + 1]);
      if (step % 4 == 2) *(uint4*)(shared.widened + widened_offset(token(half), own, step / 4, in_quad())) = *(uint4*)wide;
      Mxfp4::keys(wide[step % 4], a[half], a[2 + half]);
    }
  }, [](int) {});
}

// Gives each side the whole sums of its half of the rows. The barrier also tells it that the other side is done
// with the last tile's probabilities.
DEVICE void exchange(float (&scores)[SCORES], const float (&s)[SUMS], Shared& shared) {
  bool upper = thread() >= 128;
  if constexpr (SCORES_BY_ROWS) {
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = s[i];
    sync_consumers();
  } else {
    auto part = [&](bool second, int i) { return second ? s[SCORES + i] : s[i]; };
    UNROLL for (int i = 0; i < SCORES; i += 4)
      shared.exchanged[i / 4][thread()] = {part(!upper, i), part(!upper, i + 1), part(!upper, i + 2), part(!upper, i + 3)};
    sync_consumers();
    UNROLL for (int i = 0; i < SCORES; i += 4) {
      float4 other = shared.exchanged[i / 4][thread() ^ 128];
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
    multiply_fp8<F>(s, tile, q, [&](int step) {
      if (step == 8) scale_tokens(s, scales.to_second);
      if (step == 16) scale_tokens(s, scales.to_true);
    });
  }
  wgmma_wait<0>();
  pin(s);
  exchange(scores, s, shared);
  if (FAMILY == FP8_BLOCK && thread() < 128)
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
