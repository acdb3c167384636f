// MXFP4, with a scale for each 32 values.
#pragma once
#include "formats/nibbles.cuh"

struct Format : Nibbles {};
