// DeepSeek-V3.2's token.
#pragma once
#include "formats/float_scales.cuh"

struct Format : FloatScales<Format> {};
