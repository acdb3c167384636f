"""Finds a tile's tokens, and loads them as operands."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Sizes, SlotStrides, Tensors, pointer, quotient, uniform
from .planes import deinterleave, interleave
from .schedule import Request
from .words import Place, load_words

SCAN = tl.constexpr(2048)  # ids that are searched for holes at once: DeepSeek's whole top-k


class Tile(NamedTuple):
    """What both products use."""

    latent: Any  # the planes of each group of columns
    scales: Any  # under `scaled_products`, `[1, tokens]` for each group, with the decoder's unit
    tail: Any  # if the format has one, its one plane


@triton.jit
def positions(first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return first if C.runs else first + tl.arange(0, C.tokens)


@triton.jit
def cells_of_ids(t: Tensors, s: Sizes, request: Request, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    own = (
        t.indices
        + request.entry.to(tl.int64) * s.lists.outer
        + request.first_query.to(tl.int64) * s.lists.inner
    )
    entry = quotient(position, s.page_size) if C.mode == "pages" else position
    return pointer(own + (request.first + entry).to(tl.int64) * s.list_step, tl.int64 if C.wide else tl.int32)


@triton.jit
def look_up(
    t: Tensors, s: Sizes, request: Request, first: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The ids of the pages or slots of the tile from token `first`."""
    position = positions(first, C)
    if C.mode == "contiguous":
        ids = request.first + position
    else:
        ids = tl.load(cells_of_ids(t, s, request, position, C), position < stop, 0)
    return ids


@triton.jit
def trim_holes(
    t: Tensors, s: Sizes, request: Request, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Where that range of a list of slots stops without its trailing -1s. Its first entry stays."""
    last = start
    while (stop > start) & (last == start):
        position = stop - SCAN + tl.arange(0, SCAN)
        ids = tl.load(cells_of_ids(t, s, request, position, C), position > start, -1)
        last, stop = tl.max(tl.where(ids == -1, start, position)), stop - SCAN
    return uniform(last + 1, C)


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
def factors_of(stored: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """What a tile takes of the scales that went ahead of it."""
    if C.format.scaled_operands:
        factors = [C.decoder.factors(scales) for scales in stored]
    else:
        factors = [C.format.scale.decode(scales) for scales in stored]
    return factors


@triton.jit
def load_planes(
    address: tl.tensor, strides: SlotStrides, place: Place, factors: tl.tensor,
    COLUMNS: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each is `[tokens, COLUMNS / planes]`. `factors` are the decoder's, under `scaled_operands`."""
    words = C.format.load_codes(address, strides, place, COLUMNS, C)
    planes: tl.tuple = ()
    for j in tl.static_range(C.decoder.planes):
        planes += (C.decoder.plane(words, factors, j),)
    return planes


@triton.jit
def load_rotary(t: Tensors, s: Sizes, place: Place, factors: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Or the tail, which lies in its place."""
    if C.format.rotary is None:
        address = t.data + C.latent * C.format.element.bits // 8 if C.format.rotary_follows else t.rope
        planes = load_planes(address, s.rope, place, factors[1], C.rotary, C)
        if C.rotary_planes < C.decoder.planes:
            planes = (interleave(planes, C.decoder.run),)
    else:
        planes = (load_words(t.rope, s.rope, place, C.rotary + C.format.tail, C.format.rotary.cell, C),)
    return planes


@triton.jit
def load_tile(t: Tensors, s: Sizes, place: Place, factors: tl.tuple, C: tl.constexpr) -> Tile:
    WIDTH: tl.constexpr = C.group_width
    BYTES: tl.constexpr = WIDTH * C.format.element.bits // 8
    latent = [load_planes(t.data + g * BYTES, s.data, place, factors[0], WIDTH, C) for g in C.group_numbers]
    scales: tl.tuple = 0
    if C.format.scaled_products:
        blocks = factors[0] if C.format.scales_ahead else C.format.load_scales(t, s, place, C)[0]
        scales = [x.T for x in deinterleave(blocks * C.decoder.unit, blocks.shape[1])]
    return Tile(latent, scales, load_rotary(t, s, place, factors, C) if C.format.tail else 0)
