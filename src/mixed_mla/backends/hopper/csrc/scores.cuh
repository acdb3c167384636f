// The first product: s[64 tokens, ROWS] = K @ q^T, in 32 steps of latent values and 4 of rotary ones.
// Where tokens are decoded, it runs in rounds: one decodes while the last one multiplies.
#pragma once
#include "consumer.cuh"

constexpr int STEPS = WIDTH / 16, LATENT_STEPS = LATENT / 16;
constexpr int ROUND = 4;  // steps that are decoded together

DEVICE void multiply_plain(float (&s)[RESULTS], const u8* tile, const u8* q) {
  u64 keys = Panels<TILE>::operand(tile), query = QueryPanels::operand(q);
  async_fence();
  wgmma_begin();
  ROLLED for (int panel = 0; panel < 9; ++panel)
    UNROLL for (int step = 0; step < 4; ++step) {
      u64 k = advance(keys, panel * Panels<TILE>::PANEL_BYTES + 32 * step);
      u64 rows = advance(query, panel * QueryPanels::PANEL_BYTES + 32 * step);
      wgmma_shared<IN_FP16, false>(s, UPRIGHT ? rows : k, UPRIGHT ? k : rows, panel | step);
    }
  wgmma_commit();
}

// `decode(step, a)` makes a step's operand, and `before(step)` runs between the decoding and the product of a
// round that starts at that step.
template <class Decode, class Before>
DEVICE void multiply_steps(float (&s)[RESULTS], const u8* q, Decode decode, Before before) {
  u64 query = QueryPanels::operand(q);
  UNROLL for (int first = 0; first < STEPS; first += ROUND) {
    u32 a[ROUND][4];
    UNROLL for (int i = 0; i < ROUND; ++i) decode(first + i, a[i]);
    before(first);
    pin(a);
    wgmma_begin();
    UNROLL for (int step = first; step < first + ROUND; ++step)
      if (step < LATENT_STEPS) wgmma<true>(s, a[step - first], advance(query, QueryPanels::step_offset(step)), step);
      else wgmma<FAMILY != FP8_BLOCK>(s, a[step - first], advance(query, QueryPanels::step_offset(step)), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
}

// Both kinds of fp8. A chunk is a step, but for fp8_block's rotary values, which are bf16.
template <class F, class Before> DEVICE void multiply_fp8(float (&s)[RESULTS], const u8* tile, const u8* q, Before before) {
  constexpr int LOADS = FAMILY == FP8_BLOCK ? 20 : 18, AHEAD = ROUND / 2;
  u32 words[LOADS][4], token = 16 * warp() + lane() % 16, second = lane() / 16;
  const u8* rows[2] = {tile + F::offset(token, 0, second), tile + F::offset(token, 0, 2 + second)};
  auto read = [&](int i) {  // two chunks
    int past_scales = FAMILY == FP8_BLOCK && i >= 16;
    load_matrices(words[i], rows[i % 2] + (i / 2 * 4 + past_scales) * 16);
  };
  UNROLL for (int i = 0; i < AHEAD; ++i) read(i);
  multiply_steps(s, q, [&](int step, u32 (&a)[4]) {
    bool wide = FAMILY == FP8_BLOCK && step >= LATENT_STEPS;
    int i = wide ? step - 16 : step / 2;
    if ((wide || step % 2 == 0) && i + AHEAD < LOADS) read(i + AHEAD);
    UNROLL for (int half = 0; half < 2; ++half)
      if (wide) a[half] = words[i][half], a[2 + half] = words[i][2 + half];
      else F::keys(words[i][step % 2 * 2 + half], a[half], a[2 + half]);
  }, before);
}

// The sum runs in units of the present group's scale, and in true units for the rotary values. Thread t of a
// quad has the factors that take it from group t to the next.
template <class F, class Before>
DEVICE void multiply_fp8_block(float (&s)[RESULTS], Tokens& tokens, const u8* tile, const u8* q, Before before) {
  float ratios[2], factors[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const float* scales = (const float*)(tile + F::offset(token(half), Fp8Block::SCALES_AT, 0));
    float4 all = *(const float4*)scales;
    float top = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w))), own = scales[in_quad()];
    // 2^6 below the largest scale: 448 times a ratio under 2^7 fits fp16
    tokens.exponents[half] = max(int(__float_as_uint(top) >> 23) - 127 - 6, SMALLEST_EXPONENT);
    ratios[half] = own * power_of_two(-tokens.exponents[half]);
    float least = power_of_two(tokens.exponents[half] - 50);  // stands in for 0, and changes nothing visible
    float unit = fabsf(own) < least ? least : own, next = __shfl_sync(~0u, unit, in_quad() + 1, 4);
    factors[half] = in_quad() == 3 ? unit : __fdividef(unit, next);
  }
  tokens.ratios = pack_fp16(ratios[0], ratios[1]);
  multiply_fp8<F>(s, tile, q, [&](int step) {
    before(step);
    if (step == 0 || step % 8) return;
    float by[2] = {__shfl_sync(~0u, factors[0], step / 8 - 1, 4), __shfl_sync(~0u, factors[1], step / 8 - 1, 4)};
    wgmma_wait<0>();
    pin(s);
    UNROLL for (int i = 0; i < RESULTS; ++i) s[i] *= by[half_of(i)];
    pin(s);
  });
}

// Where a chunk of widened MXFP4 lies: chunk 4 * i + t of a side's 16 is the i-th from thread t of a quad.
DEVICE u32 widened_offset(u32 token, u32 side, u32 i, u32 t) {
  return token * LATENT + side * 256 + i / 2 * 128 + ((i % 2 * 4 + t) ^ (token % 2 * 4 + token / 2 % 4)) * 16;
}

// A thread widens four and a half blocks of each of its two tokens, half a word to a step, and leaves the
// bytes for the second product.
template <class Before>
DEVICE void multiply_mxfp4(float (&s)[RESULTS], Tokens& tokens, const u8* tile, const u8* scale_rows, const u8* q, u8* widened,
                           Before before) {
  auto block = [](int i) { return i < 4 ? i / 2 * 8 + Mxfp4::block(in_quad(), i % 2) : 16 + in_quad() / 2; };
  const u8* first_block = tile + Mxfp4::offset(token(0), 0, block(0));
  u8* first_widened[2] = {widened + widened_offset(token(0), 0, 0, in_quad()), widened + widened_offset(token(0), 0, 1, in_quad())};
  alignas(16) u32 words[2][20], bytes[2][4];
  auto read = [&](int i) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (i < 4) *(uint4*)(words[half] + 4 * i) = *(const uint4*)(first_block + Mxfp4::offset(8 * half, i / 2 * 8, i % 2 * 2));
      else *(uint2*)(words[half] + 16) = ((const uint2*)(tile + Mxfp4::offset(token(0), 16, 0) + Mxfp4::offset(8 * half, 0, 0)))[in_quad()];
    }
  };
  u32 scales[5][2], tops[2] = {127 + SMALLEST_EXPONENT, 127 + SMALLEST_EXPONENT};
  UNROLL for (int half = 0; half < 2; ++half) {
    const u8* row = scale_rows + (token(half) * SCALE_ROW_BYTES ^ tokens.marks[half] % 4096);
    UNROLL for (int i = 0; i < 5; ++i) scales[i][half] = row[block(i)], tops[half] = max(tops[half], scales[i][half]);
  }
  read(0);
  u32 top = tops[0] + (tops[1] << 16);
  UNROLL for (int step = 1; step < 4; step *= 2) top = max_halves(top, __shfl_xor_sync(~0u, top, step));
  int largest[2] = {int(top & 0xFFFF), int(top >> 16)};
  UNROLL for (int half = 0; half < 2; ++half) {
    tokens.exponents[half] = largest[half] - 127;
    if (largest[half] == 0xFF) tokens.marks[half] = __float_as_uint(NOT_A_NUMBER);
  }

  multiply_steps(s, q, [&](int step, u32 (&a)[4]) {
    if (step % 8 == 8 - ROUND) read(step / 8 + 1);
    UNROLL for (int half = 0; half < 2; ++half) {
      u32* wide = bytes[half];
      if (step % 2 == 0)
        Mxfp4::Table(scales[step / 8][half], largest[half]).widen(words[half][step / 2], wide[step % 4], wide[step % 4 + 1]);
      if (step % 4 == 2 && step < LATENT_STEPS)
        *(uint4*)(first_widened[step / 4 % 2] + widened_offset(8 * half, step / 16, step / 8 % 2 * 2, 0)) = *(uint4*)wide;
      Mxfp4::keys(wide[step % 4], a[half], a[2 + half]);
    }
  }, before);
}

// Starts the product. Where tokens are decoded, `near_end()` runs before its last round.
template <class NearEnd, class F = Format>
DEVICE void multiply(float (&s)[RESULTS], Tokens& tokens, Shared& shared, u32 stage, Handoff& handoff, NearEnd near_end) {
  const u8* tile = shared.tiles[stage];
  auto before = [&](int step) {
    if (step == LATENT_STEPS) near_end();
  };
  UNROLL for (int half = 0; half < 2; ++half) tokens.marks[half] = shared.marks[stage][token(half)];
  if constexpr (FAMILY == PLAIN) multiply_plain(s, tile, shared.q);
  else if constexpr (FAMILY == FP8) multiply_fp8<F>(s, tile, shared.q, before);
  else if constexpr (FAMILY == FP8_BLOCK) multiply_fp8_block<F>(s, tokens, tile, shared.q, before);
  else multiply_mxfp4(s, tokens, tile, shared.scale_rows[stage], shared.q, handoff.widened, before);
}

// Ends it, with base-2 scores of the thread's two tokens; -inf where there is no token.
DEVICE void score(float (&s)[RESULTS], const Tokens& tokens, const Shared& shared) {
  float gains[OWN_ROWS];
  load_rows(gains, shared.gains);
  wgmma_wait<0>();
  pin(s);
  UNROLL for (int i = 0; i < RESULTS; ++i) {
    float gain = gains[row_of(i)], mark = __uint_as_float(tokens.marks[half_of(i)]);
    s[i] = FAMILY == MXFP4 ? fmaf(s[i] * gain, tokens.largest(half_of(i)), mark) : fmaf(s[i], gain, mark);
  }
}

// `seen`: how many of the tile's tokens the request's first query sees. The NaN of a bad page stays.
DEVICE void mask_causal(float (&scores)[RESULTS], const Shapes& shapes, u32 first_row, int seen) {
  first_row = afresh(first_row);
  UNROLL for (int i = 0; i < RESULTS; ++i) {
    u32 m = token(half_of(i)), n = row(row_of(i)), its_token = UPRIGHT ? n : m, its_row = UPRIGHT ? m : n;
    if (int(its_token - shapes.heads.quotient(first_row + its_row)) >= seen) scores[i] -= INF;
  }
}
