"""The number types in which formats store values."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@cache
def _byte_table(encoding: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What each byte stands for: one value, or two nibbles' values."""
    codes = torch.arange(256, device="cpu")
    if encoding == torch.float4_e2m1fn_x2:
        nibbles = torch.tensor([*E2M1_SIZES, *(-x for x in E2M1_SIZES)], device="cpu")
        return nibbles[torch.stack([codes % 16, codes // 16], 1)].to(device, dtype)
    return codes.to(torch.uint8).view(encoding).to(dtype).to(device)


def look_up(data: Tensor, encoding: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The values of `[rows, bytes]`, in a type of 8 bits or fewer."""
    table = _byte_table(encoding, dtype, data.device)
    return table.index_select(0, data.int().flatten()).view(len(data), data.shape[1] * table[0].numel())


@dataclass(frozen=True, eq=False)
class Element:
    """A float that torch converts itself. Every element rounds to the nearest value, with ties to even."""

    name: str  # as the kernels know it
    dtype: torch.dtype
    bits: int

    def encode(self, values: Tensor) -> Tensor:
        """float32 `[rows, values]` to `[rows, bytes]`."""
        return values.to(self.dtype).view(torch.uint8)

    def decode(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """`[rows, bytes]` to `[rows, values]`."""
        return look_up(data, self.dtype, dtype) if self.bits <= 8 else data.view(self.dtype).to(dtype)


class Saturating(Element):
    def encode(self, values: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max
        return super().encode(values.clamp(-largest, largest))


class Nibbles(Element):
    """A sign and one of E2M1_SIZES; the low nibble of a byte comes first. It saturates, and NaN becomes 0."""

    def encode(self, values: Tensor) -> Tensor:
        sizes = values.abs()
        # Steps are 0.5 up to 2, 1 up to 4 and 2 beyond.
        codes = torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round().clamp(max=3) + 4)
        codes = torch.where(sizes < 2, (sizes * 2).round(), codes)
        nibbles = torch.where(values.isnan(), 0, codes + 8 * values.signbit()).to(torch.uint8)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


BF16 = Element("Bf16", torch.bfloat16, 16)
FP16 = Element("Fp16", torch.float16, 16)
FP32 = Element("Fp32", torch.float32, 32)
E4M3 = Saturating("E4m3", torch.float8_e4m3fn, 8)
E4M3_FNUZ = Saturating("E4m3Fnuz", torch.float8_e4m3fnuz, 8)
E2M1 = Nibbles("E2m1", torch.float4_e2m1fn_x2, 4)
E8M0 = Element("E8m0", torch.float8_e8m0fnu, 8)  # 2^(byte - 127), or NaN: for scales alone
