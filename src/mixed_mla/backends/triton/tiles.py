"""Finds a tile's tokens and loads them. What is not there becomes zeros, so unused memory is never read."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Sizes, SlotStrides, Tensors, pointer, quotient
from .planes import fp4_native, fp4_plane, fp8_plane
from .schedule import Request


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
def rows_of(
    address: tl.tensor, strides: SlotStrides, place: Place, TYPE: tl.constexpr, ALIGNED: tl.constexpr, C: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """A pointer to each token's row."""
    start = address + place.page.to(tl.int64) * strides.page + place.in_page.to(tl.int64) * strides.slot
    rows = pointer(start, TYPE, ALIGNED)
    if C.runs:
        step = strides.slot.to(tl.int32)
        if ALIGNED:
            step = (step >> 4) * (128 // TYPE.primitive_bitwidth)  # a product tells Triton what divides it
        rows += tl.arange(0, C.tokens) * step
    return rows


@triton.jit
def load_words(
    address: tl.tensor, strides: SlotStrides, place: Place, COUNT: tl.constexpr, WORD: tl.constexpr, C: tl.constexpr
) -> tl.tensor:  # fmt: skip
    rows = rows_of(address, strides, place, WORD, True, C)
    return tl.load(rows[:, None] + tl.arange(0, COUNT)[None, :], place.real[:, None], 0.0)


@triton.jit
def load_planes(
    address: tl.tensor, strides: SlotStrides, place: Place, drops: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """Each is `[tokens, COLUMNS / planes]`."""
    if C.bits == 16:
        planes: tl.tuple = (load_words(address, strides, place, COLUMNS, C.operand, C),)
    elif C.bits == 8 and C.decoder == "native":
        FLAVOUR: tl.constexpr = tl.float8e4b8 if C.format == "fp8_fnuz" else tl.float8e4nv
        planes = (load_words(address, strides, place, COLUMNS, FLAVOUR, C).to(tl.float16),)
    elif C.bits == 8:
        words = load_words(address, strides, place, COLUMNS // 2, tl.int16, C)
        planes = (fp8_plane(words, 0, C), fp8_plane(words, 1, C))
    elif C.decoder == "native":
        planes = (fp4_native(load_words(address, strides, place, COLUMNS // 8, tl.int32, C), drops),)
    else:
        words = load_words(address, strides, place, COLUMNS // 4, tl.int16, C)
        planes = ()
        for j in tl.static_range(4):
            planes += (fp4_plane(words, drops, j, C),)
    return planes


@triton.jit
def load_block_scales(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    """MXFP4's E8M0 bytes, latent and rotary."""
    rows, real = rows_of(t.scales, s.scales, place, tl.uint8, False, C)[:, None], place.real[:, None]
    return tl.load(rows + tl.arange(0, 16)[None, :], real, 0), tl.load(
        rows + tl.arange(16, 18)[None, :], real, 0
    )


@triton.jit
def split_block_scales(latent: tl.tensor, rotary: tl.tensor) -> tl.tuple:
    """Each token's largest scale, and the exponents by which its latent and rotary blocks fall short of it."""
    latent, rotary = latent.to(tl.int32), rotary.to(tl.int32)
    top = tl.maximum(tl.max(latent, 1), tl.max(rotary, 1))
    largest = tl.where(top == 0xFF, 0x7FC00000, top << 23).to(tl.float32, bitcast=True)
    return largest, tl.minimum(top[:, None] - latent, 126), tl.minimum(top[:, None] - rotary, 126)


@triton.jit
def load_group_scales(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    """fp8_block's four, each for all tokens."""
    rows, scales = rows_of(t.data + 512, s.data, place, tl.float32, True, C), ()
    for group in tl.static_range(4):
        scales += (tl.load(rows + group, place.real, 0.0) * C.unit,)  # type: ignore[assignment]
    return scales
