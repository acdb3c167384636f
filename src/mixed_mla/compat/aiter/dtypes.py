"""aiter's names for torch's types."""

import torch

from .._checks import native_fp8

fp8 = native_fp8()
fp4x2, fp8_e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
i8, u8, i16, i32, u32, i64 = torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64

d_dtypes = {name: value for name, value in globals().items() if isinstance(value, torch.dtype)}
