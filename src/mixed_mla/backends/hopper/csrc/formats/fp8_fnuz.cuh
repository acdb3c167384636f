// fp8 in the MI300's flavour, times one scale for the whole cache.
#pragma once
#include "formats/fnuz.cuh"

struct Format : Fnuz<Bytes<Format>> {};
