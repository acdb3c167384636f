"""How a token is encoded. The torch code here defines each format; kernels must match it bit for bit."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .facts import either

LATENT, ROTARY = 512, 64
WIDTH = LATENT + ROTARY
MX_BLOCK = 32  # values under one E8M0 scale
MX_SCALES = WIDTH // MX_BLOCK
FP8_GROUP = 128  # values under one of fp8_block's scales
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SMALLEST_SCALE = 2.0**-100  # given to fp8 values that are all zero, so that nothing is divided by zero

BYTES = (torch.uint8, torch.int8)


@dataclass(frozen=True, eq=False)
class Format:
    """Plain 16-bit values, and the interface of every format."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # that `data` may have; `quantize` makes the first
    queries: tuple[torch.dtype, ...]  # the 16-bit queries that it takes; the first is the default result
    token_bytes: int
    rotary_bytes: int = 0  # the tail of a token that may live apart, as `rope`; 0 if it may not
    scaling: str | None = None  # what `scales` holds: one per "tensor", or per "block" of a token
    block: int = 0  # values under one scale, where each token has scales of its own

    @property
    def stored_bytes(self) -> int:
        """Of a token, with its block scales."""
        return self.token_bytes + (MX_SCALES if self.scaling == "block" else 0)

    def encode(self, values: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """float32 `[tokens, 576]` to the tokens' bytes, and their block scales if those live apart."""
        return values.to(self.dtypes[0]).view(torch.uint8), None

    def decode(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Contiguous bytes `[tokens, token_bytes]` to `[tokens, 576]` of float32 or float64."""
        return data.view(self.dtypes[0]).to(dtype)

    def block_scales(self, data: Tensor, scales: Tensor | None) -> Tensor:
        """Of the same arguments, in a format that has blocks: float32 `[tokens, blocks]`."""
        raise NotImplementedError


def _to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).view(torch.uint8)


def fp8_scale(peak: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale that makes `peak` the largest value of an fp8 type."""
    return (peak / torch.full_like(peak, torch.finfo(dtype).max)).clamp(min=SMALLEST_SCALE)


@cache
def _byte_table(encoding: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What each byte stands for: one value, or two for MXFP4."""
    codes = torch.arange(256, device="cpu")
    if encoding == torch.float4_e2m1fn_x2:
        nibbles = torch.tensor([*E2M1, *(-x for x in E2M1)], device="cpu")
        return nibbles[torch.stack([codes % 16, codes // 16], 1)].to(device, dtype)
    return codes.to(torch.uint8).view(encoding).to(dtype).to(device)


def look_up(data: Tensor, encoding: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The values of `[rows, bytes]`."""
    table = _byte_table(encoding, dtype, data.device)
    return table.index_select(0, data.int().flatten()).view(len(data), data.shape[1] * table[0].numel())


class Fp8(Format):
    def encode(self, values: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert scale is not None
        return _to_fp8(values / scale.reshape(1), self.dtypes[0]), None

    def decode(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert scales is not None
        return look_up(data, self.dtypes[0], dtype).mul_(scales.to(dtype).reshape(1))


class Fp8Block(Format):
    def encode(self, values: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        groups = values[:, :LATENT].unflatten(1, (-1, FP8_GROUP))
        peaks = groups.abs().amax(2, keepdim=True)
        # The least power of two that brings the peak to 448 = 1.75 * 2^8 or less: a larger mantissa carries.
        powers = ((peaks.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(min=1) << 23
        scales = powers.view(torch.float32).clamp(min=SMALLEST_SCALE).where(peaks.isfinite(), torch.nan)
        parts = _to_fp8(groups / scales, torch.float8_e4m3fn), scales, values[:, LATENT:].bfloat16()
        return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1), None

    def decode(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        codes, factors, rotary = data.split([LATENT, LATENT // FP8_GROUP * 4, ROTARY * 2], 1)
        groups = look_up(codes, torch.float8_e4m3fn, dtype).unflatten(1, (-1, FP8_GROUP))
        groups *= factors.view(torch.float32)[:, :, None]
        return torch.cat([groups.flatten(1), rotary.view(torch.bfloat16).to(dtype)], 1)

    def block_scales(self, data: Tensor, scales: Tensor | None) -> Tensor:
        return data[:, LATENT : -2 * ROTARY].view(torch.float32)


class Mxfp4(Format):
    def encode(self, values: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        blocks = values.unflatten(1, (-1, MX_BLOCK))
        peaks = blocks.abs().amax(2, keepdim=True)
        # The peak lands in [3.5, 7): a mantissa of 1.75 or more carries into the exponent.
        exponents = (((peaks.view(torch.int32) + 0x200000) >> 23) - 2).clamp(0, 252)
        sizes = blocks.abs() * ((254 - exponents) << 23).view(torch.float32)
        # Steps are 0.5 up to 2, 1 up to 4 and 2 beyond; ties go to the even code.
        codes = torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round().clamp(max=3) + 4)
        codes = torch.where(sizes < 2, (sizes * 2).round(), codes)
        finite = peaks.isfinite()
        nibbles = torch.where(finite, codes + 8 * blocks.signbit(), 0).to(torch.uint8).flatten(1)
        scales = torch.where(finite, exponents, 0xFF).to(torch.uint8).flatten(1)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales

    def decode(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert scales is not None
        blocks = look_up(data, torch.float4_e2m1fn_x2, dtype).unflatten(1, (-1, MX_BLOCK))
        return blocks.mul_(look_up(scales, torch.float8_e8m0fnu, dtype)[:, :, None]).flatten(1)

    def block_scales(self, data: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return look_up(scales, torch.float8_e8m0fnu, torch.float32)


_BF16, _FP16 = (torch.bfloat16,), (torch.float16,)
FORMATS = {
    format.name: format
    for format in (
        Format("bf16", _BF16, _BF16, 1152, 128),
        Format("fp16", _FP16, _FP16, 1152, 128),
        Fp8("fp8", (torch.float8_e4m3fn, *BYTES), _BF16 + _FP16, 576, 64, "tensor"),
        Fp8("fp8_fnuz", (torch.float8_e4m3fnuz, *BYTES), _BF16 + _FP16, 576, 64, "tensor"),
        Fp8Block("fp8_block", (*BYTES, torch.float8_e4m3fn), _BF16, 656, block=FP8_GROUP),
        Mxfp4("mxfp4", (*BYTES, torch.float4_e2m1fn_x2), _BF16 + _FP16, 288, 32, "block", MX_BLOCK),
    )
}
_NAMED_BY_DTYPE = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8_fnuz",
    torch.float4_e2m1fn_x2: "mxfp4",
}


def find(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected {either(FORMATS)}.")
    return FORMATS[name]


def resolve(name: str | None, dtype: torch.dtype) -> str:
    """The format of data of this dtype. "fp8" stands for whichever flavour the dtype says."""
    if name is None:
        if dtype not in _NAMED_BY_DTYPE:
            raise TypeError(
                f"data has dtype {dtype}, which implies no format. Pass format: {either(FORMATS)}."
            )
        return _NAMED_BY_DTYPE[dtype]
    return "fp8_fnuz" if name == "fp8" and dtype == torch.float8_e4m3fnuz else find(name).name
