"""A whole token of six-bit codes, with a ratio for each block and a power of two: int6's codec, bit for bit.

Sixteen bytes follow the codes: the latent part's ratios, any rotary one, zeros, and last the exponent.
"""

import triton
import triton.language as tl

from ...formats import description, int6
from .arguments import pointer
from .elements import from_e4m4, from_int6, to_int6
from .exponents import powers_of
from .planes import deinterleave, interleave, spread
from .sextets import (
    INT6_EXPONENT_AT,
    LEAST_INT6_EXPONENT,
    SEXTET_BLOCK,
    SEXTET_RUN,
    SEXTET_RUNS,
    sextet_columns,
    sextet_runs,
    sextets_at_bit_4,
)

PLANES = tl.constexpr(int6.BLOCK // int6.SHORTS)
HALF = tl.constexpr(8)  # bytes: of the scales
KEPT, CUT = tl.constexpr(int6.KEPT), tl.constexpr(description.MANTISSA_BITS - int6.KEPT)
STEPS_EXPONENT = tl.constexpr(int6.STEPS.bit_length() - 1)
LEAST_FIELD = tl.constexpr(description.BIAS + LEAST_INT6_EXPONENT.value)  # a float32's, for a byte of 0
UNIT_RATIO, NAN_EXPONENT = tl.constexpr(int6.UNIT_RATIO), tl.constexpr(int6.NAN_EXPONENT)


@triton.jit
def after(row: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    return row + CODES // SEXTET_BLOCK * SEXTET_RUNS * SEXTET_RUN * 2


@triton.jit
def scale_bytes(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tl.static_assert(C.latent.width == HALF * SEXTET_BLOCK and INT6_EXPONENT_AT == 2 * HALF - 1)
    start = after(row, C.latent.width)
    if C.rotary is not None:
        tl.static_assert(C.rotary.width == SEXTET_BLOCK)
        start = after(start, C.rotary.width)
    return pointer(start, tl.uint8)


@triton.jit
def peaks_of(x: tl.tensor) -> tl.tensor:
    """The bits of each block's largest size. As bits, a NaN is the largest of all."""
    sizes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(sizes.reshape(1, x.shape[1] // SEXTET_BLOCK, SEXTET_BLOCK), 2)


@triton.jit
def wanted(peaks: tl.tensor) -> tl.tensor:
    """The first bits of the least scale for each."""
    return ((peaks + (2**CUT - 1)) >> CUT) - (STEPS_EXPONENT << KEPT)


@triton.jit
def store_blocks(
    row: tl.tensor, x: tl.tensor, peaks: tl.tensor, field: tl.tensor, finite: tl.tensor
) -> tl.tensor:
    """Stores their codes, and returns their ratios. `field` is the exponent's in the token's power of two."""
    below = (field - UNIT_RATIO) << KEPT
    ratios = tl.maximum(wanted(peaks) - below, 2**KEPT)
    scales = ((ratios + below) << CUT).to(tl.float32, bitcast=True)
    codes = to_int6(tl.where(finite, tl.div_rn(x, spread(scales, SEXTET_BLOCK)), 0.0))
    turned = codes.reshape(peaks.shape[1], PLANES, SEXTET_RUN).permute(0, 2, 1).reshape(1, x.shape[1])
    runs = sextet_runs(deinterleave(turned, PLANES))
    cells = pointer(row, tl.int16, True) + sextet_columns(x.shape[1])
    for run in tl.static_range(SEXTET_RUNS):
        tl.store(cells + run * SEXTET_RUN, runs[run])
    return tl.where(finite & (peaks > 0), ratios, 0)


@triton.jit
def store_graded(row: tl.tensor, latent: tl.tensor, rotary: tl.tensor, C: tl.constexpr) -> None:
    """Each part is float32 `[1, width]`."""
    peaks = peaks_of(latent)
    top = tl.max(peaks)
    if C.rotary is not None:
        rotary_peaks = peaks_of(rotary)
        top = tl.maximum(top, tl.max(rotary_peaks))
    finite, field = top < 0x7F800000, tl.maximum(wanted(top) >> KEPT, LEAST_FIELD)
    scales, byte = scale_bytes(row, C), tl.arange(0, HALF)[None, :]
    tl.store(scales + byte, store_blocks(row, latent, peaks, field, finite).to(tl.uint8))
    rest = tl.where(byte == HALF - 1, tl.where(finite, field - LEAST_FIELD, NAN_EXPONENT), 0)
    if C.rotary is not None:
        ratio = store_blocks(after(row, C.latent.width), rotary, rotary_peaks, field, finite)
        rest = tl.where(byte == 0, ratio, rest)
    tl.store(scales + HALF + byte, rest.to(tl.uint8))


@triton.jit
def load_graded(row: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """So many values from the FIRST, as float32 `[1, WIDTH]`."""
    cells = pointer(after(row, FIRST), tl.int16, True) + sextet_columns(WIDTH)
    runs: tl.tuple = ()
    for run in tl.static_range(SEXTET_RUNS):
        runs += (tl.load(cells + run * SEXTET_RUN),)
    planes: tl.tuple = ()
    for j in tl.static_range(PLANES):
        planes += (from_int6(sextets_at_bit_4(runs, j) >> 4),)
    scales = scale_bytes(row, C)
    power = powers_of(tl.load(scales + INT6_EXPONENT_AT).to(tl.int32) + LEAST_INT6_EXPONENT)
    ratios = tl.load(scales + FIRST // SEXTET_BLOCK + tl.arange(0, WIDTH // SEXTET_BLOCK)[None, :])
    return interleave(planes, SEXTET_RUN) * spread(from_e4m4(ratios) * power, SEXTET_BLOCK)
