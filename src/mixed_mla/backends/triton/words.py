"""Loads from the rows of a tile's tokens. What is not there becomes zeros, so unused memory is never read."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import SlotStrides, pointer

LONGEST_STEP = tl.constexpr(2**23)  # bytes from token to token in a run stay below this


class Place(NamedTuple):
    page: Any  # with the next, of each token; or of the first, if the tile is a run
    in_page: Any
    real: Any  # for each token
    bad: Any  # like `page`: its id is outside the cache


@triton.jit
def first_words(
    address: tl.tensor, strides: SlotStrides, place: Place, WORD: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    start = address + place.page.to(tl.int64) * strides.page + place.in_page.to(tl.int64) * strides.slot
    return pointer(start, WORD, ALIGNED)


@triton.jit
def words_at(
    rows: tl.tensor, strides: SlotStrides, columns: tl.tensor,
    WORD: tl.constexpr, C: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if C.runs:  # these steps tell Triton that the offsets are small, and what divides them
        step = strides.slot.to(tl.int32) & (LONGEST_STEP - 1)
        if ALIGNED:
            step = (step >> 4) * (128 // WORD.primitive_bitwidth)
        words = rows + (tl.arange(0, C.tokens)[:, None] * step + columns)
    else:
        words = rows[:, None] + columns
    return words


@triton.jit
def load_chosen(
    address: tl.tensor, strides: SlotStrides, place: Place, columns: tl.tensor,
    WORD: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those words, `[1, count]`, of each token's row, which is aligned."""
    rows = first_words(address, strides, place, WORD, True)
    return tl.load(words_at(rows, strides, columns, WORD, C, True), place.real[:, None], 0)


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
    """The first COUNT of each token's row, and zeros up to a power of two."""
    PADDED: tl.constexpr = triton.next_power_of_2(COUNT)
    rows, columns = first_words(address, strides, place, WORD, ALIGNED), tl.arange(0, PADDED)[None, :]
    words = words_at(rows, strides, columns, WORD, C, ALIGNED)
    real = place.real[:, None]
    if COUNT < PADDED:
        real &= columns < COUNT
    return tl.load(words, real, 0.0)


@triton.jit
def load_codes(
    address: tl.tensor, strides: SlotStrides, place: Place, COLUMNS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """For codes that lie in order, and fill the decoder's words."""
    COUNT: tl.constexpr = COLUMNS * C.format.element.bits // C.decoder.word.primitive_bitwidth
    return load_words(address, strides, place, COUNT, C.decoder.word, C)
