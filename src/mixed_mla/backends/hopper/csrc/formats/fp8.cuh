// fp8 in NVIDIA's flavour, times one scale for the whole cache.
#pragma once
#include "formats/bytes.cuh"

struct Format : Bytes<Format> {};
