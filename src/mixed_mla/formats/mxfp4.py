"""MXFP4: a nibble for each value, and in a tensor of their own a power of two for each 32, or 16."""

from dataclasses import replace

import torch

from .description import BYTES, Blocks, Format
from .elements import E2M1, E8M0

BLOCK = 32  # values
BELOW_SEVEN = 7 - 2**-21  # the float32 before it. As in aiter, a block's largest size lands in [3.5, 7)

MXFP4 = Format(
    "mxfp4",
    dtypes=(*BYTES, E2M1.dtype),
    queries=(torch.bfloat16, torch.float16),
    element=E2M1,
    blocks=Blocks(size=BLOCK, scale=E8M0, apart=True, peak=BELOW_SEVEN, least_exponent=-127),
)

# SGLang's. Its scales are at least 1e-10.
MXFP4_16 = replace(
    MXFP4, name="mxfp4_16", blocks=Blocks(size=16, scale=E8M0, apart=True, peak=6, least_exponent=-33)
)
