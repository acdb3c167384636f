"""fp8, in NVIDIA's flavour and in the MI300's. Its one scale joins the softmax scale and the result's."""

import triton
import triton.language as tl

from ..elements import E4M3, E4M3_FNUZ, FP16, fp8_by_bits
from ..traits import Decoder, Traits, is_amd, sm_of


@triton.jit
def e4m3_by_cast(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return words.to(tl.float16)


@triton.jit
def e4m3_by_cvt(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "{.reg .b32 t; .reg .b16 h<2>; prmt.b32 t, $1, 0, 0x3120; mov.b32 {h0, h1}, t;"
        f"cvt.rn.f16x2.e4m3x2 $0, h{PLANE};}}",
        "=r,r", [words], tl.float16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def fp8_by_ptx(words: tl.tensor, PLANE: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    """fp8_by_bits, two at a time: prmt extends each byte's sign to 16 bits."""
    NAN: tl.constexpr = (
        "and.b32 n, t, 0x7fff7fff; add.u32 n, n, 0x7fff7fff; not.b32 n, n;"
        "and.b32 n, n, t; prmt.b32 n, n, 0, 0xbb99;"
        if FNUZ
        else "add.u32 n, t, 0x00800080; and.b32 n, n, 0x40004000;"
    )
    return tl.inline_asm_elementwise(
        f"{{.reg .b32 t, n; prmt.b32 t, $1, 0, {0xA280 + 0x1111 * PLANE}; shl.b32 t, t, 7;"
        f"and.b32 t, t, 0xbf80bf80; {NAN} or.b32 $0, t, n;}}",
        "=r,r", [words], tl.float16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def e4m3_by_ptx(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return fp8_by_ptx(words, PLANE, False)


@triton.jit
def fnuz_by_ptx(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return fp8_by_ptx(words, PLANE, True)


@triton.jit
def e4m3_by_bits(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return fp8_by_bits(words << (8 - 8 * PLANE), False)


@triton.jit
def fnuz_by_bits(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return fp8_by_bits(words << (8 - 8 * PLANE), True)


def e4m3_decoder(arch: str) -> Decoder:
    if arch == "gfx950":
        return Decoder(tl.float8e4nv, e4m3_by_cast)
    if sm_of(arch) >= 89:
        return Decoder(tl.int16, e4m3_by_cvt, planes=2)
    return Decoder(tl.int16, e4m3_by_bits if is_amd(arch) else e4m3_by_ptx, planes=2, unit=2.0**8)


def fnuz_decoder(arch: str) -> Decoder:
    return Decoder(tl.int16, fnuz_by_bits if is_amd(arch) else fnuz_by_ptx, planes=2, unit=2.0**7)


FP8 = Traits("fp8", element=E4M3, operand=FP16, decoder_on=e4m3_decoder, one_scale=True)
FP8_FNUZ = Traits("fp8_fnuz", element=E4M3_FNUZ, operand=FP16, decoder_on=fnuz_decoder, one_scale=True)
