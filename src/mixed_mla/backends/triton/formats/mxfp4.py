"""MXFP4. Its scales are powers of two, so a scaled code is exact as a bf16 operand."""

from dataclasses import replace

import triton
import triton.language as tl

from ..arguments import Sizes, Tensors
from ..elements import BF16, E2M1, E8M0, fp4_by_bits, power_of_two
from ..planes import spread
from ..traits import Decoder, Traits, is_amd
from ..words import Place, load_words

# An E8M0 byte, 2^49. One bf16 factor cannot span all scales and make up for the PTX decoder's 2^-126.
LARGEST_FP4_SCALE = tl.constexpr(176)


@triton.jit
def load_e8m0_rows(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    BLOCKS: tl.constexpr = C.latent // C.format.block
    parts: tl.tuple = (load_words(t.scales, s.scales, place, BLOCKS, tl.uint8, C, False),)
    if C.rotary:
        ROTARY_BLOCKS: tl.constexpr = C.rotary // C.format.block
        parts += (load_words(t.scales + BLOCKS, s.scales, place, ROTARY_BLOCKS, tl.uint8, C, False),)
    return parts


@triton.jit
def for_each_word(factors: tl.tensor, words: tl.tensor) -> tl.tensor:
    return spread(factors, words.shape[1] // factors.shape[1])


@triton.jit
def e2m1_factors_for_ptx(scales: tl.tensor) -> tl.tensor:
    """The bits of a bf16."""
    return (scales.to(tl.int16) + (254 - LARGEST_FP4_SCALE)) << 7


@triton.jit
def e2m1_by_ptx(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """A product copies the nibble to bits 15 to 12 and 9 to 6; the mask leaves 2^-126 of its value."""
    return tl.inline_asm_elementwise(
        f"{{.reg .b32 t, zero; shr.u32 t, $1, {PLANE // 2 * 8};"
        f"and.b32 t, t, {0x000F000F << PLANE % 2 * 4};"
        f"mul.lo.u32 t, t, {0x1040 >> PLANE % 2 * 4}; and.b32 t, t, 0x81c081c0;"
        "mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, t, $2, zero;}",
        "=r,r,r", [words, for_each_word(factors, words)], tl.bfloat16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def e2m1_factors_for_bits(scales: tl.tensor) -> tl.tensor:
    return power_of_two(scales.to(tl.int32) - (127 - 14))


@triton.jit
def e2m1_by_bits(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    exact = fp4_by_bits(words << (12 - 4 * PLANE)) * for_each_word(factors, words)
    return (exact.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def e2m1_factors_for_cvt(scales: tl.tensor) -> tl.tensor:
    return power_of_two(scales.to(tl.int32) - 127)


@triton.jit
def e2m1_pair(words: tl.tensor, factors: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One byte of each 32-bit word, scaled, as two bf16."""
    return tl.inline_asm_elementwise(
        f"v_cvt_scalef32_pk_bf16_fp4 $0, $1, $2 op_sel:[{BYTE % 2},{BYTE // 2},0]",
        "=v,v,v", [words, factors], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def e2m1_by_cvt(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    factors = for_each_word(factors, words)
    even = tl.join(e2m1_pair(words, factors, 0), e2m1_pair(words, factors, 2))
    odd = tl.join(e2m1_pair(words, factors, 1), e2m1_pair(words, factors, 3))
    pairs = tl.join(even, odd)
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return values.to(tl.bfloat16, bitcast=True).reshape(words.shape[0], words.shape[1] * 8)


def e2m1_decoder(arch: str) -> Decoder:
    if arch == "gfx950":
        return Decoder(tl.int32, e2m1_by_cvt, factors=e2m1_factors_for_cvt)
    if is_amd(arch):
        return Decoder(tl.int16, e2m1_by_bits, planes=4, factors=e2m1_factors_for_bits)
    unit = 2.0 ** (LARGEST_FP4_SCALE.value - 128)
    return Decoder(tl.int16, e2m1_by_ptx, planes=4, unit=unit, factors=e2m1_factors_for_ptx)


MXFP4 = Traits(
    "mxfp4",
    element=E2M1,
    operand=BF16,
    decoder_on=e2m1_decoder,
    block=32,
    scaled_operands=True,
    scale=E8M0,
    load_scales=load_e8m0_rows,
    largest_scale=LARGEST_FP4_SCALE.value,
)
MXFP4_16 = replace(MXFP4, name="mxfp4_16", block=16)
