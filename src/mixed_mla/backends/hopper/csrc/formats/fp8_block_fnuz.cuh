// DeepSeek-V3.2's token, with codes in the MI300's flavour.
#pragma once
#include "formats/float_scales.cuh"
#include "formats/fnuz.cuh"

struct Format : Fnuz<FloatScales<Format>> {};
