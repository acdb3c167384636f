"""bf16 and fp16: the values as they are."""

import torch

from . import elements
from .description import Format

BF16 = Format("bf16", dtypes=(torch.bfloat16,), queries=(torch.bfloat16,), element=elements.BF16)
FP16 = Format("fp16", dtypes=(torch.float16,), queries=(torch.float16,), element=elements.FP16)
