"""What a format is made of, and the torch codec that follows from that. Kernels must match it bit for bit."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .elements import E8M0, Element

LATENT, ROTARY = 512, 64  # the widths of DeepSeek's token
WIDTH = LATENT + ROTARY
BYTES = (torch.uint8, torch.int8)
SMALLEST_SCALE = 2.0**-100  # given to fp8 values that are all zero, so that nothing is divided by zero
MANTISSA_BITS, BIAS = 23, 127  # of a float32
GREATEST_EXPONENT = 125  # of a block's scale: its reciprocal is then a normal float32


class Widths(NamedTuple):
    """A token's values. The latent ones are also its value vector, and so the width of a result."""

    latent: int = LATENT
    rotary: int = ROTARY

    @property
    def total(self) -> int:
        return self.latent + self.rotary


LATENTS, ROTARIES = (128, 256, 512), (0, 32, 64)
ALL_WIDTHS = tuple(Widths(latent, rotary) for latent in LATENTS for rotary in ROTARIES)


def _power_of_two(exponents: Tensor) -> Tensor:
    """2^-127 is the one denormal among them."""
    return (exponents + BIAS << MANTISSA_BITS).clamp(min=1 << MANTISSA_BITS - 1).view(torch.float32)


@dataclass(frozen=True)
class Blocks:
    """Runs of a token's values that share a scale.

    We write the least power of two that brings a block's largest size to `peak` or less, or NaN if that size
    is not finite. We read any scale.
    """

    size: int  # values
    scale: Element
    apart: bool  # whether the scales lie in `scales`; if not, they follow the token's codes
    peak: float
    least_exponent: int

    @property
    def offset(self) -> int:
        """Added to the bits of a largest size, it leaves the scale's exponent above the mantissa."""
        (peak,) = struct.unpack("i", struct.pack("f", self.peak))
        return (1 << MANTISSA_BITS) - 1 - peak

    def bytes_for(self, values: int) -> int:
        """Of the scales of a token that has so many."""
        return values // self.size * self.scale.bits // 8

    def decode(self, stored: Tensor, count: int) -> Tensor:
        """Those bytes, for each token, to its `count` scales in float32."""
        return self.scale.decode(stored, torch.float32)

    def divide(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """float32 `[tokens, values]` over their scales, and the bytes of those."""
        blocks = values.unflatten(1, (-1, self.size))
        peaks = blocks.abs().amax(2, keepdim=True)
        exponents = peaks.view(torch.int32) + self.offset >> MANTISSA_BITS
        exponents, finite = exponents.clamp(self.least_exponent, GREATEST_EXPONENT), peaks.isfinite()
        if self.scale is E8M0:
            scales = (exponents + BIAS).where(finite, 0xFF).to(torch.uint8).flatten(1)
        else:
            scales = self.scale.encode(_power_of_two(exponents).where(finite, torch.nan).flatten(1))
        return (blocks * _power_of_two(-exponents).where(finite, torch.nan)).flatten(1), scales


@dataclass(frozen=True, eq=False)
class Format:
    """A token in `data` is its codes, then any scales that are not apart, then any rotary part of its own."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # that `data` may have; `quantize` makes the first
    queries: tuple[torch.dtype, ...]  # the 16-bit queries that it takes; the first is the default result
    element: Element
    one_scale: bool = False  # whether one float32, in `scales`, multiplies every token
    blocks: Blocks | None = None
    rotary: Element | None = None  # unscaled. With None, the rotary values are coded like the latent ones
    widths: Widths = Widths()  # noqa: RUF009 (a tuple)
    holds: tuple[Widths, ...] = ALL_WIDTHS  # the widths that it has a description for
    tail: int = 0  # of the latent values, the last so many are stored as rotary ones
    planar_bytes: int = 0  # a slot's share of a page that has all its tokens and then all their scales, or 0

    @property
    def parts(self) -> Widths:
        """A token's values as they are stored, where `widths` has them as they are used."""
        return Widths(self.widths.latent - self.tail, self.widths.rotary + self.tail)

    @property
    def coded(self) -> int:
        """Values of a token that are in `element`."""
        return self.parts.latent if self.rotary else self.widths.total

    @property
    def scale_bytes(self) -> int:
        """Of a token's block scales, wherever they lie."""
        return self.blocks.bytes_for(self.coded) if self.blocks else 0

    @property
    def scales_apart(self) -> bool:
        """Whether `scales` has a row for each slot."""
        return self.blocks is not None and self.blocks.apart

    @property
    def rotary_bytes(self) -> int:
        """The end of a token."""
        return self.parts.rotary * (self.rotary or self.element).bits // 8

    @property
    def separable(self) -> bool:
        """Whether the rotary part may live apart, as `rope`."""
        return self.rotary is None and (self.blocks is None or self.blocks.apart)

    @property
    def _fields(self) -> list[int]:
        """The bytes of a token's three fields."""
        inside = 0 if self.scales_apart else self.scale_bytes
        return [self.coded * self.element.bits // 8, inside, self.rotary_bytes if self.rotary else 0]

    @property
    def token_bytes(self) -> int:
        """In `data`."""
        return sum(self._fields)

    @property
    def stored_bytes(self) -> int:
        """Of a token, with its block scales."""
        return self.token_bytes + self.scales_apart * self.scale_bytes

    def encode(self, values: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """float32 `[tokens, width]` to the tokens' bytes, and their block scales if those lie apart."""
        coded, scales = values[:, : self.coded], None
        if self.one_scale:
            assert scale is not None
            coded = coded / scale.reshape(1)
        if self.blocks:
            coded, scales = self.blocks.divide(coded)
        fields = [self.element.encode(coded)]
        if scales is not None and not self.scales_apart:
            fields.append(scales)
        if self.rotary and self.rotary_bytes:
            fields.append(self.rotary.encode(values[:, self.coded :]))
        return torch.cat(fields, 1), scales if self.scales_apart else None

    def decode(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Contiguous bytes `[tokens, token_bytes]` to `[tokens, width]` of float32 or float64."""
        codes, _, rotary = data.split(self._fields, 1)
        values = self.element.decode(codes, dtype)
        if self.one_scale:
            assert scales is not None
            values *= scales.to(dtype).reshape(1)
        if self.blocks:
            values.unflatten(1, (-1, self.blocks.size)).mul_(self.block_scales(data, scales)[..., None])
        if self.rotary and self.rotary_bytes:
            return torch.cat([values, self.rotary.decode(rotary, dtype)], 1)
        return values

    def block_scales(self, data: Tensor, scales: Tensor | None) -> Tensor:
        """Of the same arguments, in a format that has blocks: float32 `[tokens, blocks]`."""
        stored = scales if self.scales_apart else data.split(self._fields, 1)[1]
        assert self.blocks and stored is not None
        return self.blocks.decode(stored, self.coded // self.blocks.size)

    def scale_for(self, peak: Tensor) -> Tensor:
        """The one scale that makes `peak` the element's largest value."""
        return (peak / torch.full_like(peak, torch.finfo(self.element.dtype).max)).clamp(min=SMALLEST_SCALE)
