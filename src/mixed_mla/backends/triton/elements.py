"""The number types of the cache, the query and the result, bit for bit as torch has them."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True, eq=False)
class Element:
    name: str  # as a format's description has it
    bits: int
    cell: tl.dtype  # what is loaded and stored
    decode: Any  # jit: cells to float32
    encode: Any  # jit: float32 to what `.to(cell)` makes cells of
    mantissa_bits: int
    full_range: bool  # whether it has float32's exponents


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """Of a float32 that is not negative."""
    return (x.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def round_to_even(x: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The nearest count of steps, for a small x that is not negative."""
    magic = tl.full([], STEP * 2**23, tl.float32)
    return (x + magic).to(tl.int32, bitcast=True) - magic.to(tl.int32, bitcast=True)


@triton.jit
def as_float32(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def fp8_by_bits(high: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The high byte of each int16 as fp16: 2^-8 of an e4m3fn, or 2^-7 of an e4m3fnuz."""
    bits = (high >> 1) & ~0x407F
    nan = (bits & ~(bits - 1)) >> 15 if FNUZ else (bits + 0x80) & 0x4000
    return (bits | nan).to(tl.float16, bitcast=True)


@triton.jit
def from_e4m3(cells: tl.tensor) -> tl.tensor:
    return fp8_by_bits(cells.to(tl.int16) << 8, False).to(tl.float32) * 2.0**8


@triton.jit
def from_fnuz(cells: tl.tensor) -> tl.tensor:
    return fp8_by_bits(cells.to(tl.int16) << 8, True).to(tl.float32) * 2.0**7


@triton.jit
def fp8_code(x: tl.tensor, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """With its sign, for any x but NaN."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    code = tl.where(exponent_of(size) > -BIAS, normal, round_to_even(size, 2.0 ** (-2 - BIAS)))
    return code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    return fp8_code(x, 7, 448.0) | tl.where(x != x, 0x7F, 0)


@triton.jit
def to_fnuz(x: tl.tensor) -> tl.tensor:
    """Its NaN has the code of a negative zero."""
    code = fp8_code(x, 8, 240.0)
    return tl.where(x != x, 0x80, tl.where(code == 0x80, 0, code))


@triton.jit
def fp4_by_bits(high: tl.tensor) -> tl.tensor:
    """The highest nibble of each int16 as a float32: 2^-14 of its value."""
    return ((high >> 3) & ~0x71FF).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e2m1(cells: tl.tensor) -> tl.tensor:
    codes = cells.to(tl.int16)
    high = tl.join(codes << 12, codes << 8).reshape(cells.shape[0], 2 * cells.shape[1])
    return fp4_by_bits(high) * 2.0**14


@triton.jit
def to_e2m1(x: tl.tensor) -> tl.tensor:
    """Steps are 0.5 up to 2, 1 up to 4 and 2 beyond. NaN becomes 0."""
    size = tl.abs(x)
    codes = tl.where(size < 4, round_to_even(size, 1.0) + 2, tl.minimum(round_to_even(size, 2.0), 3) + 4)
    codes = tl.where(size < 2, round_to_even(size, 0.5), codes) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
    even, odd = tl.where(x != x, 0, codes).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even | (odd << 4)


@triton.jit
def from_e8m0(cells: tl.tensor) -> tl.tensor:
    """2^-127 is the one denormal among them."""
    bits = tl.where(cells == 0xFF, 0x7FC00000, tl.maximum(cells.to(tl.int32) << 23, 0x400000))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_e8m0(x: tl.tensor) -> tl.tensor:
    """Of a power of two, or NaN."""
    return x.to(tl.int32, bitcast=True) >> 23


@triton.jit
def from_int6(codes: tl.tensor) -> tl.tensor:
    return codes.to(tl.float32) - 31.5


@triton.jit
def to_int6(x: tl.tensor) -> tl.tensor:
    """For any x but NaN."""
    size = tl.minimum(tl.abs(x), 31.0).to(tl.int32)
    return tl.where(x.to(tl.int32, bitcast=True) < 0, 31 - size, 32 + size)


@triton.jit
def e4m4_as_fp16(cells: tl.tensor) -> tl.tensor:
    return (cells.to(tl.int16) << 6).to(tl.float16, bitcast=True)


@triton.jit
def from_e4m4(cells: tl.tensor) -> tl.tensor:
    return e4m4_as_fp16(cells).to(tl.float32)


BF16 = Element("Bf16", 16, tl.bfloat16, as_float32, as_float32, mantissa_bits=7, full_range=True)
FP16 = Element("Fp16", 16, tl.float16, as_float32, as_float32, mantissa_bits=10, full_range=False)
FP32 = Element("Fp32", 32, tl.float32, as_float32, as_float32, mantissa_bits=23, full_range=True)
E4M3 = Element("E4m3", 8, tl.int8, from_e4m3, to_e4m3, mantissa_bits=3, full_range=False)
E4M3_FNUZ = Element("E4m3Fnuz", 8, tl.int8, from_fnuz, to_fnuz, mantissa_bits=3, full_range=False)
E2M1 = Element("E2m1", 4, tl.uint8, from_e2m1, to_e2m1, mantissa_bits=1, full_range=False)
E8M0 = Element("E8m0", 8, tl.uint8, from_e8m0, to_e8m0, mantissa_bits=0, full_range=True)
INT6_CODE = Element("Int6", 6, tl.int16, from_int6, to_int6, mantissa_bits=5, full_range=False)  # unpacked
E4M4 = Element("E4m4", 8, tl.uint8, from_e4m4, None, mantissa_bits=4, full_range=False)  # graded.py writes it

ELEMENTS = {x.name: x for x in (BF16, FP16, FP32, E4M3, E4M3_FNUZ, E2M1, E8M0, INT6_CODE, E4M4)}
