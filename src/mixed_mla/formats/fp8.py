"""fp8, in NVIDIA's flavour and in the MI300's: a byte for each value, times one scale for the whole cache."""

from dataclasses import replace

import torch

from .description import BYTES, Format
from .elements import E4M3, E4M3_FNUZ

FP8 = Format(
    "fp8", dtypes=(E4M3.dtype, *BYTES), queries=(torch.bfloat16, torch.float16), element=E4M3, one_scale=True
)
FP8_FNUZ = replace(FP8, name="fp8_fnuz", dtypes=(E4M3_FNUZ.dtype, *BYTES), element=E4M3_FNUZ)
