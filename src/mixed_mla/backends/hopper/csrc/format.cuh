// The format that the kernel is compiled for. formats/common.cuh says what its file defines.
#pragma once
#include FORMAT_FILE

constexpr bool IN_FP16 = Format::IN_FP16;
constexpr int BAND_COLUMNS = 128;                                                            // the N of wgmma_wide
constexpr bool UPRIGHT = !Format::DECODES && ROWS == MMA_M && SIDE_COLUMNS >= BAND_COLUMNS;  // see fragments.cuh

static_assert(Format::DECODES || (ELEMENT_BITS == SHORT_BITS && !BLOCK), "the tensor cores read only plain shorts");
static_assert(Format::ROTARY_IN_BF16 == (CODED < WIDTH), "rotary values that are not coded are bf16");
static_assert(!BLOCK || Format::WIDENS || Format::RATIOS, "the second product needs the block scales in some form");
static_assert(Format::RATIOS % QUAD == 0 && Format::RATIOS / QUAD * WORD_BYTES <= sizeof(Tokens::ratios),
              "the threads of a quad share out a token's ratios");
static_assert(!Format::COPIES_RUNS || SCALES_APART, "copy_run copies scales too");
