"""Six bits for each value, in even steps, and a scale for each 64. A code times its ratio fits fp16.

docs/formats.md gives the bytes, whose order suits a decoder that handles 16 bits at a time.
"""

import torch
from torch import Tensor

from .description import BIAS, BYTES, MANTISSA_BITS, Blocks, Format, Widths
from .elements import Element

BLOCK = 64  # values
SHORTS = 8  # in 16 bytes. A block is three such runs, and values that are so far apart share their shorts
STEPS = 32  # on each side of zero, which lies between two codes
KEPT = 4  # bits of a ratio's mantissa
UNIT_RATIO = 15  # the exponent field of a ratio of 1
NAN_EXPONENT = 0xFF


class Sextets(Element):
    """Code c stands for c - 31.5. It saturates, and NaN becomes 0.5."""

    def encode(self, values: Tensor) -> Tensor:
        sizes = values.abs().nan_to_num(0).clamp(max=STEPS - 1).int()
        codes = torch.where(values.signbit() & ~values.isnan(), STEPS - 1 - sizes, STEPS + sizes)
        codes = codes.unflatten(1, (-1, BLOCK // SHORTS, SHORTS))
        g, h = codes[:, :, 6], codes[:, :, 7]
        nibbles = torch.stack([g >> 2, h >> 2, g & 3 | (h & 3) << 2], 2)
        shorts = nibbles | codes[:, :, 0:6:2] << 4 | codes[:, :, 1:6:2] << 10
        return shorts.flatten(1).to(torch.int16).view(torch.uint8)

    def decode(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        shorts = data.view(torch.int16).unflatten(1, (-1, 3, SHORTS))
        x, y, z = (shorts & 15).unbind(2)
        whole = torch.stack([shorts >> 4, shorts >> 10], 3).flatten(2, 3) & 63
        codes = torch.cat([whole, torch.stack([x << 2 | z & 3, y << 2 | z >> 2], 2)], 2)
        return codes.flatten(1).to(dtype).sub_(STEPS - 0.5)


class Ratios(Element):
    """A float with no sign, 4 bits of exponent and 4 of mantissa: bits 13 to 6 of an fp16."""

    def decode(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        return (data.to(torch.int16) << 6).view(torch.float16).to(dtype)


class Graded(Blocks):
    """A block's scale is its ratio times the token's power of two. They take 16 bytes, with that one last.

    We write the least scale that brings the block's largest size to `peak` or less, with the token's largest
    ratio in [1, 2). A ratio is a normal number, or 0 for a block of zeros. One value that is not finite
    makes the whole token NaN.
    """

    def bytes_for(self, values: int) -> int:
        return 16

    def divide(self, values: Tensor) -> tuple[Tensor, Tensor]:
        finite = values.isfinite().all(1, keepdim=True)
        blocks = values.where(finite, 0).unflatten(1, (-1, self.size))
        peaks, cut = blocks.abs().amax(2).view(torch.int32), MANTISSA_BITS - KEPT
        wanted = (peaks + (1 << cut) - 1 >> cut) - (STEPS.bit_length() - 1 << KEPT)  # a float32's first bits
        exponent = (wanted.amax(1, keepdim=True) >> KEPT).clamp(min=BIAS + self.least_exponent)
        below = exponent - UNIT_RATIO << KEPT
        ratios = (wanted - below).clamp(min=1 << KEPT)
        scales = (ratios + below << cut).view(torch.float32)
        stored = values.new_zeros(len(values), 16, dtype=torch.uint8)
        stored[:, : peaks.shape[1]] = ratios.where(peaks > 0, 0)
        stored[:, -1:] = (exponent - BIAS - self.least_exponent).where(finite, NAN_EXPONENT)
        return (blocks / scales[..., None]).flatten(1), stored

    def decode(self, stored: Tensor, count: int) -> Tensor:
        exponent = stored[:, -1:].int() + self.least_exponent
        power = (exponent + BIAS << MANTISSA_BITS).view(torch.float32).where(exponent <= BIAS, torch.nan)
        return self.scale.decode(stored[:, :count], torch.float32) * power


INT6 = Format(
    "int6",
    dtypes=BYTES,
    queries=(torch.bfloat16, torch.float16),
    element=Sextets("Int6", torch.uint8, 6),
    blocks=Graded(BLOCK, Ratios("E4m4", torch.uint8, 8), apart=False, peak=STEPS, least_exponent=-63),
    holds=(Widths(512, 0), Widths(512, 64)),
)
