"""DeepSeek-V4's 584 bytes: 448 fp8 codes and 64 bf16 values, and apart a power of two for each 64 codes.

All 512 are both key and value.
"""

import torch

from .description import BYTES, Blocks, Format, Widths
from .elements import BF16, E4M3, E8M0

FP8_V4 = Format(
    "fp8_v4",
    dtypes=(*BYTES, E4M3.dtype),
    queries=(torch.bfloat16,),
    element=E4M3,
    blocks=Blocks(size=64, scale=E8M0, apart=True, peak=448, least_exponent=-13),  # FlashMLA's 1e-4
    rotary=BF16,
    widths=Widths(512, 0),
    holds=(Widths(512, 0),),
    tail=64,
    planar_bytes=584,
)
