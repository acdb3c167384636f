"""DeepSeek-V3.2's 656 bytes: 512 fp8 codes, a float32 scale for each 128, then 64 bf16 rotary values."""

from dataclasses import replace

import torch

from .description import BYTES, LATENT, ROTARIES, Blocks, Format, Widths
from .elements import BF16, E4M3, E4M3_FNUZ, FP32

BLOCKS = Blocks(size=128, scale=FP32, apart=False, peak=448, least_exponent=-100)

FP8_BLOCK = Format(
    "fp8_block",
    dtypes=(*BYTES, E4M3.dtype),
    queries=(torch.bfloat16,),
    element=E4M3,
    blocks=BLOCKS,
    rotary=BF16,
    # Fewer than four scales would leave the rotary values, and every other token, off a 16-byte boundary.
    holds=tuple(Widths(LATENT, rotary) for rotary in ROTARIES),
)
FP8_BLOCK_FNUZ = replace(
    FP8_BLOCK,
    name="fp8_block_fnuz",
    dtypes=(*BYTES, E4M3_FNUZ.dtype),
    element=E4M3_FNUZ,
    blocks=replace(BLOCKS, peak=240),
)
