"""A split's query rows as operands. The scaled instruction takes 8 bits at most, so there q has two parts."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import pointer
from ..triton.shapes import ROWS
from .operands import (
    along,
    column_numbers,
    extent,
    layout_of,
    left,
    relabel,
    right,
    scores_layout,
)
from .shapes import ROTARY, SPAN

BLOCK = gl.constexpr(32)  # values that share a scale in the scaled instruction
LOW_SHIFT = gl.constexpr(5)  # what rounding to e4m3 leaves is at most 2^-5 of the block's bound
SCALED = gl.constexpr(scores_layout(128))


class Scaled(NamedTuple):
    codes: Any
    scales: Any  # E8M0


@gluon.jit
def load_columns(rows: gl.tensor, columns: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """`rows` are addresses. The columns come in aligned runs of 8 or more."""
    rows = pointer(relabel(rows, gl.SliceLayout(1, LAYOUT)), gl.bfloat16, True)
    return gl.load(gl.max_contiguous(gl.multiple_of(rows[:, None] + columns[None, :], [2, 16]), [1, 8]))


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    """Two e4m3 parts, which hold all 8 bits of each value down to 2^-13 of its block's largest."""
    blocks = x.reshape(ROWS, x.shape[1] // BLOCK, BLOCK).to(gl.float32)
    exponents = gl.max(blocks.to(gl.int32, bitcast=True) & 0x7F800000, 2) >> 23
    scales = gl.maximum(exponents - 7, LOW_SHIFT)  # the largest is then under 256
    blocks *= along(((254 - scales) << 23).to(gl.float32, bitcast=True), blocks, 2)
    high = blocks.to(gl.float8e4nv)
    low = ((blocks - high.to(gl.float32)) * (1 << LOW_SHIFT)).to(gl.float8e4nv)
    return Scaled(high, gl.where(exponents == 255, 255, scales)), Scaled(low, scales - LOW_SHIFT)


@gluon.jit
def _as_operand(part: Scaled) -> Scaled:
    codes = relabel(part.codes.reshape(ROWS, part.codes.shape[1] * BLOCK), left(SCALED, 16))
    LAYOUT: gl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(left(SCALED, 16), part.scales.shape)
    return Scaled(codes, gl.convert_layout(part.scales.to(gl.uint8), LAYOUT))


@gluon.jit
def load_for_splitting(latent: gl.tensor, columns: gl.tensor, rotary: gl.tensor) -> gl.tuple:
    """Those columns of the latent part, and the rotary part twice over."""
    twice = column_numbers(2 * ROTARY, left(SCALED, 16)) % ROTARY
    return load_columns(latent, columns, left(SCALED, 16)), load_columns(rotary, twice, left(SCALED, 16))


@gluon.jit
def split_query(loaded: gl.tuple) -> gl.tuple:
    """The latent part's two operands, and one that has both of the rotary part's."""
    high, low = _halves(loaded[0])
    parts = _as_operand(high), _as_operand(low)
    high, low = _halves(loaded[1])
    first = column_numbers(2 * ROTARY // BLOCK, layout_of(high.scales))[None, :] < ROTARY // BLOCK
    first, scales = gl.broadcast(first, gl.where(first, high.scales, low.scales))
    codes = gl.where(along(first, high.codes, 2), high.codes, low.codes)
    return parts[0], parts[1], _as_operand(Scaled(codes, scales))


@gluon.jit
def read_twice(rotary: gl.shared_memory_descriptor) -> gl.tensor:
    """A span's rotary keys above themselves, which fill one instruction's depth."""
    SIZE: gl.constexpr = extent(rotary, 1)
    both = gl.zeros([2 * SIZE, SPAN], rotary.dtype, right(SCALED, 16)).reshape(2, SIZE, SPAN)
    once = gl.amd.cdna4.async_copy.load_shared_relaxed(
        rotary.permute((1, 0)), gl.SliceLayout(0, layout_of(both))
    )
    both, _ = gl.broadcast(once[None, :, :], both)
    return relabel(both.reshape(2 * SIZE, SPAN), right(SCALED, 16))


@gluon.jit
def scaled_scores(query: gl.tuple, latent: Scaled, rotary: Scaled, ELEMENT: gl.constexpr) -> gl.tensor:
    scores = gl.zeros([ROWS, SPAN], gl.float32, SCALED)
    for i in gl.static_range(3):
        keys = rotary if i == 2 else latent
        scores = gl.amd.cdna4.mfma_scaled(
            query[i].codes, query[i].scales, "e4m3", keys.codes, keys.scales, ELEMENT, scores
        )
    return scores
