// MXFP4, with a scale for each 16 values.
#pragma once
#include "formats/nibbles.cuh"

struct Format : Nibbles {};
