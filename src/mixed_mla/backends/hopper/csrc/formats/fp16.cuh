// fp16: the values as they are.
#pragma once
#include "formats/plain.cuh"

using Format = Plain<FP16>;
