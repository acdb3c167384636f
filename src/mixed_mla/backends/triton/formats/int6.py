"""int6. A code times its block's ratio is exact in fp16; for the token's power of two, see exponents.py.

A block's three runs of shorts load apart, so that each of its eight planes is elementwise in them.
"""

import triton
import triton.language as tl

from ..arguments import Sizes, SlotStrides, Tensors
from ..elements import E4M4, FP16, INT6_CODE, e4m4_as_fp16
from ..sextets import (
    INT6_EXPONENT_AT,
    LEAST_INT6_EXPONENT,
    SEXTET_BLOCK,
    SEXTET_RUN,
    SEXTET_RUNS,
    sextet_columns,
    sextets_at_bit_4,
)
from ..traits import Decoder, Traits, is_amd
from ..words import Place, load_chosen, load_words
from .mxfp4 import for_each_word

# An fp16 of 64.5, in which bit 4 counts 1. With a code there, it is the code's value and this much.
SEXTET_BASE, SEXTET_EXCESS = tl.constexpr(0x5408), tl.constexpr(96.0)


@triton.jit
def load_sextet_runs(
    address: tl.tensor, strides: SlotStrides, place: Place, COLUMNS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    columns = sextet_columns(COLUMNS)
    runs: tl.tuple = ()
    for run in tl.static_range(SEXTET_RUNS):
        runs += (load_chosen(address, strides, place, columns + run * SEXTET_RUN, tl.int16, C),)
    return runs


@triton.jit
def first_ratio(t: Tensors, C: tl.constexpr) -> tl.tensor:
    return t.data + (C.latent + C.rotary) * C.format.element.bits // 8


@triton.jit
def load_ratios(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    BLOCKS: tl.constexpr = C.latent // SEXTET_BLOCK
    parts: tl.tuple = (load_words(first_ratio(t, C), s.data, place, BLOCKS, tl.uint8, C),)
    if C.rotary:
        ROTARY_BLOCKS: tl.constexpr = C.rotary // SEXTET_BLOCK
        parts += (load_words(first_ratio(t, C) + BLOCKS, s.data, place, ROTARY_BLOCKS, tl.uint8, C, False),)
    return parts


@triton.jit
def load_int6_exponents(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tensor:
    """With the three bytes before it, since Triton's pipeline takes no single ones."""
    column = tl.full([1, 1], INT6_EXPONENT_AT // 4, tl.int32)
    words = load_chosen(first_ratio(t, C), s.data, place, column, tl.int32, C)
    return ((words >> 24) & 0xFF) + LEAST_INT6_EXPONENT


@triton.jit
def sextets_by_bits(runs: tl.tuple, ratios: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    biased = (sextets_at_bit_4(runs, PLANE) | SEXTET_BASE).to(tl.float16, bitcast=True)
    return (biased - SEXTET_EXCESS) * for_each_word(ratios, biased)


@triton.jit
def sextets_by_ptx(runs: tl.tuple, ratios: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """The same, two at a time. In lop3, 0xe4 is `c ? a : b` and 0xea is `a & b | c`. 0xd600 is -96."""
    WHOLE: tl.constexpr = PLANE < 2 * SEXTET_RUNS
    CODES: tl.constexpr = (
        f"shr.u32 t, $1, {PLANE % 2 * 6};"
        if WHOLE
        else f"shl.b32 t, $1, 6; shl.b32 u, $2, {4 - PLANE % 2 * 2}; lop3.b32 t, t, u, 0x03c003c0, 0xe4;"
    )
    own = runs[PLANE // 2 if WHOLE else PLANE % 2]
    return tl.inline_asm_elementwise(
        f"{{.reg .b32 t, u; {CODES} lop3.b32 t, t, 0x03f003f0, 0x54085408, 0xea;"
        "mov.b32 u, 0xd600d600; mul.rn.f16x2 u, u, $3; fma.rn.f16x2 $0, t, $3, u;}",
        "=r,r,r,r", [own, own if WHOLE else runs[2], for_each_word(ratios, own)], tl.float16,
        is_pure=True, pack=2,
    )  # fmt: skip


def sextet_decoder(arch: str) -> Decoder:
    plane = sextets_by_bits if is_amd(arch) else sextets_by_ptx
    return Decoder(tl.int16, plane, planes=8, run=SEXTET_RUN.value, factors=e4m4_as_fp16)


INT6 = Traits(
    "int6",
    element=INT6_CODE,
    operand=FP16,
    decoder_on=sextet_decoder,
    load_codes=load_sextet_runs,
    block=SEXTET_BLOCK.value,
    scaled_operands=True,
    scale=E4M4,
    load_scales=load_ratios,
    load_exponents=load_int6_exponents,
    rotary_follows=True,
)
