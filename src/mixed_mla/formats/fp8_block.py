"""DeepSeek-V3.2's 656 bytes: 512 fp8 codes, a float32 scale for each 128, then 64 bf16 rotary values."""

import torch

from .description import BYTES, Blocks, Format
from .elements import BF16, E4M3, FP32

FP8_BLOCK = Format(
    "fp8_block",
    dtypes=(*BYTES, E4M3.dtype),
    queries=(torch.bfloat16,),
    element=E4M3,
    blocks=Blocks(size=128, scale=FP32, apart=False, peak=448, least_exponent=-100),
    rotary=BF16,
)
