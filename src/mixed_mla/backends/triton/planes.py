"""Packed values to the operands of the products.

A tile is decoded into planes: plane `j` of `n` holds columns `j`, `j + n`, `j + 2n` and so on. Packed values
travel as 16-bit words, which shared memory can transpose, and each plane is elementwise in those words, so
Triton decodes in the operands' registers. The query is split the same way, and the output's planes are
interleaved once, at the end.

The decoders: "native" is AMD's conversion, or none, and gives one plane; "cvt" is NVIDIA's, from sm_89 on;
"ptx" and "portable" move bits.
"""

import triton
import triton.language as tl

from .elements import fp4_by_bits, fp8_by_bits, power_of_two
from .shapes import LARGEST_SCALE


@triton.jit
def spread(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeats each column."""
    return tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES)).reshape(
        x.shape[0], x.shape[1] * TIMES
    )


@triton.jit
def fp8_plane(words: tl.tensor, PLANE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if C.decoder == "cvt":
        plane = tl.inline_asm_elementwise(
            "{.reg .b32 t; .reg .b16 h<2>; prmt.b32 t, $1, 0, 0x3120; mov.b32 {h0, h1}, t;"
            f"cvt.rn.f16x2.e4m3x2 $0, h{PLANE};}}",
            "=r,r", [words], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    elif C.decoder == "ptx":  # fp8_by_bits, two at a time: prmt extends each byte's sign to 16 bits
        NAN: tl.constexpr = (
            "and.b32 n, t, 0x7fff7fff; add.u32 n, n, 0x7fff7fff; not.b32 n, n;"
            "and.b32 n, n, t; prmt.b32 n, n, 0, 0xbb99;"
            if C.format == "fp8_fnuz"
            else "add.u32 n, t, 0x00800080; and.b32 n, n, 0x40004000;"
        )
        plane = tl.inline_asm_elementwise(
            f"{{.reg .b32 t, n; prmt.b32 t, $1, 0, {0xA280 + 0x1111 * PLANE}; shl.b32 t, t, 7;"
            f"and.b32 t, t, 0xbf80bf80; {NAN} or.b32 $0, t, n;}}",
            "=r,r", [words], tl.float16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        plane = fp8_by_bits(words << (8 - 8 * PLANE), C.format == "fp8_fnuz")
    return plane


@triton.jit
def fp4_factors(scales: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What a decoder multiplies by, for E8M0 bytes."""
    if C.decoder == "ptx":
        factors = (scales.to(tl.int16) + (254 - LARGEST_SCALE)) << 7  # bf16
    else:
        factors = power_of_two(scales.to(tl.int32) - (127 if C.decoder == "native" else 127 - 14))
    return factors


@triton.jit
def fp4_plane(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """One nibble of each word, as bf16."""
    if C.decoder == "ptx":
        # A product copies the nibble to bits 15 to 12 and 9 to 6; the mask leaves 2^-126 of its value.
        plane = tl.inline_asm_elementwise(
            f"{{.reg .b32 t, zero; shr.u32 t, $1, {PLANE // 2 * 8};"
            f"and.b32 t, t, {0x000F000F << PLANE % 2 * 4};"
            f"mul.lo.u32 t, t, {0x1040 >> PLANE % 2 * 4}; and.b32 t, t, 0x81c081c0;"
            "mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, t, $2, zero;}",
            "=r,r,r", [words, spread(factors, 8)], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        exact = fp4_by_bits(words << (12 - 4 * PLANE)) * spread(factors, 8)
        plane = (exact.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return plane


@triton.jit
def fp4_pair(words: tl.tensor, factors: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """gfx950: one byte of each 32-bit word, scaled, as two bf16."""
    return tl.inline_asm_elementwise(
        f"v_cvt_scalef32_pk_bf16_fp4 $0, $1, $2 op_sel:[{BYTE % 2},{BYTE // 2},0]",
        "=v,v,v", [words, factors], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def fp4_native(words: tl.tensor, factors: tl.tensor) -> tl.tensor:
    factors = spread(factors, 4)
    even = tl.join(fp4_pair(words, factors, 0), fp4_pair(words, factors, 2))
    odd = tl.join(fp4_pair(words, factors, 1), fp4_pair(words, factors, 3))
    pairs = tl.join(even, odd)
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return values.to(tl.bfloat16, bitcast=True).reshape(words.shape[0], words.shape[1] * 8)


@triton.jit
def deinterleave(x: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    if PLANES == 1:
        planes: tl.tuple = (x,)
    elif PLANES == 2:
        planes = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    else:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 4, 2, 2).split()
        plane0, plane2 = even.split()
        plane1, plane3 = odd.split()
        planes = (plane0, plane1, plane2, plane3)
    return planes


@triton.jit
def interleave(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        x = planes[0]
    elif len(planes) == 2:
        x = tl.join(planes[0], planes[1])
    else:
        x = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    return x.reshape(planes[0].shape[0], planes[0].shape[1] * len(planes))
