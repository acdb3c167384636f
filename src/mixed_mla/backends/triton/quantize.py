"""The kernels of `append` and `dequantize`, which match formats.py bit for bit. A program takes a token."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Divisor, SlotStrides, pointer, quotient
from .planes import exponent_of, fp4_by_bits, fp8_by_bits, power_of_two, spread
from .shapes import LATENT, ROTARY

OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


class Transfer(NamedTuple):
    data: tl.int64
    rope: tl.int64
    scales: tl.int64
    slots: tl.int64  # 0 for every slot in order
    latent: tl.int64  # with the next, the unencoded values
    rotary: tl.int64
    data_strides: SlotStrides
    rope_strides: SlotStrides
    scale_strides: SlotStrides
    slots_stride: tl.int64
    latent_stride: tl.int64
    rotary_stride: tl.int64
    slot_count: tl.int32
    wide: tl.int32  # whether the slots are int64
    page_size: Divisor


class Encoding(NamedTuple):
    format: str
    dtype: tl.dtype  # of the unencoded values


@triton.jit
def slot_of(a: Transfer) -> tl.tensor:
    at = a.slots + tl.program_id(0).to(tl.int64) * a.slots_stride
    narrow = tl.load(pointer(at, tl.int32), (a.slots != 0) & (a.wide == 0), tl.program_id(0))
    return tl.load(pointer(at, tl.int64), a.wide != 0, narrow.to(tl.int64))


@triton.jit
def row_of(a: Transfer, address: tl.tensor, strides: SlotStrides, slot: tl.tensor) -> tl.tensor:
    page = quotient(slot.to(tl.int32), a.page_size).to(tl.int64)
    return address + page * strides.page + (slot - page * a.page_size.value) * strides.slot


@triton.jit
def peaks_of(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The bits of the largest magnitude in each SIZE values. Those of a NaN are the largest of all."""
    return tl.max((x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).reshape(1, x.shape[1] // SIZE, SIZE), 2)


@triton.jit
def round_to_even(x: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The nearest count of steps, for a small x that is not negative."""
    magic = tl.full([], STEP * 2**23, tl.float32)
    return (x + magic).to(tl.int32, bitcast=True) - magic.to(tl.int32, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    BIAS: tl.constexpr = 8 if FNUZ else 7
    size = tl.minimum(tl.abs(x), 240.0 if FNUZ else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    code = tl.where(exponent_of(size) > -BIAS, normal, round_to_even(size, 2.0 ** (-2 - BIAS)))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code) | sign
    return code.to(tl.uint8)


@triton.jit
def to_mxfp4(x: tl.tensor) -> tl.tuple:
    peaks = peaks_of(x, 32)
    finite = peaks < 0x7F800000
    exponents = tl.minimum(tl.maximum(((tl.minimum(peaks, 0x7F800000) + 0x200000) >> 23) - 2, 0), 252)
    size = tl.abs(x) * spread(power_of_two(127 - exponents), 32)
    codes = tl.where(size < 4, round_to_even(size, 1.0) + 2, tl.minimum(round_to_even(size, 2.0), 3) + 4)
    codes = tl.where(size < 2, round_to_even(size, 0.5), codes) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
    even, odd = tl.where(spread(finite, 32), codes, 0).reshape(1, x.shape[1] // 2, 2).split()
    return (even | (odd << 4)).to(tl.uint8), tl.where(finite, exponents, 0xFF).to(tl.uint8)


@triton.jit
def cells(
    address: tl.tensor, TYPE: tl.constexpr, COUNT: tl.constexpr, ALIGNED: tl.constexpr = True
) -> tl.tensor:
    return pointer(address, TYPE, ALIGNED) + tl.arange(0, COUNT)[None, :]


@triton.jit
def encode(x: tl.tensor, row: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> None:
    """A token's latent or rotary part."""
    COUNT: tl.constexpr = x.shape[1]
    if FORMAT == "fp16":
        tl.store(cells(row, tl.float16, COUNT), x.to(tl.float16))
    elif FORMAT == "bf16" or (FORMAT == "fp8_block" and COUNT == ROTARY):
        tl.store(cells(row, tl.bfloat16, COUNT), x.to(tl.bfloat16))
    elif FORMAT == "fp8_block":
        peaks = peaks_of(x, 128)
        exponents = ((tl.minimum(peaks, 0x7F800000) + 0x1FFFFF) >> 23) - 127 - 8
        factors = tl.where(peaks < 0x7F800000, power_of_two(tl.maximum(exponents, -100)), float("nan"))
        tl.store(cells(row, tl.uint8, COUNT), to_fp8(tl.div_rn(x, spread(factors, 128)), False))
        tl.store(cells(row + LATENT, tl.float32, 4), factors)
    elif FORMAT == "mxfp4":
        codes, exponents = to_mxfp4(x)
        tl.store(cells(row, tl.uint8, COUNT // 2), codes)
        tl.store(cells(scales, tl.uint8, COUNT // 32, False), exponents)
    else:
        scaled = tl.div_rn(x, tl.load(pointer(scales, tl.float32)))
        tl.store(cells(row, tl.uint8, COUNT), to_fp8(scaled, FORMAT == "fp8_fnuz"))


@triton.jit
def decode(row: tl.tensor, scales: tl.tensor, COUNT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "fp16":
        x = tl.load(cells(row, tl.float16, COUNT)).to(tl.float32)
    elif FORMAT == "bf16" or (FORMAT == "fp8_block" and COUNT == ROTARY):
        x = tl.load(cells(row, tl.bfloat16, COUNT)).to(tl.float32)
    elif FORMAT == "mxfp4":
        codes = tl.load(cells(row, tl.uint8, COUNT // 2)).to(tl.int16)
        exponents = tl.load(cells(scales, tl.uint8, COUNT // 32, False)).to(tl.int32)
        bits = tl.where(exponents == 0xFF, 0x7FC00000, tl.maximum(exponents << 23, 0x400000))
        x = fp4_by_bits(tl.join(codes << 12, codes << 8).reshape(1, COUNT)) * 2.0**14
        x *= spread(bits.to(tl.float32, bitcast=True), 32)
    else:
        FNUZ: tl.constexpr = FORMAT == "fp8_fnuz"
        x = fp8_by_bits(tl.load(cells(row, tl.uint8, COUNT)).to(tl.int16) << 8, FNUZ).to(tl.float32)
        x *= 128.0 if FNUZ else 256.0
        if FORMAT == "fp8_block":
            x *= spread(tl.load(cells(row + LATENT, tl.float32, 4)), 128)
        else:
            x *= tl.load(pointer(scales, tl.float32))
    return x


@triton.jit
def append(a: Transfer, C: tl.constexpr) -> None:
    token, slot = tl.program_id(0).to(tl.int64), slot_of(a)
    latent = tl.load(cells(a.latent + token * a.latent_stride, C.dtype, LATENT, False)).to(tl.float32)
    rotary = tl.load(cells(a.rotary + token * a.rotary_stride, C.dtype, ROTARY, False)).to(tl.float32)
    if (slot >= 0) & (slot < a.slot_count):
        scales = row_of(a, a.scales, a.scale_strides, slot)
        encode(latent, row_of(a, a.data, a.data_strides, slot), scales, C.format)
        encode(rotary, row_of(a, a.rope, a.rope_strides, slot), scales + 16 * (C.format == "mxfp4"), C.format)


@triton.jit
def gather(a: Transfer, C: tl.constexpr) -> None:
    token, slot = tl.program_id(0).to(tl.int64), slot_of(a)
    nothing = tl.where(slot == -1, 0.0, float("nan"))
    latent, rotary = tl.broadcast_to(nothing, (1, LATENT)), tl.broadcast_to(nothing, (1, ROTARY))
    if (slot >= 0) & (slot < a.slot_count):
        scales = row_of(a, a.scales, a.scale_strides, slot)
        latent = decode(row_of(a, a.data, a.data_strides, slot), scales, LATENT, C.format)
        rotary = decode(
            row_of(a, a.rope, a.rope_strides, slot), scales + 16 * (C.format == "mxfp4"), ROTARY, C.format
        )
    tl.store(cells(a.latent + token * a.latent_stride, C.dtype, LATENT), latent.to(C.dtype))
    tl.store(cells(a.rotary + token * a.rotary_stride, C.dtype, ROTARY), rotary.to(C.dtype))
