// Six-bit codes, whose scales are a ratio for each block and a power of two for the token: formats/int6.py, bit for
// bit. A block's lanes have a piece each, and share its three chunks.
#pragma once
#include "codec.cuh"

struct Graded {
  static constexpr int STEPS_EXPONENT = 5;
  static constexpr int STEPS = 1 << STEPS_EXPONENT;
  static constexpr int KEPT = 4;  // bits of a ratio's mantissa
  static constexpr int CUT = MANTISSA_BITS - KEPT;
  static constexpr int UNIT_RATIO = 15;  // the exponent field of a ratio of 1
  static constexpr int NAN_EXPONENT = 0xFF;
  static constexpr int SCALE_BYTES = 16;  // the exponent is the last
  static constexpr int BLOCKS = (LATENT_WIDTH + ROTARY_WIDTH) / (BLOCK_LANES * PIECE);
  static constexpr int CHUNKS = 3;            // of a block
  static constexpr int SPLIT = 2 * CHUNKS;    // the first of the two lanes whose codes are in the low nibbles
  static constexpr int WORDS = PIECE / 2;     // of a chunk
  static constexpr u32 EACH_SHORT = 0x10001;  // times a mask

  static DEVICE u32 place() { return lane() % BLOCK_LANES; }
  static DEVICE uint4* chunks(const Slot& slot, int run) { return (uint4*)slot.data + CHUNKS * block_of(run); }

  // The first bits of the least scale for a peak.
  static DEVICE int wanted(u32 peak) { return int(peak + (1 << CUT) - 1 >> CUT) - (STEPS_EXPONENT << KEPT); }

  static DEVICE u32 encode(float x) {
    u32 size = fminf(fabsf(x), STEPS - 1);
    return sign_of(x) ? STEPS - 1 - size : STEPS + size;
  }

  // By all lanes, with the bits of the largest magnitudes in the block and in the token.
  static DEVICE void store(const Slot& slot, int run, const Piece& x, u32 peak, u32 top) {
    bool finite = top < INF_BITS;
    int exponent = max(wanted(top) >> KEPT, EXPONENT_BIAS + LEAST_EXPONENT);
    int below = exponent - UNIT_RATIO << KEPT;
    int ratio = max(wanted(peak) - below, 1 << KEPT);
    float scale = __uint_as_float(ratio + below << CUT);
    bool coded = finite && takes_part(run);  // the other lanes have zeros, which are slow to divide
    u32 words[WORDS];
    UNROLL for (int i = 0; i < WORDS; ++i) {
      u32 own = coded ? encode(x[2 * i] / scale) | encode(x[2 * i + 1] / scale) << 16 : STEPS * EACH_SHORT;
      auto of = [&](u32 other) { return __shfl_sync(ALL_LANES, own, other, BLOCK_LANES); };
      u32 g = of(SPLIT), h = of(SPLIT + 1);
      u32 nibbles = place() == 2 ? (g & 3 * EACH_SHORT) | h << 2 : (place() ? h : g) >> 2;
      words[i] = (nibbles & 15 * EACH_SHORT) | of(2 * place()) << 4 | of(2 * place() + 1) << 10;
    }
    if (run == 0 && BLOCKS <= lane() && lane() < SCALE_BYTES) {
      u32 code = finite ? exponent - EXPONENT_BIAS - LEAST_EXPONENT : NAN_EXPONENT;
      slot.scales[lane()] = lane() == SCALE_BYTES - 1 ? code : 0;
    }
    if (!takes_part(run)) return;
    if (place() < CHUNKS) chunks(slot, run)[place()] = {words[0], words[1], words[2], words[3]};
    if (place() == 0) slot.scales[block_of(run)] = finite && peak ? ratio : 0;
  }

  static DEVICE void load(Piece& x, const Slot& slot, int run) {
    int exponent = slot.scales[SCALE_BYTES - 1] + LEAST_EXPONENT;
    float power = exponent <= EXPONENT_BIAS ? power_of_two(exponent) : NOT_A_NUMBER;
    float scale = fp16_to_float(slot.scales[block_of(run)] << 6) * power;
    bool split = place() >= SPLIT;
    uint4 first = chunks(slot, run)[split ? place() - SPLIT : place() / 2], last = chunks(slot, run)[CHUNKS - 1];
    UNROLL for (int i = 0; i < PIECE; ++i) {
      u32 own = (&first.x)[i / 2] >> i % 2 * 16;
      u32 low = (&last.x)[i / 2] >> (i % 2 * 16 + place() % 2 * 2) & 3;
      u32 code = split ? own << 2 | low : own >> (place() % 2 ? 10 : 4);
      x[i] = (code % (2 * STEPS) - (STEPS - 0.5f)) * scale;
    }
  }
};
