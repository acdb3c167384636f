"""Tiles go from memory straight into a ring in LDS.

One instruction of a wave fills a chunk, and padding can only lie between chunks. So neighbouring tokens go
to neighbouring chunks, which puts those that are read together on different banks.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import Sizes, SlotStrides, Tensors
from .operands import column_numbers, extent, row_numbers
from .places import Tokens, addresses_of
from .shapes import SLOTS, SPAN, THREADS, WAVES

WIDEST = gl.constexpr(16)  # bytes that a lane copies or reads at once


class Parts(NamedTuple):
    latent: Any
    rotary: Any


@gluon.constexpr_function
def lane_bytes(size: int) -> int:
    """Of a copy of rows of `size` bytes. Every wave must take part, so that all have the same to wait for."""
    return WIDEST.value if SPAN.value * size >= WIDEST.value * THREADS.value else 4


@gluon.constexpr_function
def as_written(size: int, padding: int) -> gl.PaddedSharedLayout:
    """`[SPAN, size]` bytes."""
    return gl.PaddedSharedLayout.with_identity_for(
        [[64 * lane_bytes(size), padding]], [SPAN.value, size], [1, 0]
    )


@gluon.constexpr_function
def as_read(size: int, padding: int, cell: int) -> gl.PaddedSharedLayout:
    """The same memory by token, in cells of `cell` bytes."""
    chunk = 64 * lane_bytes(size)
    columns = [[0, 1 << bit] for bit in range(int(math.log2(size // cell)))]
    tokens = [[1 << bit, 0] for bit in range(int(math.log2(SPAN.value)))]
    low = int(math.log2(SPAN.value * size // chunk))  # a token's bits that pick its chunk
    bases = columns + tokens[low:] + tokens[:low]
    return gl.PaddedSharedLayout([[chunk // cell, padding // cell]], bases, [], [SPAN.value, size // cell])


@gluon.jit
def slot_of(own: Tokens, first: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Of the tile from token `first`."""
    return ((first - own.start).to(gl.uint32) // C.tokens % SLOTS).to(gl.int32)


@gluon.jit
def _copy(
    to: gl.shared_memory_descriptor, base: gl.tensor, strides: SlotStrides, s: Sizes, own: Tokens,
    span: gl.tensor, page: gl.tensor, WHOLE: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    SIZE: gl.constexpr = extent(to, 1)
    EACH: gl.constexpr = lane_bytes(SIZE)
    TOKENS: gl.constexpr = 64 * EACH // SIZE  # in a chunk
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [TOKENS, SIZE // EACH], [WAVES, 1], [1, 0])
    rows, columns = row_numbers(SPAN, LAYOUT), column_numbers(SIZE, LAYOUT)
    numbers = rows // TOKENS + rows % TOKENS * (SPAN // TOKENS)
    start, cells = addresses_of(base, strides, s, own, span, page, numbers, columns, SIZE, EACH, WHOLE, C)
    if C.runs:
        gl.amd.cdna4.async_copy.buffer_load_to_shared(to, start, cells)
    else:
        gl.amd.cdna4.async_copy.global_load_to_shared(to, cells)


@gluon.jit
def fetch_tile(
    t: Tensors, s: Sizes, own: Tokens, first: gl.tensor, pages: gl.tuple, rings: gl.tuple, slot: gl.tensor,
    WHOLE: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the copy of the tile from token `first`, as one group."""
    for i in gl.static_range(len(rings)):
        _copy(rings[i].latent.index(slot), t.data, s.data, s, own, first + i * SPAN, pages[i], WHOLE, C)
        _copy(rings[i].rotary.index(slot), t.rope, s.rope, s, own, first + i * SPAN, pages[i], WHOLE, C)
    gl.amd.cdna4.async_copy.commit_group()


@gluon.jit
def _view(
    part: gl.shared_memory_descriptor, slot: gl.tensor, PADDING: gl.constexpr, C: gl.constexpr
) -> gl.shared_memory_descriptor:
    SIZE: gl.constexpr = extent(part, 2)
    CELL: gl.constexpr = C.format.cell.primitive_bitwidth // 8
    return part.index(slot)._reinterpret(C.format.cell, [SPAN, SIZE // CELL], as_read(SIZE, PADDING, CELL))


@gluon.jit
def await_tile(rings: gl.tuple, slot: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The spans of the oldest that is on its way, each part `[SPAN, cells]`. The compiler adds a barrier."""
    gl.amd.cdna4.async_copy.wait_group(SLOTS - 1)
    return [
        Parts(_view(x.latent, slot, C.format.padding, C), _view(x.rotary, slot, WIDEST, C)) for x in rings
    ]


@gluon.jit
def read(part: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Without waiting for the copies into other slots."""
    return gl.amd.cdna4.async_copy.load_shared_relaxed(part, LAYOUT)


@gluon.jit
def drain(rings: gl.tuple) -> None:
    """The last steps fetch tiles that nobody reads. Their memory is not free until they have landed."""
    gl.amd.cdna4.async_copy.wait_group(0)
    for i in gl.static_range(len(rings)):
        rings[i].latent._keep_alive()
        rings[i].rotary._keep_alive()
