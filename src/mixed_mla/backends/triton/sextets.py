"""How 64 codes of six bits lie in three runs of eight shorts.

Plane `j` is codes `8j` to `8j + 7`. Run `r` has planes `2r` and `2r + 1` whole, from bits 4 and 10. The low
nibbles of the first two runs are the high bits of planes 6 and 7, and those of the third are their low bits.
"""

import triton
import triton.language as tl

from .planes import column_of

SEXTET_BLOCK = tl.constexpr(64)  # codes
SEXTET_RUN = tl.constexpr(8)  # shorts
SEXTET_RUNS = tl.constexpr(3)  # in a block
LEAST_INT6_EXPONENT = tl.constexpr(-63)  # what a byte of 0 stands for
INT6_EXPONENT_AT = tl.constexpr(15)  # bytes from a token's first ratio


@triton.jit
def sextet_columns(CODES: tl.constexpr) -> tl.tensor:
    """The shorts of every block's first run, `[1, CODES / 8]`."""
    return column_of(tl.arange(0, CODES // SEXTET_BLOCK * SEXTET_RUN), 0, SEXTET_RUNS, SEXTET_RUN)[None, :]


@triton.jit
def sextets_at_bit_4(runs: tl.tuple, PLANE: tl.constexpr) -> tl.tensor:
    """A plane's codes times 16."""
    if PLANE < 2 * SEXTET_RUNS:
        codes = (runs[PLANE // 2] >> (PLANE % 2 * 6)) & 0x3F0
    else:
        codes = ((runs[PLANE % 2] << 6) & 0x3C0) | ((runs[2] << (4 - PLANE % 2 * 2)) & 0x30)
    return codes


@triton.jit
def sextet_runs(planes: tl.tuple) -> tl.tuple:
    """Of the eight planes of codes."""
    nibbles = planes[6] >> 2, planes[7] >> 2, (planes[6] & 3) | ((planes[7] & 3) << 2)
    runs: tl.tuple = ()
    for run in tl.static_range(SEXTET_RUNS):
        runs += ((nibbles[run] | (planes[2 * run] << 4) | (planes[2 * run + 1] << 10)).to(tl.int16),)
    return runs
