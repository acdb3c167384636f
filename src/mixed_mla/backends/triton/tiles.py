"""Finds a tile's tokens and loads them. What is not there becomes zeros, so unused memory is never read."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Sizes, SlotStrides, Tensors, pointer, quotient
from .planes import deinterleave, fp4_native, fp4_plane, fp8_plane
from .schedule import Request
from .shapes import LATENT

LONGEST_STEP = tl.constexpr(2**23)  # bytes from token to token in a run stay below this


class Place(NamedTuple):
    page: Any  # with the next, of each token; or of the first, if the tile is a run
    in_page: Any
    real: Any  # for each token
    bad: Any  # like `page`: its id is outside the cache


@triton.jit
def positions(first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return first if C.runs else first + tl.arange(0, C.tokens)


@triton.jit
def look_up(
    t: Tensors, s: Sizes, request: Request, first: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The ids of the pages or slots of the tile from token `first`."""
    position = positions(first, C)
    if C.mode == "contiguous":
        ids = request.first + position
    else:
        own = (
            t.indices
            + request.entry.to(tl.int64) * s.lists.outer
            + request.first_query.to(tl.int64) * s.lists.inner
        )
        entry = quotient(position, s.page_size) if C.mode == "pages" else position
        at = own + (request.first + entry).to(tl.int64) * s.list_step
        ids = tl.load(pointer(at, tl.int64 if C.wide else tl.int32), position < stop, 0)
    return ids


@triton.jit
def place_of(s: Sizes, ids: tl.tensor, first: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> Place:
    position, real = positions(first, C), tl.arange(0, C.tokens) < stop - first
    bad = (ids < (-1 if C.mode == "slots" else 0)) | (ids >= (s.pages if C.mode == "pages" else s.slots))
    if C.mode == "contiguous":
        bad = position < 0  # never: the request's range was checked
    else:
        if not C.runs:
            bad &= real
        real &= ~bad & (ids >= 0)
    ids = ids.to(tl.int32)
    if C.mode == "pages":
        page, in_page = ids, position - quotient(position, s.page_size) * s.page_size.value
    elif C.runs:
        page, in_page = ids * 0, ids
    else:
        page = quotient(ids, s.page_size)
        in_page = ids - page * s.page_size.value
    return Place(page, in_page, real, bad)


@triton.jit
def load_words(
    address: tl.tensor,
    strides: SlotStrides,
    place: Place,
    COUNT: tl.constexpr,
    WORD: tl.constexpr,
    C: tl.constexpr,
    ALIGNED: tl.constexpr = True,
) -> tl.tensor:
    """The first COUNT of each token's row."""
    start = address + place.page.to(tl.int64) * strides.page + place.in_page.to(tl.int64) * strides.slot
    rows, columns = pointer(start, WORD, ALIGNED), tl.arange(0, COUNT)[None, :]
    if C.runs:  # these steps tell Triton that the offsets are small, and what divides them
        step = strides.slot.to(tl.int32) & (LONGEST_STEP - 1)
        if ALIGNED:
            step = (step >> 4) * (128 // WORD.primitive_bitwidth)
        words = rows + (tl.arange(0, C.tokens)[:, None] * step + columns)
    else:
        words = rows[:, None] + columns
    return tl.load(words, place.real[:, None], 0.0)


@triton.jit
def load_planes(
    address: tl.tensor, strides: SlotStrides, place: Place, factors: tl.tensor,
    COLUMNS: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each is `[tokens, COLUMNS / planes]`."""
    if C.bits == 16:
        planes: tl.tuple = (load_words(address, strides, place, COLUMNS, C.operand, C),)
    elif C.bits == 8 and C.decoder == "native":
        planes = (load_words(address, strides, place, COLUMNS, tl.float8e4nv, C).to(tl.float16),)
    elif C.bits == 8:
        words = load_words(address, strides, place, COLUMNS // 2, tl.int16, C)
        planes = (fp8_plane(words, 0, C), fp8_plane(words, 1, C))
    elif C.decoder == "native":
        planes = (fp4_native(load_words(address, strides, place, COLUMNS // 8, tl.int32, C), factors),)
    else:
        words = load_words(address, strides, place, COLUMNS // 4, tl.int16, C)
        planes = ()
        for j in tl.static_range(4):
            planes += (fp4_plane(words, factors, j, C),)
    return planes


@triton.jit
def load_block_scales(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    """MXFP4's E8M0 bytes, latent and rotary."""
    latent = load_words(t.scales, s.scales, place, 16, tl.uint8, C, False)
    return latent, load_words(t.scales + 16, s.scales, place, 2, tl.uint8, C, False)


@triton.jit
def load_group_scales(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    """fp8_block's four, each `[1, tokens]`."""
    return [
        x.T for x in deinterleave(load_words(t.data + LATENT, s.data, place, 4, tl.float32, C) * C.unit, 4)
    ]
